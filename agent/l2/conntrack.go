package l2

import (
	"context"
	"errors"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// connections names the conntrack entries of an address, or of a whole zone if addr is the zero value.
//
// Flushing them revokes nothing, which flows alone do. It keeps the next holder of the address or zone from getting
// replies to connections that it never opened.
type connections struct {
	zone model.LocalVLAN
	addr netip.Addr
}

// flush empties pending, or returns an error and leaves in it what is still to do.
func (a *Agent) flush(ctx context.Context, pending set[connections]) error {
	if a.settings.Firewall != model.OVSFirewall {
		clear(pending)
	}
	for c := range pending {
		if c.addr.IsValid() && pending.has(connections{zone: c.zone}) {
			delete(pending, c)
		}
	}
	for c := range pending {
		err := a.switchd.FlushConntrack(ctx, a.settings.OVS.Datapath, c.zone, c.addr)
		if errors.Is(err, ovs.ErrRefused) {
			a.log.Warn("old connections stay until they time out", "zone", c.zone, "address", c.addr, "error", err)
		} else if err != nil {
			return err
		}
		delete(pending, c)
	}
	return nil
}
