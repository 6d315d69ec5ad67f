// Package iptables reads and writes the iptables rules of a namespace.
//
// Rules are written by iptables-restore, which commits a whole table at once. go-iptables runs iptables once for each
// rule, so packets would meet half of a change. They are read by iptables-save, which takes one process for all tables,
// and unlike a listing creates none.
package iptables

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"

	goiptables "github.com/coreos/go-iptables/iptables"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// Program returns "iptables" or "ip6tables".
func Program(family model.Family) string {
	if family == model.IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// Programs names the programs that reading and writing the rules of these IP versions takes.
func Programs(families []model.Family) (programs []string) {
	for _, family := range families {
		programs = append(programs, Program(family)+"-save", Program(family)+"-restore")
	}
	return programs
}

// Probe checks that iptables is installed, and recent enough. It touches no rule.
func Probe(families []model.Family) error {
	for _, program := range Programs(families) {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("install iptables: %w", err)
		}
	}
	installed, err := goiptables.New()
	if err != nil {
		return fmt.Errorf("install iptables: %w", err)
	}
	// The release that brought --random-fully also gave iptables-restore its --wait.
	if major, minor, patch := installed.GetIptablesVersion(); !installed.HasRandomFully() {
		return fmt.Errorf("iptables is version %d.%d.%d; install 1.6.2 or later", major, minor, patch)
	}
	return nil
}

// Saved is what iptables-save says of one IP version.
type Saved struct {
	Rules ruleset.Ruleset
	// Incomplete says that there are tables which iptables-save cannot show.
	Incomplete bool
	// Nftables says that the rules live in nftables, so that Generation counts their changes.
	Nftables bool
}

// Save reads a namespace's rules.
func Save(ctx context.Context, ns *netns.Namespace, family model.Family) (Saved, error) {
	program := Program(family) + "-save"
	text, warnings, err := ns.Run(ctx, "", program)
	if err != nil {
		return Saved{}, err
	}
	rules, err := ruleset.Parse(text)
	if err != nil {
		return Saved{}, fmt.Errorf("read the output of %s: %w", program, err)
	}
	banner, _, _ := strings.Cut(text, "\n")
	return Saved{
		Rules: rules, Nftables: strings.Contains(banner, "(nf_tables)"),
		Incomplete: strings.Contains(warnings, "legacy tables present") || strings.Contains(text+warnings, "is incompatible"),
	}, nil
}

// Restore runs a script such as ruleset.Owner.Diff returns. Each table is changed wholly or not at all.
func Restore(ctx context.Context, ns *netns.Namespace, family model.Family, script string) error {
	if script == "" {
		return nil
	}
	_, _, err := ns.Run(ctx, script, Program(family)+"-restore", "--noflush", "--wait")
	return err
}

// Describe returns a namespace's rules with their counters, for people.
func Describe(ctx context.Context, ns *netns.Namespace, family model.Family) (string, error) {
	text, _, err := ns.Run(ctx, "", Program(family)+"-save", "--counters")
	return text, err
}

// ProtocolNumbers returns the names that iptables-save may print for IP protocols.
func ProtocolNumbers() map[string]model.Protocol {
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
