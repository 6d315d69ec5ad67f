package maps

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf/btf"
	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/bpf"
)

func mac(last byte) model.MAC { return model.MAC{0xfa, 0x16, 0x3e, 0, 0, last} }

func TestOwnersOfMACs(t *testing.T) {
	pair := []model.AddressPair{{MAC: mac(9), Prefix: netip.MustParsePrefix("10.0.0.9/32")}}
	peer := netip.MustParseAddr("192.0.2.12")
	network := Network{
		ID: "red",
		Ports: []Port{
			{Port: &model.Port{MAC: mac(1), AddressPairs: pair}, Device: &Attachment{Ifindex: 11}},
			{Port: &model.Port{MAC: mac(2), AddressPairs: pair}, Device: &Attachment{Ifindex: 12}},
			{Port: &model.Port{MAC: mac(3)}, Transit: true},
			{Port: &model.Port{MAC: mac(4)}},
		},
		Remotes: []model.RemotePort{{MAC: mac(1), Peer: peer}, {MAC: mac(5), Peer: peer}},
	}
	red := KeyOf("red")
	want := map[bpf.ShuntMacKey]bpf.ShuntOwner{
		macKey(red, mac(1)): {Kind: bpf.ShuntOwnerKindOWNER_DEVICE, Device: bpf.ShuntAttachmentKey{Ifindex: 11}},
		macKey(red, mac(2)): {Kind: bpf.ShuntOwnerKindOWNER_DEVICE, Device: bpf.ShuntAttachmentKey{Ifindex: 12}},
		macKey(red, mac(3)): {Kind: bpf.ShuntOwnerKindOWNER_ROUTER},
		macKey(red, mac(4)): {Kind: bpf.ShuntOwnerKindOWNER_SLOW},
		macKey(red, mac(5)): {Kind: bpf.ShuntOwnerKindOWNER_PEER, Peer: AddressOf(peer)},
		macKey(red, mac(9)): {Kind: bpf.ShuntOwnerKindOWNER_SLOW},
	}
	for range 2 {
		if diff := cmp.Diff(want, CompileNetwork(network).MACs); diff != "" {
			t.Fatal(diff)
		}
		slices.Reverse(network.Ports)
	}
}

func TestSourcesAreMasked(t *testing.T) {
	port := &model.Port{MAC: mac(1), IPs: []netip.Addr{netip.MustParseAddr("2001:db8::1")}}
	for i := range 40 {
		port.AddressPairs = append(port.AddressPairs, model.AddressPair{MAC: mac(2), Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(i), 3, 4}), 20)})
	}
	device := CompileNetwork(Network{Ports: []Port{{Port: port, Filtered: true, Device: &Attachment{Ifindex: 7}}}}).Devices[bpf.ShuntAttachmentKey{Ifindex: 7}]
	own, pair := device.Sources[0], device.Sources[1]
	if device.AnySource || int(device.SourceCount) != len(device.Sources) ||
		!own.Ipv6 || own.Address != port.IPs[0].As16() || own.Mask[15] != 255 || own.Mac != mac(1) ||
		pair.Ipv6 || pair.Address != (Address{10}) || pair.Mask != (Address{255, 255, 240}) || pair.Mac != mac(2) {
		t.Fatalf("got %+v", device)
	}
}

func TestRoutesLeaveByThePortOfTheirNextHop(t *testing.T) {
	port := func(last byte, address string, up bool) model.RouterPort {
		return model.RouterPort{MAC: mac(last), Addresses: []netip.Prefix{netip.MustParsePrefix(address)}, AdminUp: up}
	}
	route := func(destination, hop string) model.Route {
		return model.Route{Destination: netip.MustParsePrefix(destination), NextHop: netip.MustParseAddr(hop)}
	}
	router := &model.Router{
		Interfaces: []model.RouterPort{port(1, "10.0.0.1/24", true), port(2, "10.0.1.1/24", false), port(3, "2001:db8::1/64", true)},
		Gateway:    &model.Gateway{RouterPort: port(4, "203.0.113.9/24", true), ExtraSubnets: []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}},
		Routes:     []model.Route{route("172.16.0.0/12", "10.0.0.5"), route("192.168.0.0/16", "10.0.1.5"), route("2001:db8:1::/48", "2001:db8::5")},
	}
	got := map[string]model.MAC{}
	for key, route := range CompileRouter(router, 5, nil, RouterFilters{}).Routes {
		got[netip.PrefixFrom(decodeAddress(key.Destination, key.Ipv6 != 0), int(key.PrefixLength)-32).String()] = route.Port.Mac
	}
	want := map[string]model.MAC{
		"10.0.0.0/24": mac(1), "172.16.0.0/12": mac(1),
		"0.0.0.0/0": mac(4), "203.0.113.0/24": mac(4), "198.51.100.0/24": mac(4),
		"2001:db8::/64": mac(3), "2001:db8:1::/48": mac(3), "::/0": mac(4),
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatal(diff)
	}
}

func TestMissReasonsAreThoseOfThePrograms(t *testing.T) {
	spec, err := bpf.LoadShunt()
	if err != nil {
		t.Fatal(err)
	}
	var misses *btf.Struct
	if err := spec.Types.TypeByName("misses", &misses); err != nil {
		t.Fatal(err)
	}
	want := map[string]uint64{}
	for _, member := range misses.Members {
		want[member.Name] = 0
	}
	if diff := cmp.Diff(want, DecodeCounters(make([]bpf.ShuntCounters, 2)).MissReasons); diff != "" {
		t.Fatal(diff)
	}
}

func TestASubnetInTheGatewaysScopeIsNotLedToSNAT(t *testing.T) {
	leg := model.RouterPort{
		Network: "red", MAC: model.MAC{2, 1}, MTU: 1500, AdminUp: true, Addresses: []netip.Prefix{netip.MustParsePrefix("10.0.0.1/24")},
	}
	gateway := &model.Gateway{}
	gateway.Network, gateway.ScopeIPv4 = "public", "routed"
	for _, scoped := range []bool{false, true} {
		if scoped {
			leg.ScopeIPv4 = gateway.ScopeIPv4
		}
		legs := []model.RouterPort{leg}
		router := &model.Router{ID: "r", Distributed: true, Interfaces: legs, SNATPorts: legs, Gateway: gateway, AgentGateway: gateway}
		led := false
		for _, port := range CompileRouter(router, 1, nil, RouterFilters{}).Ports {
			led = led || port.ToSnat.Mtu != 0
		}
		if led == scoped {
			t.Errorf("in the gateway's scope: %t, and led to the SNAT namespace: %t", scoped, led)
		}
	}
}
