// Package firewall enforces firewall groups on a router's interfaces, with the chains of FWaaS's driver iptables_v2.
package firewall

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// The chains that all groups share, without the prefix of plan.Owner. An extension that comes before this one may add
// rules to the first three, which then see each packet that gets that verdict.
const (
	AcceptedChain = "accepted"
	DroppedChain  = "dropped"
	RejectedChain = "rejected"
	// DefaultChain is for what no rule has matched. Stock cuts its name, "fwaas-default-policy", as it does every other.
	DefaultChain = "fwaas-defau"
)

var (
	directions   = []model.Direction{model.Ingress, model.Egress}
	actionChains = map[policy.Action]string{policy.Allow: AcceptedChain, policy.Deny: DroppedChain, policy.Reject: RejectedChain}
	unreachable  = map[model.Family]string{model.IPv4: "icmp-port-unreachable", model.IPv6: "icmp6-port-unreachable"}
)

// Share is a plan.Extension. Its rules give the verdicts of policy.OfCrossing.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	ports := plan.FirewallPorts(in.Router, in.Role)
	if len(ports) == 0 {
		return share
	}
	groups := groupsOf(ports)
	for _, g := range groups {
		for _, port := range g.ports {
			for _, direction := range directions {
				share.Filters = append(share.Filters, policy.Filter{Device: port.Device, Leaving: direction == model.Ingress, Rules: g.rules[direction]})
			}
		}
	}
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		w := writer{&share, family}
		w.add(AcceptedChain, "-j ACCEPT")
		w.add(DroppedChain, "-j DROP")
		w.add(RejectedChain, "-j REJECT --reject-with "+unreachable[family])
		w.jump(DefaultChain, "", DroppedChain)
		w.jump("FORWARD", fmt.Sprintf("-m connmark --mark %#x/%#[1]x ", plan.CutMark), DroppedChain)
		for _, g := range groups {
			w.group(g)
		}
		for _, direction := range directions {
			w.hook(ports, direction, DefaultChain)
		}
	}
	return share
}

// group is a firewall group in one namespace.
type group struct {
	*model.FirewallGroup
	// tag is its part of its chains' names.
	tag   string
	ports []plan.FirewallPort
	rules map[model.Direction]policy.Rules
}

var uuidStart = regexp.MustCompile(`^[[:xdigit:]]{8}-`)

// groupsOf tags a group with the start of its UUID, as stock does. One that has none, or whose start is taken, gets a
// digest, so that no two groups share a chain.
func groupsOf(ports []plan.FirewallPort) (groups []*group) {
	taken := map[string]bool{"": true}
	for _, port := range ports {
		if len(groups) == 0 || groups[len(groups)-1].ID != port.Group.ID {
			g := &group{FirewallGroup: port.Group, rules: map[model.Direction]policy.Rules{}}
			g.tag = strings.TrimSuffix(uuidStart.FindString(string(g.ID)), "-")
			for attempt := 0; taken[g.tag]; attempt++ {
				g.tag = fmt.Sprintf("%.4x", sha256.Sum256(fmt.Append(nil, attempt, g.ID)))
			}
			for _, direction := range directions {
				g.rules[direction] = policy.OfFirewall(port.Group, direction)
			}
			taken[g.tag], groups = true, append(groups, g)
		}
		last := groups[len(groups)-1]
		last.ports = append(last.ports, port)
	}
	return groups
}

func (g *group) chain(direction model.Direction, family model.Family) string {
	if direction == model.Egress {
		return fmt.Sprintf("ov%d%s", family, g.tag)
	}
	return fmt.Sprintf("iv%d%s", family, g.tag)
}

// writer adds rules to the filter table of one IP version.
type writer struct {
	share  *plan.Share
	family model.Family
}

func (w writer) add(chain, rule string) { w.share.AddRule(w.family, "filter", chain, "%s", rule) }

// jump needs a condition that is empty or ends in a space.
func (w writer) jump(chain, condition, target string) {
	w.add(chain, condition+"-j "+plan.Owner.Prefix+target)
}

// group gives a group that is down no chains, so that its open connections meet the default too.
func (w writer) group(g *group) {
	if !g.AdminUp {
		return
	}
	for _, direction := range directions {
		chain := g.chain(direction, w.family)
		w.jump(chain, "-m state --state INVALID ", DroppedChain)
		w.add(chain, "-m state --state RELATED,ESTABLISHED -j ACCEPT")
		for _, rule := range g.rules[direction] {
			if rule.Family == w.family {
				w.jump(chain, condition(rule.Match), actionChains[rule.Action])
			}
		}
		w.hook(g.ports, direction, chain)
	}
}

// hook sends the ports' traffic to a chain. Ingress is what enters a port's network, and so leaves the router.
func (w writer) hook(ports []plan.FirewallPort, direction model.Direction, chain string) {
	for _, port := range ports {
		in, out := port.Across, port.Device
		if direction == model.Egress {
			in, out = out, in
		}
		var devices string
		if in != "" {
			devices = "-i " + in + " "
		}
		if out != "" {
			devices += "-o " + out + " "
		}
		w.jump("FORWARD", devices, chain)
	}
}

// condition spells a match of policy.OfFirewall as iptables-save does, with a space after each word.
func condition(m policy.Match) string {
	var text strings.Builder
	if m.Source.Prefix.IsValid() {
		fmt.Fprintf(&text, "-s %s ", m.Source.Prefix)
	}
	if m.Destination.Prefix.IsValid() {
		fmt.Fprintf(&text, "-d %s ", m.Destination.Prefix)
	}
	protocol := ruleset.SpellProtocol(m.Protocol)
	if m.Protocol != model.AnyProtocol {
		fmt.Fprintf(&text, "-p %s ", protocol)
	}
	if m.Source.Ports != nil || m.Destination.Ports != nil {
		fmt.Fprintf(&text, "-m %s ", protocol)
	}
	if m.Source.Ports != nil {
		fmt.Fprintf(&text, "--sport %s ", ruleset.FormatPorts(*m.Source.Ports, ":"))
	}
	if m.Destination.Ports != nil {
		fmt.Fprintf(&text, "--dport %s ", ruleset.FormatPorts(*m.Destination.Ports, ":"))
	}
	return text.String()
}
