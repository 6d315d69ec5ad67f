package trace

import (
	"net"

	"shunt/agent/admin"
	"shunt/agent/iptables"
	"shunt/agent/model"
)

// crossBridge takes the packet through the Linux bridge of a hybrid-plugged port, and sets the verdict if it gets no
// further. The node's live rules decide. Those that the port should have only explain.
func (t *tracer) crossBridge(p admin.WiredPort, direction model.Direction, mac model.MAC) {
	if !t.bridged(p.ID) {
		return
	}
	step := Step{Stage: Stage(direction), Port: p.ID}
	for _, name := range []string{p.ID.TapDevice(), p.ID.HybridBridge(), p.ID.BridgeVeth()} {
		if device, err := net.InterfaceByName(name); err != nil || device.Flags&net.FlagRunning == 0 {
			t.end(Dropped, step, "the device %s of port %s is missing or down", name, p.ID)
			return
		}
	}
	if t.firewall == nil {
		return
	}
	if !t.firewall.Bridged {
		if p.Filtered() {
			t.end(Unknown, step, "port %s: a bridge-nf-call sysctl is off, so iptables may not see its packets", p.ID)
		}
		return
	}
	family := t.packet.family()
	opening := iptables.Opening{MAC: mac, Protocol: t.packet.protocol(), ICMPType: echoRequest[family]}
	opening.Source, opening.Destination = t.packet.ends()
	decision, err := iptables.WalkBridged(t.firewall.Rules[family], p.ID, direction, opening, t.firewall.Sets)

	port, _ := t.compilable(p)
	meant := iptables.Verdict{Allowed: true}
	if p.Filtered() {
		spec := iptables.HybridPort{ID: p.ID, Port: p.Port, Groups: port.SecurityGroups, Sets: t.wiring.AddressSets, NoIPSets: t.wiring.Settings.NoIPSets}
		meant = spec.Judge().Verdict(direction, opening)
	}
	switch {
	case err != nil:
		t.end(Unknown, step, "port %s: %v", p.ID, err)
	case decision.Drops() && meant.Allowed:
		t.end(Dropped, step, "port %s: its groups allow it, but iptables drops it by %s", p.ID, decision)
	case !decision.Drops() && !meant.Allowed:
		t.step(step, "port %s: its groups do not allow it, but iptables lets it through", p.ID)
	case !p.Filtered():
	case meant.Purpose == iptables.ForAntiSpoofing:
		t.endSpoofed(p, mac)
	case meant.Purpose == iptables.ForRogueDHCP:
		t.endRogueDHCP(p)
	case !meant.Allowed:
		t.endWithoutRule(step, p)
	case meant.Group == "":
		t.step(step, "port %s: %s needs no rule", p.ID, meant.Purpose)
	default:
		group := t.wiring.Groups[meant.Group]
		rule, _ := find(group.Rules, func(r model.Rule) bool { return r.ID == meant.RuleID })
		t.noteRule(step, group, rule)
	}
}
