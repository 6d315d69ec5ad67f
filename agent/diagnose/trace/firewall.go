package trace

import (
	"fmt"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
)

var echoRequest = map[model.Family]uint8{model.IPv4: 8, model.IPv6: 128}

// firstPacket returns the packet as rules see it in a frame.
func (t *tracer) firstPacket(f frame) policy.Packet {
	first := policy.Packet{Protocol: t.packet.protocol(), SourceMAC: f.sourceMAC, DestinationMAC: f.to.mac, ICMPType: echoRequest[t.packet.family()]}
	first.Source, first.Destination = t.packet.ends()
	return first
}

// explainFirewall tells what the firewall's flows did to a frame.
func (t *tracer) explainFirewall(f frame, hits []flows.Hit) {
	filtered := f.sender
	for _, hit := range hits {
		switch {
		case filtered == nil || t.Verdict != "":
		case hit.ChecksSource():
			t.explainSource(hit, *filtered, f.sourceMAC)
		case hit.GroupDirection() != "":
			t.explainPortFirewall(hit, *filtered, t.firstPacket(f))
		case hit.LeadsToGroup(), filtered.FirewallOnly && hit.Allows():
		case hit.Direction() != "":
			t.explainRule(hit, *filtered, t.firstPacket(f))
		}
		if number := hit.SelectsPort(); number != 0 {
			filtered = nil
			if port, ok := find(t.wiring.Ports, func(p admin.WiredPort) bool { return p.OFPort == number }); ok {
				filtered = &port
			}
		}
	}
}

func (t *tracer) explainSource(hit flows.Hit, p admin.WiredPort, mac model.MAC) {
	switch step := (Step{Stage: StageAntiSpoofing, Port: p.ID}); {
	case !hit.Refuses():
	case hit.Default():
		t.endSpoofed(p, mac)
	case hit.StopsDHCPServer():
		t.endRogueDHCP(p)
	default:
		t.end(Dropped, step, "dropped by the flow %s", hit)
	}
}

func (t *tracer) endSpoofed(p admin.WiredPort, mac model.MAC) {
	t.end(Dropped, Step{Stage: StageAntiSpoofing, Port: p.ID},
		"spoofed source: %s with MAC %s is neither a fixed IP nor an allowed address pair of port %s", t.packet.Source, mac, t.names.Port(p.ID))
}

func (t *tracer) endRogueDHCP(p admin.WiredPort) {
	t.end(Dropped, Step{Stage: StageAntiSpoofing, Port: p.ID}, "port %s may not act as a DHCP server", t.names.Port(p.ID))
}

// explainRule leaves the verdict to the flow that the packet has hit. The port's policy only explains it.
func (t *tracer) explainRule(hit flows.Hit, p admin.WiredPort, first policy.Packet) {
	step := Step{Stage: Stage(hit.Direction()), Port: p.ID}
	rule := t.policyOf(p).Rules(hit.Direction()).Evaluate(first, t.wiring.AddressSets)
	switch allowed := rule.Action == policy.Allow; {
	case allowed && hit.Allows():
		t.noteRule(step, p, rule)
	case !hit.Refuses():
		t.step(step, "port %s: allowed by a flow that none of its rules yields: %s", t.names.Port(p.ID), hit)
	case !hit.Default():
		t.end(Dropped, step, "port %s: dropped by a flow that none of its rules yields: %s", t.names.Port(p.ID), hit)
	case allowed:
		t.end(Dropped, step, "port %s: rule %s of security group %s allows it, but no flow does", t.names.Port(p.ID), rule.ID, t.names.Group(rule.Group))
	default:
		t.endWithoutRule(step, p, first)
	}
}

func (t *tracer) noteRule(step Step, p admin.WiredPort, rule policy.Rule) {
	direction := model.Direction(step.Stage)
	step.Group, step.Rule, step.RemoteGroup = rule.Group, rule.ID, rule.Remote(direction).Set
	var note string
	if t.policyOf(p).Stateless {
		note = "; the group is stateless, so replies need a rule of their own"
	}
	t.step(step, "port %s: allowed by rule %s of security group %s (%s)%s", t.names.Port(p.ID), rule.ID, t.names.Group(rule.Group), t.describeRule(rule, direction), note)
}

// allowedByMAC returns a rule that would allow the packet if its far end had the MAC of a member of its remote group.
// It returns none if the far end's MAC is known.
func (t *tracer) allowedByMAC(p admin.WiredPort, direction model.Direction, first policy.Packet) (policy.Rule, bool) {
	far := &first.SourceMAC
	if direction == model.Egress {
		far = &first.DestinationMAC
	}
	if *far != strangerMAC {
		return policy.Rule{}, false
	}
	return find(t.policyOf(p).Rules(direction), func(rule policy.Rule) bool {
		return slices.ContainsFunc(t.wiring.AddressSets[rule.Remote(direction).Set], func(member model.Member) bool {
			*far = member.MAC
			return member.ByMAC() && rule.Matches(first, t.wiring.AddressSets)
		})
	})
}

func (t *tracer) endWithoutRule(step Step, p admin.WiredPort, first policy.Packet) {
	direction := model.Direction(step.Stage)
	if rule, found := t.allowedByMAC(p, direction, first); found {
		t.end(Unknown, step, "port %s: rule %s of security group %s allows it if the other end is a member of %s that may use any address; "+
			"this node does not know that end's MAC", t.names.Port(p.ID), rule.ID, t.names.Group(rule.Group), t.names.Group(model.GroupID(rule.Remote(direction).Set)))
		return
	}
	if len(p.Groups) == 0 {
		t.end(Dropped, step, "port %s has no security group, so no %s rule allows %s", t.names.Port(p.ID), step.Stage, t.packet)
		return
	}
	groups := make([]string, len(p.Groups))
	for i, id := range p.Groups {
		groups[i] = t.names.Group(id)
	}
	t.end(Dropped, step, "port %s: no %s rule of its security groups (%s) allows %s", p.ID, step.Stage, strings.Join(groups, ", "), t.packet)
}

func (t *tracer) describeRule(r policy.Rule, direction model.Direction) string {
	words := []string{fmt.Sprintf("IPv%d", r.Family), strings.Replace(r.Protocol.Name(), "any", "any protocol", 1)}
	if ports := r.Destination.Ports; ports != nil {
		words = append(words, ruleset.FormatPorts(*ports, "-"))
	}
	if r.ICMPType != nil {
		words = append(words, fmt.Sprintf("type %d", *r.ICMPType))
	}
	remote := "anywhere"
	if far := r.Remote(direction); far.Set != "" {
		remote = "remote group " + t.names.Group(model.GroupID(far.Set))
	} else if far.Prefix.IsValid() {
		remote = far.Prefix.String()
	}
	return strings.Join(append(words, map[model.Direction]string{model.Ingress: "from", model.Egress: "to"}[direction], remote), " ")
}
