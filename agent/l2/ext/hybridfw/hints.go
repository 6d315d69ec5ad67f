package hybridfw

import (
	"fmt"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// Conntrack may not know a connection that has opened in the fast path, so a packet of one carries its role in its mark.
// A port believes that about its own fixed addresses only, since no other opens there. Such a packet is kept from
// conntrack. It then passes if it is a reply or a related error, and otherwise meets the rules as a first packet does.
// Before a port loses a permission its connections are handed over, so that they are revoked like any other.

// hintedChain is in the raw table.
const hintedChain = chainPrefix + "hinted"

// anyHint is the rule that leads there. It comes before those that choose a zone.
func anyHint(hint model.Hint) string {
	return fmt.Sprintf("-m mark --mark %#x/%#x -j %s", uint32(hint), ^uint32(model.HintRoles), hintedChain)
}

// untracked returns the port's rules in hintedChain.
func (p *Port) untracked(family model.Family) (rules []string) {
	if p.Hint == 0 || !p.Tracked() {
		return nil
	}
	for _, ip := range p.Port.IPs {
		if model.FamilyOf(ip) == family {
			const format = "%s %s -m physdev --physdev-in %s -j CT --notrack"
			rules = append(rules, fmt.Sprintf(format, "-s", single(ip), p.ID.TapDevice()), fmt.Sprintf(format, "-d", single(ip), p.ID.BridgeVeth()))
		}
	}
	return rules
}

// hinted returns the rules that stand in for the one on established and related packets.
func (p *Port) hinted() (rules []chainRule) {
	if p.Hint == 0 || !p.Tracked() {
		return nil
	}
	for _, role := range []model.Hint{model.HintReply, model.HintRelated} {
		rules = append(rules, chainRule{
			Rule: policy.Rule{Action: policy.Allow}, tracked: fmt.Sprintf("-m mark --mark %#x -m conntrack --ctstate UNTRACKED", uint32(p.Hint|role)),
		})
	}
	return rules
}
