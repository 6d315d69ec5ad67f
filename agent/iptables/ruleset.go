// Package iptables compiles routers and the hybrid firewall into iptables rules, and the difference between two rule
// sets into input for iptables-restore.
package iptables

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// own is the prefix of the chains that belong to the L3 agent, stock or Shunt.
const own = "neutron-l3-agent-"

// owner is the prefix of one agent's chains.
type owner string

const l3Agent owner = own

// Every Neutron agent in a namespace hooks its own chains into these two and into the built-in ones.
const (
	filterTop         = "neutron-filter-top"
	postroutingBottom = "neutron-postrouting-bottom"
)

// Ruleset holds the tables of one IP version by name.
type Ruleset map[string]Table

// Table holds chains by name.
type Table map[string]*Chain

// Chain is a list of rules, each spelt as iptables-save spells it after "-A CHAIN ".
type Chain struct {
	// Policy is set only on a built-in chain that was read from the kernel.
	Policy string
	Rules  []string
}

// Parse reads the output of iptables-save.
func Parse(saved string) (Ruleset, error) {
	rules := Ruleset{}
	var table Table
	for line := range strings.Lines(saved) {
		line = strings.TrimSpace(line)
		first, rest, _ := strings.Cut(line, " ")
		second, rest, _ := strings.Cut(rest, " ")
		switch {
		case line == "" || line[0] == '#':
		case line[0] == '*':
			table = Table{}
			rules[line[1:]] = table
		case line == "COMMIT":
			table = nil
		case line[0] == ':' && table != nil:
			table[first[1:]] = &Chain{Policy: strings.TrimPrefix(second, "-")}
		case first == "-A" && table[second] != nil:
			table[second].Rules = append(table[second].Rules, rest)
		default:
			return nil, fmt.Errorf("unexpected line %q", line)
		}
	}
	if table != nil {
		return nil, errors.New("the last table has no COMMIT")
	}
	return rules, nil
}

// Foreign names a chain in which someone else judges or counts packets, as "TABLE CHAIN". It returns "" if there is none.
func (r Ruleset) Foreign() string {
	for _, name := range sortedKeys(r) {
		for _, chainName := range sortedKeys(r[name]) {
			chain := r[name][chainName]
			if l3Agent.owns(chainName) {
				continue
			}
			if (chain.Policy != "" && chain.Policy != "ACCEPT") || len(l3Agent.hooks(chain.Rules)) != len(chain.Rules) {
				return name + " " + chainName
			}
		}
	}
	return ""
}

func (t Table) rules(chain string) []string {
	if t[chain] == nil {
		return nil
	}
	return t[chain].Rules
}

func (o owner) owns(chain string) bool { return strings.HasPrefix(chain, string(o)) }

func isBuiltIn(chain string) bool {
	return slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, chain)
}

// hooks returns those rules of a shared chain that the agent puts there.
func (o owner) hooks(rules []string) []string {
	return slices.DeleteFunc(slices.Clone(rules), func(rule string) bool {
		chain, unconditional := strings.CutPrefix(uncommented(rule), "-j ")
		return !unconditional || (!o.owns(chain) && chain != filterTop && chain != postroutingBottom)
	})
}

// uncommented drops the one comment that the stock agent writes, unless comment_iptables_rules is off.
func uncommented(rule string) string { return strings.TrimPrefix(rule, snatComment) }

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
