package diagnose

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/policy"
	neutronl3 "shunt/agent/source/neutron/l3"
)

// routerFirewalls names each interface whose group Shunt enforces otherwise than the stock agent does.
func (c *checker) routerFirewalls(ctx context.Context, ports []neutronl3.FirewalledPort) {
	const subject, fix = "traffic", "make sure that the group allows the traffic that it has to, or take the port out of it"
	if len(ports) == 0 {
		return
	}
	c.pass(subject, fmt.Sprintf("%d router interfaces are in firewall groups, which would be enforced", len(ports)))
	if _, err := admin.Query[admin.Status](ctx, c.RunDir, admin.L3); !errors.Is(err, admin.ErrNotRunning) {
		return
	}
	for _, port := range ports {
		if change := firewallChange(port, ports); change != "" {
			c.warn(subject, fmt.Sprintf("%s of router %s: %s", port.ID, port.Router, change), fix)
		}
	}
}

func firewallChange(port neutronl3.FirewalledPort, all []neutronl3.FirewalledPort) string {
	group := model.Label(port.Group.ID, port.Group.Name)
	switch {
	case port.Distributed:
		return "firewall group " + group + " would filter its external traffic, and drop any that is routed without NAT and returns by " +
			"another node; on a distributed router the stock agent filters nothing"
	case slices.ContainsFunc(all, func(other neutronl3.FirewalledPort) bool {
		return other.Router == port.Router && other.Group.ID != port.Group.ID
	}):
		return "what no rule of firewall group " + group + " matches would be dropped; the stock agent does that only for the router's last updated group"
	case repeatsARule(port.Group):
		return "a rule that firewall group " + group + " repeats would count in its first place; the stock agent keeps only its last"
	default:
		return ""
	}
}

// repeatsARule reports whether a rule comes again after one with another action.
func repeatsARule(group *model.FirewallGroup) bool {
	for _, direction := range []model.Direction{model.Ingress, model.Egress} {
		rules := policy.OfFirewall(group, direction)
		for i, first := range rules {
			later := rules[i+1:]
			other := slices.IndexFunc(later, func(r policy.Rule) bool { return r.Family == first.Family && r.Action != first.Action })
			if other >= 0 && slices.ContainsFunc(later[other:], func(r policy.Rule) bool {
				return r.Action == first.Action && reflect.DeepEqual(r.Match, first.Match)
			}) {
				return true
			}
		}
	}
	return false
}
