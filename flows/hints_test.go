package flows

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

const testHint = 0x9abc1230

var hinting = Integration{Firewall: model.OVSFirewall, Hint: testHint}

// roleStates has, by the low bits of a hint, the states that conntrack gives the packets of that role.
var roleStates = [4][]ctState{{"+new+trk", "+est+trk"}, {"+est+rpl+trk"}, {"+rel+trk", "+rel+rpl+trk"}, {"+inv+trk"}}

const hintsPatch model.OFPort = 9

// A hintedNode has two filtered ports, which share the addresses of policytest between them, and one without security.
type hintedNode struct {
	bridge Integration
	ports  []Port
	sets   policy.Sets
	denied []policy.Match
}

func drawHintedNode(t *rapid.T) hintedNode {
	n := hintedNode{bridge: hinting, sets: policytest.Sets(t)}
	n.bridge.EgressDirect, n.bridge.Distributed = rapid.Bool().Draw(t, "direct"), rapid.Bool().Draw(t, "distributed")
	for i, prefixes := range [][]string{{"10.0.0.0/30", "fd00::/126"}, {"10.0.0.4/30", "fd00::4/126"}, nil} {
		groups := policytest.Groups(t)
		if len(groups) > 0 && rapid.Bool().Draw(t, "default egress") {
			groups[0].Rules = append(groups[0].Rules, model.Rule{Direction: model.Egress, Family: model.IPv4}, model.Rule{Direction: model.Egress, Family: model.IPv6})
		}
		p := vmPort(byte(i+1), groups...)
		p.MAC, p.IPs, p.PortSecurity = model.MAC{2, 5: byte(i + 1)}, nil, prefixes != nil
		for _, text := range prefixes {
			p.AddressPairs = append(p.AddressPairs, model.AddressPair{MAC: p.MAC, Prefix: prefix(text)})
		}
		p.QoS.MarkDSCP, p.QoS.MinKbps = rapid.Bool().Draw(t, "marks"), 1000
		n.ports = append(n.ports, p)
	}
	if rapid.Bool().Draw(t, "denies") {
		n.denied = []policy.Match{{Protocol: model.UDP}}
	}
	return n
}

func (n hintedNode) flows(hint model.Hint) []Flow {
	b, ids := n.bridge, NewConjunctionIDs(policytest.SetIDs)
	b.Hint = hint
	flows := slices.Concat(b.Base(), b.Hints(), b.Network(vxlanNetwork, hintsPatch))
	for set, id := range ids {
		flows = append(flows, b.AddressSet(id, n.sets[set])...)
	}
	for _, p := range n.ports {
		flows = slices.Concat(flows, b.portWithRules(p, ids), b.QoS(p, Meters{}))
	}
	for _, m := range n.denied {
		flows = append(flows, Deny(n.ports[0], m)...)
	}
	return flows
}

// enter has a packet come in by some port, and says whether that port may not use its source.
func (n hintedNode) enter(t *rapid.T, packet policy.Packet) (w *walker, spoofed bool) {
	w = &walker{Packet: packet, inPort: hintsPatch, vlan: tagged(vxlanNetwork.VLAN).value, fragment: rapid.Bool().Draw(t, "fragment")}
	if rapid.IntRange(0, 5).Draw(t, "to the port without security") == 5 {
		w.DestinationMAC = n.ports[2].MAC
	}
	i := rapid.IntRange(0, len(n.ports)).Draw(t, "input")
	if i == len(n.ports) {
		return w, false
	}
	p := n.ports[i]
	w.inPort, w.vlan = p.OFPort, 0
	if rapid.IntRange(0, 3).Draw(t, "keeps its MAC") < 3 {
		w.SourceMAC = p.MAC
	}
	if packet.Family() == model.IPv6 && rapid.IntRange(0, 3).Draw(t, "link-local") == 3 {
		w.Source = netip.AddrPortFrom(p.MAC.LinkLocal(), w.Source.Port())
	}
	return w, p.PortSecurity && !slices.ContainsFunc(append(p.sources(), linkLocal(p.MAC)), func(s model.AddressPair) bool {
		return s.MAC == w.SourceMAC && s.Prefix.Contains(w.Source.Addr())
	})
}

