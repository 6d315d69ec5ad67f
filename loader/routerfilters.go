package loader

import (
	"errors"
	"fmt"
	"sync/atomic"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/maps"
)

// errExclusions says that the programs could not tell what to leave to a router, which keeps that one router slow.
var errExclusions = errors.New("some of its connections must not be accelerated")

// writeFilters gives the programs a suspended router's policy. If its filters do not fit, nothing opens through the
// router, and its flows still earn leases. An error says that even its exclusions do not.
func (m *routerMaps) writeFilters(id model.RouterID, written *writtenRouter, p policy.Router) (maps.RouterFilters, error) {
	write := func(p policy.Router) (maps.RouterFilters, error) {
		filters, err := maps.CompileFilters(p, written.slot)
		if err == nil {
			_, err = m.filters.set(id, filters.Pages)
		}
		return filters, err
	}
	filters, err := write(p)
	written.unfiltered = err
	if err != nil {
		p.Filters = nil
		if filters, err = write(p); err != nil {
			return filters, fmt.Errorf("%w: %w", errExclusions, err)
		}
	}
	var filtered uint32
	if p.Directed || len(p.Filters) > 0 {
		filtered = 1
	}
	atomic.StoreUint32(&m.handOver.zones[maps.RouterZone(written.slot)].Filtered, filtered)
	return filters, nil
}

// isFiltered reports whether it matters to a router which end has opened a connection.
func (h *HandOver) isFiltered(zone model.Zone) bool {
	return atomic.LoadUint32(&h.zones[zone].Filtered) != 0
}
