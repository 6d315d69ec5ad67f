package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"shunt/agent/iptables"
	xtables "shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/nfnetlink"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
)

// Firewall is the state of the hybrid firewall in the current namespace, as it is or as it should be.
type Firewall struct {
	Rules map[model.Family]ruleset.Ruleset
	Sets  iptables.Sets
	// Bridged says that Linux bridges pass their packets through iptables. It is never turned off.
	Bridged bool
	// generation is that of nftables when Rules were read from it, and otherwise zero.
	generation uint32
}

// FirewallFamilies returns the IP versions that can be filtered. Guests' IPv6 crosses a bridge even if the node's own
// devices have it turned off.
func FirewallFamilies() []model.Family {
	if _, err := os.Stat("/proc/sys/net/ipv6"); err != nil {
		return []model.Family{model.IPv4}
	}
	return []model.Family{model.IPv4, model.IPv6}
}

// FirewallPrograms returns the programs that the hybrid firewall runs.
func FirewallPrograms() []string { return xtables.Programs(FirewallFamilies()) }

// DescribeFirewall returns the node's own iptables rules with their counters, and the hybrid firewall's sysctls and
// ipsets, for people. With an error it returns what it could read.
func DescribeFirewall(ctx context.Context) (string, error) {
	var text strings.Builder
	sets, err := readIPSets()
	for _, family := range FirewallFamilies() {
		value, _ := sysctl.Get(bridgeSysctl(family)) // It has none without br_netfilter.
		rules, saveErr := xtables.Describe(ctx, netns.Current, family)
		fmt.Fprintf(&text, "%s = %s\n%s\n", bridgeSysctl(family), value, rules)
		err = errors.Join(err, saveErr)
	}
	for _, name := range slices.Sorted(maps.Keys(sets)) {
		fmt.Fprintf(&text, "ipset %s %v\n", name, sets[name])
	}
	return text.String(), err
}

func bridgeSysctl(family model.Family) string {
	return "net/bridge/bridge-nf-call-" + xtables.Program(family)
}

// ReadFirewall reads the firewall. last may be an earlier result, whose rules are reused if they cannot have changed.
func ReadFirewall(ctx context.Context, withSets bool, last *Firewall) (*Firewall, error) {
	f := &Firewall{Rules: map[model.Family]ruleset.Ruleset{}, Bridged: true, generation: xtables.Generation()}
	unchanged := last != nil && last.generation != 0 && last.generation == f.generation
	for _, family := range FirewallFamilies() {
		value, err := sysctl.Get(bridgeSysctl(family))
		f.Bridged = f.Bridged && err == nil && value == "1"
		if unchanged {
			f.Rules[family] = last.Rules[family]
			continue
		}
		saved, err := xtables.Save(ctx, netns.Current, family)
		if err != nil {
			return nil, err
		}
		f.Rules[family] = iptables.Respell(saved.Rules, xtables.ProtocolNumbers())
		if !saved.Nftables {
			f.generation = 0
		}
	}
	if !withSets {
		return f, nil
	}
	var err error
	f.Sets, err = readIPSets()
	return f, err
}

// Holds reports whether the firewall does all that want does, and no more.
func (f *Firewall) Holds(want *Firewall) bool {
	for family, rules := range want.Rules {
		if iptables.DiffHybrid(f.Rules[family], rules) != "" {
			return false
		}
	}
	for name, members := range want.Sets {
		have, exists := f.Sets[name]
		if added, removed := iptables.DiffMembers(have, members); !exists || len(added)+len(removed) > 0 {
			return false
		}
	}
	return f.Bridged || !want.Bridged
}

// Changes describes what WriteFirewall would do.
func (f *Firewall) Changes(want *Firewall) []model.Change {
	var all []model.Change
	add := func(place string, changes ...model.Change) {
		for _, change := range changes {
			change.Place = place
			all = append(all, change)
		}
	}
	add("ipset", iptables.SetChanges(f.Sets, want.Sets)...)
	for _, family := range FirewallFamilies() {
		add(xtables.Program(family), iptables.HybridChanges(f.Rules[family], want.Rules[family])...)
		if want.Bridged && !f.Bridged {
			add(xtables.Program(family), model.Change{Action: model.Alter, Kind: "sysctl", Text: bridgeSysctl(family) + " = 1"})
		}
	}
	return all
}

// WriteFirewall turns have into want. What both allow is allowed throughout. After an error, the state is unknown.
func WriteFirewall(ctx context.Context, have, want *Firewall) error {
	var netfilter nfnetlink.Socket
	defer netfilter.Close()
	if err := growIPSets(&netfilter, have.Sets, want.Sets); err != nil {
		return err
	}
	for _, family := range FirewallFamilies() {
		if script := iptables.DiffHybrid(have.Rules[family], want.Rules[family]); script != "" {
			if err := xtables.Restore(ctx, netns.Current, family, script); err != nil {
				return err
			}
		}
	}
	// The first physdev rule makes the kernel load br_netfilter.
	if want.Bridged && !have.Bridged {
		if err := filterBridges(); err != nil {
			return err
		}
	}
	return shrinkIPSets(&netfilter, have.Sets, want.Sets)
}

func filterBridges() error {
	for _, family := range FirewallFamilies() {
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
