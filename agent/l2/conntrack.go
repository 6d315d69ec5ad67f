package l2

import (
	"context"
	"net/netip"

	"shunt/agent/model"
)

// connections names the conntrack entries of an address, or of a whole zone if addr is the zero value.
//
// Flushing them revokes nothing, which flows alone do. It keeps the next holder of the address or zone from getting
// replies to connections that it never opened.
type connections struct {
	zone model.LocalVLAN
	addr netip.Addr
}

// takeAddresses flushes the connections of addresses that another port had before. They are not flushed when a port
// leaves: its VM may have migrated, and its peers on this node still need their half of each connection.
func (a *Agent) takeAddresses(p *port) {
	for _, ip := range p.wired.IPs {
		if holder, held := p.network.holders[ip]; held && holder != p.id {
			a.flushBefore.add(connections{p.network.VLAN, ip})
		}
		p.network.holders[ip] = p.id
	}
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
		if !c.addr.IsValid() {
			if err := a.switchd.FlushZone(ctx, a.integration.name, c.zone); err != nil {
				return err
			}
		} else if err := a.switchd.FlushAddress(ctx, a.integration.name, c.zone, c.addr); err != nil {
			// An older OVS will never be able to, so trying again would hold up everything for good.
			a.log.Warn("old connections stay until they time out", "error", err)
		}
		delete(pending, c)
	}
	return nil
}