func TestAHintedPacketMeetsTheFateOfATrackedOne(t *testing.T) {
	var passed, refused [len(roleStates)]int
	rapid.Check(t, func(t *rapid.T) {
		n := drawHintedNode(t)
		with, without := n.flows(testHint), n.flows(0)
		for _, packet := range policytest.Packets(t) {
			w, spoofed := n.enter(t, packet)
			// Conntrack may know nothing of the connection, or take it for another.
			opinion := rapid.SampledFrom(slices.Concat(roleStates[:]...)).Draw(t, "conntrack")
			for bits, states := range roleStates {
				got := w.through(t, with, testHint|uint32(bits), opinion)
				for _, state := range states {
					if want := w.through(t, without, 0, state); !slices.Equal(got.Outputs, want.Outputs) {
						t.Fatalf("%+v goes to %v in role %d, but to %v in state %s, under\n%s", w, got.Outputs, bits, want.Outputs, state, listing(with))
					}
				}
				switch {
				case spoofed && got.Outputs != nil:
					t.Fatalf("%+v is spoofed, and goes to %v in role %d", w, got.Outputs, bits)
				case slices.ContainsFunc(got.Marks, func(mark uint32) bool { return mark != 0 }):
					t.Fatalf("%+v leaves the bridge with the marks %#x", w, got.Marks)
				case got.Commits > 0, got.Lookups > 0 && !w.fragment && !w.Source.Addr().IsLinkLocalUnicast():
					t.Fatalf("%+v meets conntrack in role %d: %+v", w, bits, got)
				case got.Outputs == nil:
					refused[bits]++
				case w.inPort <= 2:
					passed[bits]++
				}
			}
		}
	})
	if slices.Contains(passed[:], 0) || slices.Contains(refused[:], 0) {
		t.Errorf("by role, %v packets passed a firewall and %v were refused", passed, refused)
	}
}

func TestAnyOtherMarkChangesNothing(t *testing.T) {
	nearMiss := rapid.Custom(func(t *rapid.T) uint32 {
		return testHint ^ 1<<rapid.IntRange(2, 31).Draw(t, "wrong bit") | rapid.Uint32Range(0, 3).Draw(t, "role")
	})
	rapid.Check(t, func(t *rapid.T) {
		n := drawHintedNode(t)
		with, without := n.flows(testHint), n.flows(0)
		for _, packet := range policytest.Packets(t) {
			w, _ := n.enter(t, packet)
			mark := rapid.OneOf(rapid.Uint32Range(0, 7), nearMiss).Draw(t, "mark")
			for _, state := range slices.Concat(roleStates[:]...) {
				if got, want := w.through(t, with, mark, state), w.through(t, without, mark, state); !gocmp.Equal(got, want) {
					t.Fatalf("%+v with mark %#x in state %s: %+v, but without hints %+v", w, mark, state, got, want)
				}
			}
		}
		if text := listing(without); strings.Contains(text, "pkt_mark") || strings.Contains(text, "reg10") {
			t.Fatalf("a node without a hint has\n%s", text)
		}
	})
}

func TestProbeRules(t *testing.T) {
	for want, got := range map[RuleProbe]RuleProbe{
		{"reg5=3,reg10=4,in_port=LOCAL,tcp,nw_src=10.0.0.1,nw_dst=10.0.0.2,tcp_src=40000,tcp_dst=80", "load:1->NXM_NX_REG15[0],resubmit(,72)", 73}: ProbeRules(3, model.Egress,
			policy.Packet{Protocol: model.TCP, Source: netip.MustParseAddrPort("10.0.0.1:40000"), Destination: netip.MustParseAddrPort("10.0.0.2:80")}),
		{"reg5=4,reg10=4,in_port=LOCAL,udp6,ipv6_src=fd00::1,ipv6_dst=fd00::2,udp_src=40000,udp_dst=53", "load:1->NXM_NX_REG15[1],resubmit(,82)", 92}: ProbeRules(4, model.Ingress,
			policy.Packet{Protocol: model.UDP, Source: netip.MustParseAddrPort("[fd00::1]:40000"), Destination: netip.MustParseAddrPort("[fd00::2]:53")}),
	} {
		if got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
}
