package hybridfw

import (
	"fmt"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/set"
)

const chainPrefix = model.HybridChainPrefix

var l2Agent = ruleset.Owner{Prefix: chainPrefix, Shared: []string{model.FilterTopChain}}

// The chains that all ports share.
const (
	preroutingChain = chainPrefix + "PREROUTING"
	inputChain      = chainPrefix + "INPUT"
	forwardChain    = chainPrefix + "FORWARD"
	dispatchChain   = chainPrefix + "sg-chain"
	fallbackChain   = chainPrefix + "sg-fallback"
)

// PortRules is one port's part of the hybrid firewall, for one IP version.
type PortRules struct {
	// filtered and accepted go into forwardChain, where every port's filtered come before any port's accepted.
	zones, input, filtered, accepted, dispatch []string
	// untranslated keeps the node's own NAT rules, such as kube-proxy's, off the port's bridged traffic.
	untranslated []string
	chains       ruleset.Table
	// hinted go into hintedChain, and are for packets that have the hint.
	hinted []string
	hint   model.Hint
}

// Compile returns the port's rules. Its ID must be Nameable.
func (p *Port) Compile(family model.Family) PortRules {
	tap := p.ID.TapDevice()
	arriving := "-m physdev --physdev-out " + tap + " --physdev-is-bridged -j "
	leaving := "-m physdev --physdev-in " + tap + " --physdev-is-bridged -j "
	veth := p.ID.BridgeVeth()
	untranslated := []string{"-m physdev --physdev-in " + tap + " -j ACCEPT", "-m physdev --physdev-in " + veth + " -j ACCEPT"}
	switch {
	case p.Port == nil:
		return PortRules{filtered: []string{arriving + drop, leaving + drop}}
	case p.Port.NetworkOwned():
		return PortRules{accepted: []string{arriving + "ACCEPT", leaving + "ACCEPT"}, untranslated: untranslated}
	case !p.Filtered():
		return PortRules{accepted: []string{arriving + "ACCEPT", leaving + "ACCEPT"}, input: []string{leaving + "ACCEPT"}, untranslated: untranslated}
	}
	tracking := " -j CT --notrack"
	if p.Tracked() {
		tracking = fmt.Sprintf(" -j CT --zone %d", p.Zone)
	}
	rules := PortRules{
		zones:    []string{"-m physdev --physdev-in " + veth + tracking, "-i " + veth + tracking, "-m physdev --physdev-in " + tap + tracking},
		input:    []string{leaving + p.chainName(rulesChain[model.Egress])},
		filtered: []string{arriving + dispatchChain, leaving + dispatchChain},
		dispatch: []string{arriving + p.chainName(rulesChain[model.Ingress]), leaving + p.chainName(rulesChain[model.Egress])},
		chains:   ruleset.Table{}, untranslated: untranslated, hinted: p.untracked(family), hint: p.Hint,
	}
	for name, chain := range p.chains(family) {
		// Groups may repeat each other's rules.
		spelt, seen := &ruleset.Chain{}, map[string]bool{}
		for _, rule := range chain {
			if text := rule.spell(family); !seen[text] {
				spelt.Rules, seen[text] = append(spelt.Rules, text), true
			}
		}
		rules.chains[name] = spelt
	}
	return rules
}

// Assemble returns the whole hybrid firewall for one IP version.
func Assemble(ports []PortRules) ruleset.Ruleset {
	var all PortRules
	raw, nat, filter := ruleset.Table{}, ruleset.Table{}, ruleset.Table{}
	for _, port := range ports {
		all.zones = append(all.zones, port.zones...)
		all.untranslated = append(all.untranslated, port.untranslated...)
		all.hinted, all.hint = append(all.hinted, port.hinted...), max(all.hint, port.hint)
		all.input = append(all.input, port.input...)
		all.filtered = append(all.filtered, port.filtered...)
		all.accepted = append(all.accepted, port.accepted...)
		all.dispatch = append(all.dispatch, port.dispatch...)
		for name, chain := range port.chains {
			filter[name] = chain
		}
	}
	if len(all.hinted) > 0 {
		raw[hintedChain], all.zones = &ruleset.Chain{Rules: all.hinted}, slices.Insert(all.zones, 0, anyHint(all.hint))
	}
	raw[preroutingChain] = &ruleset.Chain{Rules: all.zones}
	nat[preroutingChain] = &ruleset.Chain{Rules: all.untranslated}
	filter[inputChain] = &ruleset.Chain{Rules: all.input}
	filter[forwardChain] = &ruleset.Chain{Rules: append(all.filtered, all.accepted...)}
	filter[dispatchChain] = &ruleset.Chain{Rules: append(all.dispatch, "-j ACCEPT")}
	filter[fallbackChain] = &ruleset.Chain{Rules: []string{"-j " + drop}}

	hook := func(table ruleset.Table, chain string, targets ...string) {
		table[chain] = &ruleset.Chain{}
		for _, target := range targets {
			table[chain].Rules = append(table[chain].Rules, "-j "+target)
			if table[target] == nil {
				table[target] = &ruleset.Chain{}
			}
		}
	}
	hook(raw, "PREROUTING", preroutingChain)
	hook(raw, "OUTPUT", chainPrefix+"OUTPUT")
	hook(nat, "PREROUTING", preroutingChain)
	hook(filter, model.FilterTopChain, chainPrefix+"local")
	hook(filter, "INPUT", inputChain)
	hook(filter, "FORWARD", model.FilterTopChain, forwardChain)
	hook(filter, "OUTPUT", model.FilterTopChain, chainPrefix+"OUTPUT")
	return ruleset.Ruleset{"raw": raw, "nat": nat, "filter": filter}
}

// Narrows reports whether the rules may refuse something that old let through, apart from what ipsets decide.
func (r PortRules) Narrows(old PortRules) bool {
	if !slices.Equal(r.filtered, old.filtered) || !slices.Equal(r.zones, old.zones) {
		return true
	}
	for name, chain := range r.chains {
		if old.chains[name] == nil || len(set.Without(old.chains[name].Rules, chain.Rules)) > 0 {
			return true
		}
	}
	return false
}
