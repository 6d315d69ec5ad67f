package loader

import (
	"time"

	"shunt/bpf"
	"shunt/maps"
)

// RecentFlows is Flows with the connections that have closed within some time, unless others have taken their entries.
func (i *Inspector) RecentFlows(within time.Duration) (flows []maps.Flow, err error) {
	cached, err := i.readCache()
	if err != nil {
		return nil, err
	}
	ends, err := i.readEnds(cached)
	if err != nil {
		return nil, err
	}
	table, err := mapConnections(i.kernel)
	if err != nil {
		return nil, err
	}
	defer table.Close()
	for _, entry := range cached.leased {
		if !maps.HasConnections(&entry) {
			flows = append(flows, maps.DecodeFlow(&entry))
		}
	}
	now, used := monotonic(), func(bpf.ShuntStatus, *bpf.ShuntConnection) bool { return true }
	for bucket := range table.buckets {
		table.visit(bucket, now, used, func(s slot) {
			if s.Idle < within || s.IsOpen() {
				flows = append(flows, ends.flowsOf(s.Opened)...)
			}
		})
	}
	return flows, nil
}
