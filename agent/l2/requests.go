package l2

import (
	"log/slog"

	"shunt/agent/model"
)

// requestLog follows Neutron's requests from their update to the line that says that they are in force.
type requestLog struct {
	unwritten model.Requests
	// written has those whose flows are in OVS, by the count of finished barriers at which they are in force.
	written map[uint64]model.Requests
}

// logApplied is called after each pass. complete says that it has written every bridge, with every port known.
func (l *requestLog) logApplied(log *slog.Logger, complete bool, b *barriers, failedPorts int) {
	if complete && len(l.unwritten) > 0 {
		if l.written == nil {
			l.written = map[uint64]model.Requests{}
		}
		due := b.horizon()
		requests := l.written[due]
		requests.Add(l.unwritten...)
		l.written[due], l.unwritten = requests, nil
	}
	for due, requests := range l.written {
		// A barrier that fails is merged with the next, so the count may never be reached.
		if b.finished < due && !b.idle() {
			continue
		}
		var failed slog.Attr
		if failedPorts > 0 {
			failed = slog.Int("failed_ports", failedPorts)
		}
		log.Info("the change is in force", requests.Attr(), failed)
		delete(l.written, due)
	}
}
