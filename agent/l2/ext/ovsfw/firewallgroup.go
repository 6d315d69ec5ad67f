package ovsfw

import (
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
)

// addFirewallGroup puts a port's firewall group before the rules of its security groups. Its flows can deny, so they are
// no grants, and connections open in the fast path only by what is left of those rules.
func addFirewallGroup(share *plan.Share, compiler flows.Integration, p flows.Port, rules policy.Port) {
	share.Flows, share.Zone = compiler.FirewallGroup(p), model.Zone(p.VLAN)
	if compiler.Hint == 0 {
		return
	}
	// The programs would let a reply through that the security groups have no rule for.
	if rules.Stateless {
		share.NotOpening = "no connection opens in the fast path: it has a firewall group and stateless security groups"
		return
	}
	both, leftOut, err := rules.Within(p.Firewall, p.Sources())
	if err != nil {
		share.NotOpening = "no connection opens in the fast path: its firewall group has " + err.Error()
		return
	}
	share.Rules, share.Uniform = &both, true
	if leftOut != "" {
		share.NotOpening = "some connections may not open in the fast path: " + leftOut
	}
}
