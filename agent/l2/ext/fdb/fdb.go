// Package fdb plans the entries by which the switch inside an SR-IOV NIC learns of the ports behind Open vSwitch. Without
// them it sends to the wire what a virtual function has for such a port. Package applier writes them.
package fdb

import (
	"strings"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Entry makes a NIC keep the frames for a MAC on the node.
type Entry struct {
	NIC string
	MAC model.MAC
}

// Extension is the fdb extension. The zero value is ready for use.
type Extension struct {
	// Entries is what the NICs should have, with the ports that need each.
	Entries set.Index[Entry, model.PortID]
	// Due says that the NICs have to be compared with Entries. The applier clears it.
	Due bool

	ports map[model.PortID][]Entry
}

// Port leaves the port as it is: an entry steers only what has yet to reach the node's bridges or hooks.
func (*Extension) Port(*plan.Pass, plan.Port) plan.Share {
	return plan.Share{Verdict: model.Accelerate()}
}

// Shared follows the ports of VMs, of routers' interfaces and of DHCP servers.
func (e *Extension) Shared(pass *plan.Pass) plan.Shared {
	if e.ports == nil {
		e.ports = map[model.PortID][]Entry{}
	}
	for _, p := range pass.Ports {
		var entries []Entry
		if p.IsWired() && (p.Wired.BelongsToVM() || strings.HasPrefix(p.Wired.Owner, model.OwnerRouterInterface) || p.Wired.Owner == "network:dhcp") {
			for _, nic := range pass.State.Settings.SharedNICs[p.Wired.Segment.PhysicalNetwork] {
				entries = append(entries, Entry{nic, p.Wired.MAC})
			}
		}
		e.Due = e.Due || len(entries)+len(e.ports[p.ID]) > 0
		e.Entries.Remove(p.ID, e.ports[p.ID]...)
		e.Entries.Add(p.ID, entries...)
		set.Store(e.ports, p.ID, entries, entries != nil)
	}
	return plan.Shared{}
}
