package hybridfw

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Diff returns the input for iptables-restore that turns have into want, or "". The chains that grow with the number
// of ports are edited in place, so that a port which comes or goes costs only its own rules.
func Diff(have, want ruleset.Ruleset) string {
	var script strings.Builder
	for _, name := range ruleset.TableOrder {
		edited := maps.Clone(have[name])
		var edits []string
		for _, chain := range []string{preroutingChain, hintedChain, inputChain, forwardChain, dispatchChain} {
			if edited[chain] == nil || want[name][chain] == nil {
				continue
			}
			if lines, ok := editInPlace(chain, edited.Rules(chain), want[name].Rules(chain)); ok {
				edits, edited[chain] = append(edits, lines...), want[name][chain]
			}
		}
		// The edits need the chains that are made, and release those that are deleted.
		lines := l2Agent.DiffTable(edited, want[name])
		deletions := slices.IndexFunc(lines, func(line string) bool { return strings.HasPrefix(line, "-X ") })
		if deletions < 0 {
			deletions = len(lines)
		}
		lines = slices.Insert(lines, deletions, edits...)
		if name == "filter" {
			lines = append(lines, revoker.DiffTable(withFilterTop(have), revokedRules())...)
		}
		if len(lines) > 0 {
			fmt.Fprintf(&script, "*%s\n%s\nCOMMIT\n", name, strings.Join(lines, "\n"))
		}
	}
	return script.String()
}

// written returns what a node holds once Diff has given it want.
func written(want ruleset.Ruleset) ruleset.Ruleset {
	held, filter := maps.Clone(want), maps.Clone(want["filter"])
	for name, chain := range revokedRules() {
		filter[name] = &ruleset.Chain{Rules: slices.Concat(chain.Rules, filter.Rules(name))}
	}
	held["filter"] = filter
	return held
}

// withFilterTop returns the filter table with the chain that the L2 agent's rules make if it is missing. Declaring that
// chain a second time would empty it.
func withFilterTop(r ruleset.Ruleset) ruleset.Table {
	table := ruleset.Table{model.FilterTopChain: {}}
	maps.Copy(table, r["filter"])
	return table
}

// editInPlace fails if the rules that stay would have to move, or if most would go.
func editInPlace(chain string, have, want []string) (edits []string, ok bool) {
	if slices.Equal(have, want) {
		return nil, true
	}
	gone := set.Without(have, want)
	kept := set.Without(have, gone)
	for _, rule := range gone {
		edits = append(edits, "-D "+chain+" "+rule)
	}
	for i, rule := range want {
		if len(kept) > 0 && kept[0] == rule {
			kept = kept[1:]
		} else {
			edits = append(edits, fmt.Sprintf("-I %s %d %s", chain, i+1, rule))
		}
	}
	return edits, len(kept) == 0 && len(edits) <= len(want)
}

// Changes describes the effect of Diff's script. It disregards the stock agent's comments.
func Changes(have, want ruleset.Ruleset) []model.Change {
	return append(l2Agent.Changes(rewrite(have, ruleset.Uncommented), want),
		revoker.Changes(ruleset.Ruleset{"filter": withFilterTop(have)}, ruleset.Ruleset{"filter": revokedRules()})...)
}

// spellingPattern finds what one version of iptables-save, or of the C library, prints differently from another.
var spellingPattern = regexp.MustCompile(`(^| )(-[sdp] |--mac-source ?)(\S+)`)

// Respell returns rules in which the hybrid firewall's are spelt as Compile spells them. protocols has the names that
// the node gives to IP protocols.
func Respell(r ruleset.Ruleset, protocols map[string]model.Protocol) ruleset.Ruleset {
	builtIn := map[string]model.Protocol{"udplite": model.UDPLite, "icmpv6": model.ICMPv6, "ipcomp": 108, "esp": 50, "ah": 51, "ipv6-mh": 135, "mh": 135}
	maps.Copy(builtIn, protocols)
	return rewrite(r, func(rule string) string {
		return spellingPattern.ReplaceAllStringFunc(rule, func(found string) string {
			parts := spellingPattern.FindStringSubmatch(found)
			option, value := strings.TrimSpace(parts[2]), parts[3]
			switch option {
			case "-p":
				if number, err := strconv.ParseUint(value, 10, 8); err == nil {
					value = ruleset.SpellProtocol(model.Protocol(number))
				} else if protocol, named := builtIn[value]; named {
					value = ruleset.SpellProtocol(protocol)
				}
			case "--mac-source":
				value = strings.ToLower(value)
			default:
				if prefix, err := netip.ParsePrefix(value); err == nil {
					value = prefix.String()
				}
			}
			return parts[1] + option + " " + value
		})
	})
}

// rewrite returns a copy in which change has been applied to each rule in the L2 agent's chains.
func rewrite(r ruleset.Ruleset, change func(string) string) ruleset.Ruleset {
	rewritten := ruleset.Ruleset{}
	for name, table := range r {
		rewritten[name] = maps.Clone(table)
		for chainName, chain := range table {
			if !l2Agent.Owns(chainName) {
				continue
			}
			changed := &ruleset.Chain{}
			for _, rule := range chain.Rules {
				changed.Rules = append(changed.Rules, change(rule))
			}
			rewritten[name][chainName] = changed
		}
	}
	return rewritten
}

var zonePattern = regexp.MustCompile(`--physdev-in (tap\S+) .*-j CT --zone (\d+)$`)

// Zones returns the conntrack zones that the hybrid firewall's rules give to taps, by device name.
func Zones(r ruleset.Ruleset) map[string]model.Zone {
	zones := map[string]model.Zone{}
	for _, rule := range r["raw"].Rules(preroutingChain) {
		if found := zonePattern.FindStringSubmatch(rule); found != nil {
			if zone, err := strconv.ParseUint(found[2], 10, 16); err == nil {
				zones[found[1]] = model.Zone(zone)
			}
		}
	}
	return zones
}
