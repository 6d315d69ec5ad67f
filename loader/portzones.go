package loader

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// flushIntoZones writes each connection into its network's zone, or under the hybrid firewall into those of its ports.
func (h *HandOver) flushIntoZones() {
	var ready, twice []write
	for _, w := range h.pending {
		zones, err := h.conntrackZones(w.Opened)
		switch {
		case err != nil:
			h.err = cmp.Or(h.err, err)
		case len(zones) == 0:
			w.release = true
			h.record(w)
		case len(zones) == 1:
			w.into = zones[0]
			ready = append(ready, w)
		default:
			w.into, w.next = zones[0], zones[1]
			twice = append(twice, w)
		}
	}
	for _, w := range h.store(&h.table, twice, write.connection, h.resolve) {
		w.into = w.next
		ready = append(ready, w)
	}
	h.put(&h.table, ready, write.connection, h.resolve)
}

// conntrackZones returns none for a connection whose ports have gone.
func (c *Connections) conntrackZones(opened maps.Opened) (zones []model.Zone, err error) {
	if c.opening.PortZones == 0 {
		return []model.Zone{opened.Zone}, nil
	}
	for _, key := range []bpf.ShuntPortZoneKey{maps.PortZoneKey(opened.Zone, opened.Source.Addr()), maps.PortZoneKey(opened.Zone, opened.Destination.Addr())} {
		var home bpf.ShuntPortZone
		if err := c.portZones.Lookup(key, &home); err == nil {
			zones = append(zones, model.Zone(home.Zone))
		} else if !errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil, fmt.Errorf("find the zones of the connection from %s to %s: %w", opened.Source, opened.Destination, err)
		}
	}
	return zones, nil
}
