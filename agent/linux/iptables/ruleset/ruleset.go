// Package ruleset holds iptables rules as values: it parses them, compares them, and takes a packet through them. It
// does no I/O.
package ruleset

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"shunt/agent/set"
)

// Owner is one of the programs that keep rules in a namespace.
type Owner struct {
	// Prefix begins the names of its own chains.
	Prefix string
	// Shared are chains that several owners jump to, and hook their own chains into, as into the built-in ones.
	Shared []string
}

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
			// Before 1.8.8, iptables-save prints two spaces after this option.
			table[second].Rules = append(table[second].Rules, strings.Replace(rest, "--nflog-prefix  ", "--nflog-prefix ", 1))
		default:
			return nil, fmt.Errorf("unexpected line %q", line)
		}
	}
	if table != nil {
		return nil, errors.New("the last table has no COMMIT")
	}
	return rules, nil
}

// Foreign names a chain in which someone else filters or counts packets, as "TABLE CHAIN", or returns "".
func (o Owner) Foreign(r Ruleset) string {
	for _, name := range set.Sorted(r) {
		for _, chainName := range set.Sorted(r[name]) {
			chain := r[name][chainName]
			if o.Owns(chainName) {
				continue
			}
			if (chain.Policy != "" && chain.Policy != "ACCEPT") || len(o.hooks(chain.Rules)) != len(chain.Rules) {
				return name + " " + chainName
			}
		}
	}
	return ""
}

// Rules returns a chain's rules, or none if the table lacks it.
func (t Table) Rules(chain string) []string {
	if t[chain] == nil {
		return nil
	}
	return t[chain].Rules
}

// Owns reports whether the chain is one of the owner's own.
func (o Owner) Owns(chain string) bool { return strings.HasPrefix(chain, o.Prefix) }

func isBuiltIn(chain string) bool {
	return slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, chain)
}

// hooks returns those rules of a shared chain that the owner puts there.
func (o Owner) hooks(rules []string) []string {
	return slices.DeleteFunc(slices.Clone(rules), func(rule string) bool {
		chain, unconditional := strings.CutPrefix(Uncommented(rule), "-j ")
		return !unconditional || (!o.Owns(chain) && !slices.Contains(o.Shared, chain))
	})
}

var commentPattern = regexp.MustCompile(`-m comment --comment ("(?:[^"\\]|\\.)*"|\S+) `)

// Uncommented returns a rule without its comments.
func Uncommented(rule string) string { return commentPattern.ReplaceAllString(rule, "") }

// Append adds rules to the end of a chain, and makes the table and the chain if need be.
func (r Ruleset) Append(table, chain string, rules ...string) {
	if r[table] == nil {
		r[table] = Table{}
	}
	if r[table][chain] == nil {
		r[table][chain] = &Chain{}
	}
	r[table][chain].Rules = append(r[table][chain].Rules, rules...)
}
