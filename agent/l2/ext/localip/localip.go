// Package localip lets the VMs of one node and network reach a port among them under a further address. A VM on a node
// without such a port reaches the address's real owner, and so does the port itself.
package localip

import (
	"net/netip"
	"slices"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension is the local_ip extension. The zero value is ready for use.
type Extension struct {
	wired map[model.PortID]flows.Port
	// members has the wired ports of each local VLAN, and servers those of them that local IPs lead to.
	members, servers set.Index[model.LocalVLAN, model.PortID]
}

// serves is false until a migrating VM has arrived.
func serves(p flows.Port) bool { return p.Port != nil && len(p.LocalIPs) > 0 && !p.Incoming }

// Shared has a network's ports compiled again when one of its servers changes.
func (e *Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	if e.wired == nil {
		e.wired = map[model.PortID]flows.Port{}
	}
	var changed set.Of[model.LocalVLAN]
	for _, p := range pass.Ports {
		old := e.wired[p.ID]
		e.members.Remove(p.ID, old.VLAN)
		e.servers.Remove(p.ID, old.VLAN)
		if serves(old) {
			changed.Add(old.VLAN)
		}
		set.Store(e.wired, p.ID, p.Wired, p.IsWired())
		if p.IsWired() {
			e.members.Add(p.ID, p.Wired.VLAN)
		}
		if serves(p.Wired) {
			e.servers.Add(p.ID, p.Wired.VLAN)
			changed.Add(p.Wired.VLAN)
		}
	}
	for vlan := range changed {
		shared.Recompile = append(shared.Recompile, set.Sorted(e.members[vlan])...)
	}
	return shared
}

// Port returns the flows by which a port reaches its network's local IPs. A server stays slow, and with it all that is
// translated. A client's share is not uniform, so each of its other flows has to be seen to pass unchanged.
func (e *Extension) Port(pass *plan.Pass, p plan.Port) plan.Share {
	share := plan.Share{Verdict: model.Accelerate()}
	// taken has the addresses that are not translated, or not again. Of two servers, the first gets the clients.
	var taken set.Of[netip.Addr]
	taken.Add(p.Wired.IPs...)
	if serves(p.Wired) {
		share.Verdict = model.StaySlow("a local IP leads to it")
		for _, l := range p.Wired.LocalIPs {
			share.Flows = append(share.Flows, flows.LocalIPOwner(p.Wired, l)...)
			taken.Add(l.Address)
		}
	}
	if !p.Wired.BelongsToVM() {
		return share
	}
	for _, id := range set.Sorted(e.servers[p.Wired.VLAN]) {
		server := e.wired[id]
		for _, l := range server.LocalIPs {
			if !taken.Has(l.Address) && !slices.Contains(server.IPs, l.Address) {
				taken.Add(l.Address)
				share.Flows = append(share.Flows, pass.Compiler.LocalIP(p.Wired, server, l, pass.State.Settings.StaticNAT)...)
			}
		}
	}
	return share
}
