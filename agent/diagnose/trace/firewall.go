package trace

import (
	"cmp"
	"fmt"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/flows"
)

var echoRequest = map[model.Family]uint8{model.IPv4: 8, model.IPv6: 128}

// judge tells what the firewall's flows did to a frame.
func (t *tracer) judge(f frame, hits []flows.Hit) {
	judged := f.sender
	for _, hit := range hits {
		switch {
		case judged == nil || t.Verdict != "":
		case hit.ChecksSource():
			t.judgeSource(hit, *judged, f.sourceMAC)
		case hit.Direction() != "":
			t.judgeRule(hit, *judged)
		}
		if number := hit.SelectsPort(); number != 0 {
			judged = nil
			if port, ok := find(t.wiring.Ports, func(p admin.WiredPort) bool { return p.OFPort == number }); ok {
				judged = &port
			}
		}
	}
}

func (t *tracer) judgeSource(hit flows.Hit, p admin.WiredPort, mac model.MAC) {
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
		"spoofed source: %s with MAC %s is neither a fixed IP nor an allowed address pair of port %s", t.packet.Source, mac, p.ID)
}

func (t *tracer) endRogueDHCP(p admin.WiredPort) {
	t.end(Dropped, Step{Stage: StageAntiSpoofing, Port: p.ID}, "port %s may not act as a DHCP server", p.ID)
}

func (t *tracer) judgeRule(hit flows.Hit, p admin.WiredPort) {
	step := Step{Stage: Stage(hit.Direction()), Port: p.ID}
	port, ids := t.compilable(p)
	family := t.packet.family()
	opening := flows.Opening{Family: family, Protocol: t.packet.protocol(), Port: t.packet.DestinationPort, ICMPType: echoRequest[family]}
	group, rule, found := flows.RuleBehind(hit, opening, port, ids)
	switch {
	case found:
		t.noteRule(step, group, rule)
	case !hit.Refuses():
		t.step(step, "port %s: allowed by a flow that none of its rules yields: %s", p.ID, hit)
	case !hit.Default():
		t.end(Dropped, step, "port %s: dropped by a flow that none of its rules yields: %s", p.ID, hit)
	default:
		t.endWithoutRule(step, p)
	}
}

func (t *tracer) noteRule(step Step, group *model.SecurityGroup, rule model.Rule) {
	step.Group, step.Rule, step.RemoteGroup = group.ID, rule.ID, rule.RemoteSet
	var note string
	if group.Stateless {
		note = "; the group is stateless, so replies need a rule of their own"
	}
	t.step(step, "port %s: allowed by rule %s of security group %s (%s)%s", step.Port, rule.ID, group.ID, describeRule(rule), note)
}

func (t *tracer) endWithoutRule(step Step, p admin.WiredPort) {
	if len(p.Groups) == 0 {
		t.end(Dropped, step, "port %s has no security group, so no %s rule allows %s", p.ID, step.Stage, t.packet)
		return
	}
	groups := make([]string, len(p.Groups))
	for i, id := range p.Groups {
		groups[i] = string(id)
	}
	t.end(Dropped, step, "port %s: no %s rule of its security groups (%s) allows %s", p.ID, step.Stage, strings.Join(groups, ", "), t.packet)
}

func describeRule(r model.Rule) string {
	names := map[model.Protocol]string{model.AnyProtocol: "any protocol", model.TCP: "tcp", model.UDP: "udp", model.ICMP: "icmp", model.ICMPv6: "icmp"}
	words := []string{fmt.Sprintf("IPv%d", r.Family), cmp.Or(names[r.Protocol], fmt.Sprint(r.Protocol))}
	if r.Ports != nil && r.Ports.Min == r.Ports.Max {
		words = append(words, fmt.Sprint(r.Ports.Min))
	} else if r.Ports != nil {
		words = append(words, fmt.Sprintf("%d-%d", r.Ports.Min, r.Ports.Max))
	}
	if r.ICMPType != nil {
		words = append(words, fmt.Sprintf("type %d", *r.ICMPType))
	}
	remote := "anywhere"
	if r.RemoteSet != "" {
		remote = "remote group " + string(r.RemoteSet)
	} else if r.RemotePrefix.IsValid() {
		remote = r.RemotePrefix.String()
	}
	return strings.Join(append(words, map[model.Direction]string{model.Ingress: "from", model.Egress: "to"}[r.Direction], remote), " ")
}
