// Package plan turns metering labels into the stock metering agent's iptables chains, and reads those back.
//
// Each label has two chains. One holds its rules, which jump to the other. That has a single rule, which does nothing
// but count. Its comment names the counter, which tells Shunt's chains from the stock agent's.
package plan

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Prefix begins the name of every chain of a metering agent, stock or Shunt.
const Prefix = "neutron-meter-"

const (
	topChain     = Prefix + "FORWARD"
	rulesChain   = Prefix + "r-"
	counterChain = Prefix + "l-"
	counterRule  = `-m comment --comment "shunt counter %016x"`
	table        = "filter"
)

var owner = ruleset.Owner{Prefix: Prefix, Shared: []string{model.FilterTopChain}}

// Key is the part of a label's id that names its chains.
type Key string

// KeyOf cuts an id where the name of a chain ends.
func KeyOf(id model.LabelID) Key { return Key(id[:min(len(id), 12)]) }

// CounterChain returns the name of the chain that counts for the label.
func (k Key) CounterChain() string { return counterChain + string(k) }

// Namespace is what is metered in one namespace.
type Namespace struct {
	// Device leads to the external network.
	Device string
	Meters map[Key]model.Meter
}

// Devices returns the namespaces in which a router's traffic leaves for the external network, each with the device that it
// leaves by.
func Devices(router *model.MeteredRouter) map[string]string {
	gateway := (&model.Gateway{RouterPort: model.RouterPort{ID: router.Gateway}}).Device()
	switch {
	case router.Gateway == "":
		return nil
	case router.Distributed:
		return map[string]string{router.ID.Namespace(): router.ID.ToFloatingDevice(), router.ID.SNATNamespace(): gateway}
	}
	return map[string]string{router.ID.Namespace(): gateway}
}

// Ordered returns a label's rules as its chain has them, whichever order the source had.
func Ordered(rules []model.MeteringRule) []model.MeteringRule {
	return slices.SortedFunc(slices.Values(rules), func(a, b model.MeteringRule) int {
		if a.Excluded == b.Excluded {
			return cmp.Compare(match(a, ""), match(b, ""))
		} else if a.Excluded {
			return -1
		}
		return 1
	})
}

// match spells a rule's conditions as iptables-save does.
func match(rule model.MeteringRule, device string) (text string) {
	if rule.Source.Bits() > 0 {
		text += "-s " + rule.Source.String() + " "
	}
	if rule.Destination.Bits() > 0 {
		text += "-d " + rule.Destination.String() + " "
	}
	if rule.Direction == model.Egress {
		return text + "-o " + device
	}
	return text + "-i " + device
}

func (n Namespace) rules() ruleset.Ruleset {
	rules := ruleset.Ruleset{}
	rules.Append(table, "FORWARD", "-j "+model.FilterTopChain, "-j "+topChain)
	for _, key := range set.Sorted(n.Meters) {
		chain := rulesChain + string(key)
		rules.Append(table, topChain, "-j "+chain)
		rules.Append(table, key.CounterChain(), fmt.Sprintf(counterRule, uint64(n.Meters[key].Counter)))
		rules.Append(table, chain)
		for _, rule := range n.Meters[key].Rules {
			target := key.CounterChain()
			if rule.Excluded {
				target = "RETURN"
			}
			rules.Append(table, chain, match(rule, n.Device)+" -j "+target)
		}
	}
	return rules
}

// Diff returns the input with which "iptables-restore --noflush" makes the filter table hold the plan, or "", and describes
// it. A counter that stays is not touched.
func (n Namespace) Diff(filter ruleset.Table) (script string, changes []model.Change) {
	have := ruleset.Ruleset{table: filter}
	if len(n.Meters) == 0 {
		return ruleset.Owner{Prefix: Prefix}.Removal(have)
	}
	want := n.rules()
	return owner.Diff(have, want), owner.Changes(have, want)
}

// Built reports whether an L3 agent has written a namespace's rules. Both agents would otherwise make the chain they share.
func Built(filter ruleset.Table) bool { return filter[model.FilterTopChain] != nil }

// CounterOf returns the counter that a label has in a table, or zero if it has none of Shunt's.
func CounterOf(filter ruleset.Table, key Key) (id model.CounterID) {
	if rules := filter.Rules(key.CounterChain()); len(rules) == 1 {
		if _, err := fmt.Sscanf(rules[0], counterRule, &id); err == nil {
			return id
		}
	}
	return 0
}

// Read returns the plan that a filter table holds. It reports false unless the table holds exactly that.
func Read(filter ruleset.Table) (n Namespace, exact bool) {
	n.Meters = map[Key]model.Meter{}
	for _, jump := range filter.Rules(topChain) {
		key := Key(strings.TrimPrefix(jump, "-j "+rulesChain))
		meter := model.Meter{Counter: CounterOf(filter, key)}
		for _, text := range filter.Rules(rulesChain + string(key)) {
			var rule model.MeteringRule
			rule, n.Device = readRule(text)
			meter.Rules = append(meter.Rules, rule)
		}
		n.Meters[key] = meter
	}
	return n, len(n.Meters) > 0 && len(owner.DiffTable(filter, n.rules()[table])) == 0
}

// readRule passes over what it does not know, which the rule then lacks when it is spelt again.
func readRule(text string) (rule model.MeteringRule, device string) {
	for words := strings.Fields(text); len(words) > 1; words = words[2:] {
		switch value := words[1]; words[0] {
		case "-s":
			rule.Source, _ = netip.ParsePrefix(value)
		case "-d":
			rule.Destination, _ = netip.ParsePrefix(value)
		case "-i":
			rule.Direction, device = model.Ingress, value
		case "-o":
			rule.Direction, device = model.Egress, value
		case "-j":
			rule.Excluded = value == "RETURN"
		}
	}
	return rule, device
}

// Counting returns the meters in the order of their keys.
func (n Namespace) Counting() (meters []model.Meter) {
	for _, key := range set.Sorted(n.Meters) {
		meters = append(meters, n.Meters[key])
	}
	return meters
}

// WithoutChains returns the rules without the chains that Read looks at.
func WithoutChains(rules ruleset.Ruleset) ruleset.Ruleset {
	rest := maps.Clone(rules)
	rest[table] = maps.Clone(rules[table])
	maps.DeleteFunc(rest[table], func(name string, _ *ruleset.Chain) bool { return owner.Owns(name) })
	return rest
}

// WithoutHooks returns the rules without the jumps into a metering agent's chains, which do nothing by themselves. The stock
// agent leaves them behind when the last label has gone.
func WithoutHooks(rules ruleset.Ruleset) ruleset.Ruleset {
	rest := ruleset.Ruleset{}
	for name, chains := range rules {
		rest[name] = ruleset.Table{}
		for chainName, chain := range chains {
			kept := *chain
			if !owner.Owns(chainName) {
				kept.Rules = slices.DeleteFunc(slices.Clone(chain.Rules), func(rule string) bool { return strings.HasPrefix(rule, "-j "+Prefix) })
			}
			rest[name][chainName] = &kept
		}
	}
	return rest
}
