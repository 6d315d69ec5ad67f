package fastpath

import (
	"errors"
	"fmt"

	"shunt/loader"
)

// shortOfRoom reports whether err says that a map is full. If so, status says that the traffic named by what stays on
// OVS, and the next check for drift tries again. All else goes on being accelerated.
func (s *Switch) shortOfRoom(what string, err error) bool {
	if !errors.Is(err, loader.ErrNoRoom) {
		return false
	}
	w, limit := s.written, fmt.Sprintf("%s: %v", what, err)
	if !w.shortages[limit] && !w.oldShortages[limit] {
		s.log.Warn("some traffic stays on OVS", "limit", limit)
	}
	w.shortages[limit] = true
	return true
}

// retryShortages has the next Commit write whatever did not fit.
func (s *Switch) retryShortages() {
	w := s.written
	w.oldShortages, w.shortages = w.shortages, map[string]bool{}
	if len(w.oldShortages) > 0 {
		s.markAll()
		s.markTunnels()
		w.dvrMACs = nil
		for id := range s.addressSets {
			s.dirtySets[id] = true
		}
	}
}
