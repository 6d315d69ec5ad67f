package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/iptables"
	"shunt/agent/model"
	"shunt/agent/router"
)

// Firewall is the state of the hybrid firewall in the current namespace, as it is or as it should be.
type Firewall struct {
	Rules map[model.Family]iptables.Ruleset
	Sets  iptables.Sets
	// Bridged says that Linux bridges pass their packets through iptables. It is never turned off.
	Bridged bool
	// generation is that of nftables when Rules were read from it, and otherwise zero.
	generation uint32
}

// FirewallFamilies returns the IP versions that can be filtered. Guests' IPv6 crosses a bridge even if the node's own
// devices have it turned off.
func FirewallFamilies() []model.Family {
	_, err := os.Stat("/proc/sys/net/ipv6")
	return families(err == nil)
}

// FirewallPrograms returns the programs that the hybrid firewall runs.
func FirewallPrograms() (programs []string) {
	for _, family := range FirewallFamilies() {
		programs = append(programs, iptablesPrograms[family]+"-save", iptablesPrograms[family]+"-restore")
	}
	return programs
}

// DescribeFirewall returns the node's own iptables rules with their counters, and the hybrid firewall's sysctls and
// ipsets, for people. With an error it returns what it could read.
func DescribeFirewall(ctx context.Context) (string, error) {
	var text strings.Builder
	sets, err := readIPSets()
	for _, family := range FirewallFamilies() {
		value, _ := readSysctl(bridgeSysctl(family)) // It has none without br_netfilter.
		rules, saveErr := runHere(ctx, "", iptablesPrograms[family]+"-save", "--counters")
		fmt.Fprintf(&text, "%s = %s\n%s\n", bridgeSysctl(family), value, rules)
		err = errors.Join(err, saveErr)
	}
	for _, name := range slices.Sorted(maps.Keys(sets)) {
		fmt.Fprintf(&text, "ipset %s %v\n", name, sets[name])
	}
	return text.String(), err
}

func bridgeSysctl(family model.Family) string {
	return "net/bridge/bridge-nf-call-" + iptablesPrograms[family]
}

// ReadFirewall reads the firewall. last may be an earlier result, whose rules are reused if they cannot have changed.
func ReadFirewall(ctx context.Context, withSets bool, last *Firewall) (*Firewall, error) {
	f := &Firewall{Rules: map[model.Family]iptables.Ruleset{}, Bridged: true, generation: nftablesGeneration()}
	unchanged := last != nil && last.generation != 0 && last.generation == f.generation
	for _, family := range FirewallFamilies() {
		value, err := readSysctl(bridgeSysctl(family))
		f.Bridged = f.Bridged && err == nil && value == "1"
		if unchanged {
			f.Rules[family] = last.Rules[family]
			continue
		}
		program := iptablesPrograms[family] + "-save"
		saved, err := runHere(ctx, "", program)
		if err != nil {
			return nil, err
		}
		rules, err := iptables.Parse(saved)
		if err != nil {
			return nil, fmt.Errorf("read the output of %s: %w", program, err)
		}
		f.Rules[family] = rules.Respell(protocolNumbers())
		if banner, _, _ := strings.Cut(saved, "\n"); !strings.Contains(banner, "(nf_tables)") {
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
		add(iptablesPrograms[family], iptables.HybridChanges(f.Rules[family], want.Rules[family])...)
		if want.Bridged && !f.Bridged {
			add(iptablesPrograms[family], model.Change{Action: model.Alter, Kind: "sysctl", Text: bridgeSysctl(family) + " = 1"})
		}
	}
	return all
}

// WriteFirewall turns have into want. What both allow is allowed throughout. After an error, the state is unknown.
func WriteFirewall(ctx context.Context, have, want *Firewall) error {
	var netfilter netfilterSocket
	defer netfilter.close()
	if err := netfilter.growIPSets(have.Sets, want.Sets); err != nil {
		return err
	}
	for _, family := range FirewallFamilies() {
		if script := iptables.DiffHybrid(have.Rules[family], want.Rules[family]); script != "" {
			if _, err := runHere(ctx, script, iptablesPrograms[family]+"-restore", "--noflush", "--wait"); err != nil {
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
	return netfilter.shrinkIPSets(have.Sets, want.Sets)
}

func filterBridges() error {
	for _, family := range FirewallFamilies() {
		_, err := setSysctl(router.Sysctl{Path: bridgeSysctl(family), Value: "1"})
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the iptables_hybrid firewall needs the kernel module br_netfilter: %w", err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// runHere runs a program in the agent's own namespace, which takes no right to enter one.
func runHere(ctx context.Context, input, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var diagnostics bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &diagnostics, time.Second
	out, err := cmd.Output()
	return string(out), commandError(program, err, diagnostics.String())
}

// protocolNumbers returns the names that iptables-save may print for IP protocols.
func protocolNumbers() map[string]model.Protocol {
	numbers := map[string]model.Protocol{}
	text, _ := os.ReadFile("/etc/protocols") // Without the file, iptables-save has no names either.
	for line := range strings.Lines(string(text)) {
		if words := strings.Fields(line); len(words) > 1 {
			if number, err := strconv.ParseUint(words[1], 10, 8); err == nil {
				numbers[words[0]] = model.Protocol(number)
			}
		}
	}
	return numbers
}

// nftablesGeneration returns a number that every change to nftables raises, or zero.
func nftablesGeneration() uint32 {
	var netfilter netfilterSocket
	defer netfilter.close()
	var generation uint32
	request := netfilterRequest(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC)
	err := netfilter.execute(request, func(_ uint8, reply attributes) { generation = reply.get(unix.NFTA_GEN_ID).number() })
	if err != nil {
		return 0
	}
	return generation
}
