// Package ovsfw enforces security groups and firewall groups with OpenFlow. A filtered port's own flows lead its
// packets to the rule tables, where nothing passes without a flow from here.
package ovsfw

import (
	"maps"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension is the openvswitch firewall. Under the hybrid one it filters the ports that iptables cannot see. The zero
// value is ready for use.
type Extension struct {
	sets         map[model.PortID][]model.AddressSetID
	users        set.Index[model.AddressSetID, model.PortID]
	conjunctions flows.ConjunctionIDs
}

// Port returns the flows of a port's rules.
func (e *Extension) Port(pass *plan.Pass, p plan.Port) plan.Share {
	share := plan.Share{Grants: pass.Compiler.Rules(p.Wired, e.conjunctions), Verdict: model.Accelerate()}
	if !pass.Compiler.Filters(p.Wired) {
		return share
	}
	rules := policy.OfGroups(p.Wired.SecurityGroups)
	if p.Wired.Firewall != nil {
		addFirewallGroup(&share, pass.Compiler, p.Wired, rules)
		return share
	}
	if !rules.Stateless {
		share.Zone = model.Zone(p.Wired.VLAN)
	}
	if pass.Compiler.Hint != 0 {
		share.Rules = &rules
	}
	return share
}

// Shared returns the flows of the address sets that have changed, come into use or gone out of it, and those for hints.
func (e *Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	if e.sets == nil {
		e.sets = map[model.PortID][]model.AddressSetID{}
	}
	for _, p := range pass.Ports {
		e.users.Remove(p.ID, e.sets[p.ID]...)
		delete(e.sets, p.ID)
		if p.IsWired() {
			e.sets[p.ID] = pass.Compiler.AddressSets(p.Wired)
			e.users.Add(p.ID, e.sets[p.ID]...)
		}
	}
	changed := e.renumber()
	for id := range changed {
		shared.Recompile = append(shared.Recompile, set.Sorted(e.users[id])...)
	}
	changed.AddAll(pass.Changed.AddressSets)
	for id := range changed {
		grant := plan.Grant{Bridge: pass.Integration, Unit: flows.Unit("address set " + id), Users: set.Sorted(e.users[id])}
		if conjunction, used := e.conjunctions[id]; used {
			grant.Flows = pass.Compiler.AddressSet(conjunction, pass.State.AddressSets[id])
		}
		shared.Grants = append(shared.Grants, grant)
	}
	if pass.Changed.Config {
		hints := plan.Grant{Bridge: pass.Integration, Unit: "hints"}
		// Nothing is accelerated beside hardware offload, and a match on the mark would keep flows from the hardware.
		if pass.State.System.OtherConfig["hw-offload"] != "true" {
			hints.Flows = pass.Compiler.Hints()
		}
		shared.Grants = append(shared.Grants, hints)
	}
	return shared
}

// renumber gives ids to the address sets that are in use, and returns those whose id is new, moved or dropped.
func (e *Extension) renumber() (changed set.Of[model.AddressSetID]) {
	if maps.EqualFunc(e.conjunctions, e.users, func(flows.ConjunctionID, set.Of[model.PortID]) bool { return true }) {
		return nil
	}
	old := e.conjunctions
	e.conjunctions = flows.NewConjunctionIDs(set.Sorted(e.users))
	for _, ids := range []flows.ConjunctionIDs{old, e.conjunctions} {
		for id := range ids {
			changed.Put(id, old[id] != e.conjunctions[id])
		}
	}
	return changed
}
