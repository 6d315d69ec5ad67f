package plan

import (
	"fmt"

	"shunt/agent/model"
)

// passOpened returns the rules that come before those of a namespace's filters. The fast path has checked the first
// packet of a connection that opens there, and conntrack may not know it yet. A later packet that takes the router would
// then seem new or invalid. So the router's hooks mark it, and it passes as an established one would.
func (c *compiler) passOpened(ns *Namespace) []IPTablesRule {
	if !c.Accelerated || len(ns.Policy.Filters) == 0 || ns.Role == SNAT {
		return nil
	}
	if c.Settings.ExternalMark == model.OpenedMark || c.Settings.Metadata.Mark == model.OpenedMark {
		c.plan.Selective = true
		return nil
	}
	var share Share
	marked := fmt.Sprintf("-m mark --mark %#x/0xffff", model.OpenedMark)
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		share.AddRule(family, "filter", "FORWARD", "%s -j ACCEPT", marked)
	}
	if ns.Role == Centralized {
		// The mark of what comes from outside would overwrite it. Without that one, the packet would be taken for a hairpin.
		share.AddRule(model.IPv4, "mangle", "mark", "%s -j RETURN", marked)
		share.AddRule(model.IPv4, "nat", "snat", "%s -m conntrack --ctstate DNAT -j ACCEPT", marked)
	}
	return share.Rules
}
