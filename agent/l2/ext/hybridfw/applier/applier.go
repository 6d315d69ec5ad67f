// Package applier reads the hybrid firewall of the current namespace, and writes what package hybridfw has compiled.
package applier

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Families returns the IP versions that can be filtered. Guests' IPv6 crosses a bridge even if the node's own devices
// have it turned off.
func Families() []model.Family {
	if _, err := os.Stat("/proc/sys/net/ipv6"); err != nil {
		return []model.Family{model.IPv4}
	}
	return []model.Family{model.IPv4, model.IPv6}
}

// Describe returns the node's own iptables rules with their counters, and the firewall's sysctls and ipsets, for
// people. With an error it returns what it could read.
func Describe(ctx context.Context) (string, error) {
	var text strings.Builder
	sets, err := dumpSets()
	for _, family := range Families() {
		value, _ := sysctl.Get(bridgeSysctl(family)) // It has none without br_netfilter.
		rules, saveErr := iptables.Describe(ctx, netns.Current, family)
		fmt.Fprintf(&text, "%s = %s\n%s\n", bridgeSysctl(family), value, rules)
		err = errors.Join(err, saveErr)
	}
	for _, name := range set.Sorted(sets) {
		fmt.Fprintf(&text, "ipset %s %v\n", name, sets[name])
	}
	return text.String(), err
}

func bridgeSysctl(family model.Family) string {
	return "net/bridge/bridge-nf-call-" + iptables.Program(family)
}

// Dumper reads the firewall. It runs iptables-save only if the rules may have changed since it last did. The zero value
// is ready for use.
type Dumper struct {
	rules map[model.Family]ruleset.Ruleset
	// generation is that of nftables when rules were read from it, and otherwise zero.
	generation uint32
}

// Dump returns the firewall as it is.
func (d *Dumper) Dump(ctx context.Context, withSets bool) (_ *hybridfw.Firewall, err error) {
	if generation := iptables.Generation(); generation == 0 || generation != d.generation {
		rules := map[model.Family]ruleset.Ruleset{}
		for _, family := range Families() {
			saved, err := iptables.Save(ctx, netns.Current, family)
			if err != nil {
				return nil, err
			}
			rules[family] = hybridfw.Respell(saved.Rules, iptables.ProtocolNumbers())
			if !saved.Nftables {
				generation = 0
			}
		}
		d.rules, d.generation = rules, generation
	}
	f := &hybridfw.Firewall{Rules: d.rules, Bridged: true}
	for _, family := range Families() {
		value, err := sysctl.Get(bridgeSysctl(family))
		f.Bridged = f.Bridged && err == nil && value == "1"
	}
	if withSets {
		f.Sets, err = dumpSets()
	}
	return f, err
}

// changes describes what write would do.
func changes(have, want *hybridfw.Firewall) []model.Change {
	var all []model.Change
	add := func(place string, found ...model.Change) {
		for _, change := range found {
			change.Place = place
			all = append(all, change)
		}
	}
	add("ipset", hybridfw.SetChanges(have.Sets, want.Sets)...)
	for _, family := range Families() {
		add(iptables.Program(family), hybridfw.Changes(have.Rules[family], want.Rules[family])...)
		if want.Bridged && !have.Bridged {
			add(iptables.Program(family), model.Change{Action: model.Alter, Kind: "sysctl", Text: bridgeSysctl(family) + " = 1"})
		}
	}
	return all
}

// write turns have into want. What both allow is allowed throughout. After an error, the state is unknown.
func write(ctx context.Context, have, want *hybridfw.Firewall) error {
	if err := growSets(have.Sets, want.Sets); err != nil {
		return err
	}
	for _, family := range Families() {
		if err := iptables.Restore(ctx, netns.Current, family, hybridfw.Diff(have.Rules[family], want.Rules[family])); err != nil {
			return err
		}
	}
	// The first physdev rule makes the kernel load br_netfilter.
	if want.Bridged && !have.Bridged {
		if err := filterBridges(); err != nil {
			return err
		}
	}
	return shrinkSets(have.Sets, want.Sets)
}

func filterBridges() error {
	for _, family := range Families() {
		_, err := sysctl.Set(bridgeSysctl(family), "1")
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the iptables_hybrid firewall needs the kernel module br_netfilter: %w", err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
