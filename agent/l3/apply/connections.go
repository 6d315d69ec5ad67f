package apply

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

// revocation is what is known of a namespace's conntrack entries.
type revocation struct {
	// checked is true while conntrack is known to hold nothing that the rules have revoked.
	checked bool
	// held has the external addresses that the namespace was seen to have or to translate since the last check.
	held map[netip.Addr]bool
}

func (p *pass) revocation() *revocation {
	if p.revocations[p.plan.Name] == nil {
		p.revocations[p.plan.Name] = &revocation{held: map[netip.Addr]bool{}}
	}
	return p.revocations[p.plan.Name]
}

// compareConnections lists housekeeping only: what conntrack holds is not worth reading until the rules are written.
func (p *pass) compareConnections(want *plan.Plan) error {
	if p.plan.Role == plan.Floating {
		return nil
	}
	p.Step(p.tuneConntrack)
	p.Step(func() error { return p.revokeConnections(want) })
	return nil
}

// tuneConntrack has segments translated whatever window conntrack has seen. One that it refused would reach the router
// itself, which answers with a reset. Conntrack misjudges the window when the fast path has carried a part of the
// connection, when another node has, and after some retransmissions.
func (p *pass) tuneConntrack() error {
	restore := func() error { return conntrack.RestoreTimeouts(func(model.Zone) bool { return true }) }
	if err := p.NS.Do(restore); err != nil {
		p.node.log.Warn("cannot put back conntrack's timeouts, which an earlier release raised", "namespace", p.plan.Name, "error", err)
	}
	return p.NS.Do(conntrack.BeLiberal)
}

// revokeConnections deletes the conntrack entries that would carry on a translation whose rule is gone, and
// cuts the connections that firewall groups deny.
func (p *pass) revokeConnections(want *plan.Plan) error {
	state := p.revocation()
	for _, device := range p.plan.Devices {
		for _, address := range slices.Concat(device.Addresses, device.Virtual) {
			delete(state.held, address.Addr())
		}
	}
	for _, floating := range p.plan.View.FloatingIPs {
		delete(state.held, floating.Address)
	}
	retired := slices.Collect(maps.Keys(state.held))
	if state.checked && len(retired) == 0 {
		return nil
	}
	err := p.NS.Do(func() error { return deleteConnections(p.plan.Revoked(retired)) })
	if denied := want.Denied(p.plan); denied != nil && err == nil {
		err = p.NS.Do(func() error { return cutConnections(denied) })
	}
	if state.checked = err == nil; err != nil {
		return fmt.Errorf("delete revoked connections: %w", err)
	}
	clear(state.held)
	p.Retired = append(p.Retired, retired...)
	return nil
}

func deleteConnections(revoked func(plan.Connection) bool) error {
	var table conntrack.Table
	defer table.Close()
	entries, err := table.Find(func(e conntrack.Entry) bool {
		// Only IPv4 is translated.
		return e.Original.Source.Addr().Is4() && revoked(connectionOf(e))
	})
	for i := 0; err == nil && i < len(entries); i++ {
		err = table.Delete(entries[i])
	}
	return err
}

func connectionOf(e conntrack.Entry) plan.Connection {
	return plan.Connection{
		Protocol: e.Original.Protocol, Source: e.Original.Source, Destination: e.Original.Destination,
		NewSource: e.Reply.Destination, NewDestination: e.Reply.Source,
	}
}
