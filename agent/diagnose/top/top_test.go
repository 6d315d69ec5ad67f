package top

import (
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/admin"
	"shunt/agent/linux/capture"
	"shunt/agent/model"
)

func tuple(protocol model.Protocol, source, destination string) model.Tuple {
	return model.Tuple{Protocol: protocol, Source: netip.MustParseAddrPort(source), Destination: netip.MustParseAddrPort(destination)}
}

func TestParseFrame(t *testing.T) {
	const macs, ends, ports = "020000000002020000000001", "0a0000010a000002", "9c400050"
	const syn = ports + "00000000000000005002000000000000"
	for text, want := range map[string]packet{
		macs + "0800450000280000400040060000" + ends + syn:              {Tuple: tuple(model.TCP, "10.0.0.1:40000", "10.0.0.2:80"), syn: true},
		macs + "0800460000280000400040110000" + ends + "01010101" + syn: {Tuple: tuple(model.UDP, "10.0.0.1:40000", "10.0.0.2:80")},
		macs + "8100e0070800450000280000000140060000" + ends + syn:      {Tuple: tuple(model.TCP, "10.0.0.1:0", "10.0.0.2:0"), vlan: 7},
		macs + "86dd6000000000081140" + "fd000000000000000000000000000001" + "fd000000000000000000000000000002" + syn: {
			Tuple: tuple(model.UDP, "[fd00::1]:40000", "[fd00::2]:80"),
		},
		macs + "810000070800" + "4f0000000000000000060000": {vlan: 7},
		macs + "0806": {},
		"":            {},
	} {
		head, _ := hex.DecodeString(text)
		if got := parseFrame(capture.Frame{Head: head}); got != want {
			t.Errorf("%s: got %+v, want %+v", text, got, want)
		}
	}
}

func TestAPacketCountsOnceWhereverItIsSeen(t *testing.T) {
	request, reply := tuple(model.ICMP, "10.0.0.2:7", "10.0.0.1:8"), tuple(model.ICMP, "10.0.0.1:0", "10.0.0.2:0")
	for samplesHits, sampled := range map[bool]Rate{true: {1000, 10}, false: {100, 1}} {
		p := &port{Port: admin.Port{TrunkDevice: "tap"}, index: 1}
		p.samplesHits = samplesHits
		p.addFlow(request, true, seen{fast: Rate{900, 9}})
		p.addFlow(request, true, seen{sampled: sampled})
		p.addFlow(reply, false, seen{sampled: Rate{200, 2}})
		p.addFlow(model.Tuple{}, true, seen{sampled: Rate{42, 1}})
		want := Port{Sent: Rate{1042, 11}, Received: Rate{200, 2}, Load: Load{Rate: Rate{1242, 13}, Connections: []Connection{
			{Protocol: "icmp", Source: request.Source.Addr(), Destination: reply.Source.Addr(), Rate: Rate{1200, 12}, Accelerated: true},
		}}}
		if diff := cmp.Diff(want, p.report(Request{Connections: 1}), cmpopts.EquateComparable(netip.Addr{})); diff != "" {
			t.Errorf("with samplesHits=%t:\n%s", samplesHits, diff)
		}
	}
}

func TestAnAddressPairForAllTakesNoNeighboursConnections(t *testing.T) {
	withSource := func(zone model.Zone, prefix string) *port {
		return &port{zone: zone, sources: []model.AddressPair{{Prefix: netip.MustParsePrefix(prefix)}}}
	}
	plain, anything, stranger := withSource(1, "10.0.0.1/32"), withSource(1, "0.0.0.0/0"), withSource(2, "10.0.0.1/32")
	z := (&node{ports: map[model.PortID]*port{"a": plain, "b": anything, "c": stranger}}).zones()
	for source, want := range map[string]*port{"10.0.0.1": plain, "10.9.0.1": anything} {
		if got := z.between(1, netip.MustParseAddr(source), netip.MustParseAddr("192.0.2.1")); len(got) != 1 || got[0] != &want.talker {
			t.Errorf("a connection from %s counts for %v", source, got)
		}
	}
}
