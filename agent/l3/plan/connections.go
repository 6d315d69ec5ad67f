package plan

import (
	"net/netip"

	"shunt/agent/model"
)

// Connection is a conntrack entry, as its first packet came in and as it was sent on.
type Connection struct {
	Protocol                  model.Protocol
	Source, Destination       netip.AddrPort
	NewSource, NewDestination netip.AddrPort
}

// Revoked returns a test for connections that are translated in a way that the plan no longer has. Such an entry
// would outlive its rule for as long as packets keep coming. retired are the addresses that the router gives up.
//
// Connections that touch no address of the gateway are never revoked: another owner's rules may have made them.
func (ns *Namespace) Revoked(retired []netip.Addr) func(Connection) bool {
	gone := map[netip.Addr]bool{}
	for _, addr := range retired {
		gone[addr] = true
	}
	floating := map[netip.Addr]*model.FloatingIP{}
	for i, f := range ns.View.FloatingIPs {
		floating[f.Address] = &ns.View.FloatingIPs[i]
	}
	gateway, tunnelled := ns.View.Gateway, ns.View.VPNPaths()
	return func(c Connection) bool {
		source, newSource := c.Source.Addr(), c.NewSource.Addr()
		if gone[c.Destination.Addr()] || gone[newSource] || evadesVPN(tunnelled, c) {
			return true
		}
		if f := floating[c.Destination.Addr()]; f != nil && !leadsTo(f, c) {
			return true
		}
		if source == newSource {
			return false
		}
		if f := floating[newSource]; f != nil {
			return f.FixedIP != source
		}
		// Hairpin connections take the gateway's address with SNAT off too.
		return gateway != nil && !gateway.SNAT && newSource == gateway.SNATAddress() && c.Destination == c.NewDestination
	}
}

// leadsTo reports whether f sends c where it has been going.
func leadsTo(f *model.FloatingIP, c Connection) bool {
	port := c.Destination.Port()
	for _, forwarding := range f.Forwardings {
		external, internal := forwarding.ExternalPorts, forwarding.InternalPorts
		if forwarding.Protocol != c.Protocol || port < external.Min || port > external.Max {
			continue
		}
		if c.NewDestination.Addr() != forwarding.InternalIP {
			return false
		}
		got := c.NewDestination.Port()
		if external.Min == external.Max {
			return got >= internal.Min && got <= internal.Max
		}
		return got == internal.Min+(port-external.Min)%(internal.Max-internal.Min+1)
	}
	if f.FixedIP.IsValid() {
		return c.NewDestination.Addr() == f.FixedIP
	}
	return c.NewDestination == c.Destination
}
