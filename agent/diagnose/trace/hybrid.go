package trace

import (
	"net"

	"shunt/agent/admin"
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// crossBridge takes the packet through the Linux bridge of a hybrid-plugged port, and sets the verdict if it gets no
// further. The node's live rules decide. Those that the port should have only explain.
func (t *tracer) crossBridge(p admin.WiredPort, direction model.Direction, f frame) {
	if !t.bridged(p.ID) {
		return
	}
	step := Step{Stage: Stage(direction), Port: p.ID}
	for _, name := range []string{p.ID.TapDevice(), p.ID.HybridBridge(), p.ID.BridgeVeth()} {
		if device, err := net.InterfaceByName(name); err != nil || device.Flags&net.FlagRunning == 0 {
			t.end(Dropped, step, "the device %s of port %s is missing or down", name, t.names.Port(p.ID))
			return
		}
	}
	if t.firewall == nil {
		return
	}
	if !t.firewall.Bridged {
		if p.Filtered() {
			t.end(Unknown, step, "port %s: a bridge-nf-call sysctl is off, so iptables may not see its packets", t.names.Port(p.ID))
		}
		return
	}
	first := t.firstPacket(f)
	decision, err := hybridfw.Walk(t.firewall.Rules[first.Family()], p.ID, direction, first, t.firewall.Sets)

	meant := hybridfw.Verdict{Rule: policy.Rule{Action: policy.Allow}}
	if p.Filtered() {
		spec := hybridfw.Port{ID: p.ID, Port: p.Port, Policy: t.policyOf(p), Sets: t.wiring.AddressSets, NoIPSets: t.wiring.Settings.NoIPSets}
		meant = spec.Evaluator().Evaluate(direction, first)
	}
	allowed := meant.Action == policy.Allow
	switch {
	case err != nil:
		t.end(Unknown, step, "port %s: %v", t.names.Port(p.ID), err)
	case decision.Drops() && allowed:
		t.end(Dropped, step, "port %s: its groups allow it, but iptables drops it by %s", t.names.Port(p.ID), decision)
	case !decision.Drops() && !allowed:
		t.step(step, "port %s: its groups do not allow it, but iptables lets it through", t.names.Port(p.ID))
	case !p.Filtered():
	case meant.Purpose == hybridfw.ForAntiSpoofing:
		t.endSpoofed(p, f.sourceMAC)
	case meant.Purpose == hybridfw.ForRogueDHCP:
		t.endRogueDHCP(p)
	case !allowed:
		t.endWithoutRule(step, p, first)
	case meant.Group == "":
		t.step(step, "port %s: %s needs no rule", t.names.Port(p.ID), meant.Purpose)
	default:
		t.noteRule(step, p, meant.Rule)
	}
}
