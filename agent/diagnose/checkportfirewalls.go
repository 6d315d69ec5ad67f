package diagnose

import (
	"fmt"
	"slices"

	"shunt/agent/model"
)

// portFirewalls says how many of the ports that the source has answered for would be behind a firewall group.
func (c *checker) portFirewalls(ports map[model.PortID]*model.Port) {
	var filtered int
	for _, port := range ports {
		if port != nil && port.Firewall != nil {
			filtered++
		}
	}
	if c.Switch.FirewallGroups == model.OVSGroupDriver {
		c.pass("firewall", fmt.Sprintf("firewall groups would filter %d of the ports", filtered))
	}
}

// firewallGroupChanges returns what the stock agent ignores of a port's firewall group, and Shunt does not.
func (t takeover) firewallGroupChanges(port *model.Port) (changes []trafficChange) {
	group := port.Firewall
	if group == nil {
		return nil
	}
	add := func(applies bool, text, fix string) {
		if applies {
			changes = append(changes, trafficChange{SeverityWarning, fmt.Sprintf("firewall group %s %s", model.Label(group.ID, group.Name), text), fix})
		}
	}
	const review = "make sure that the group allows all that the VM needs, and no more"
	var disabled, addressed, icmp6 bool
	for _, rule := range slices.Concat(group.Ingress, group.Egress) {
		disabled, icmp6 = disabled || rule.Disabled, icmp6 || !rule.Disabled && rule.Protocol == model.ICMPv6
		addressed = addressed || !rule.Disabled && (rule.Source.Bits() > 0 || rule.Destination.Bits() > 0)
		add(rule.Invalid != "" && !rule.Disabled, fmt.Sprintf("has the rule %s, which would deny: %s", rule.ID, rule.Invalid), "replace the rule")
	}
	if t.fromStock {
		add(!group.AdminUp, "is down, which the stock agent ignores; it would let nothing through", "enable the group, unless that is meant")
		add(addressed, "has rules with addresses, which the stock agent applies to every address; they would apply only to those", review)
		add(disabled, "has disabled rules, which the stock agent applies; they would be left out", review)
		add(icmp6, "has IPv6 rules for ICMP, which match nothing under the stock agent if they say icmp; they would match ICMPv6", review)
		add(!port.PortSecurity, "blocks a port without port security under the stock agent; its rules would decide", review)
	}
	return changes
}
