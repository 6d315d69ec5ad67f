package neutron

import (
	"encoding/json"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/model"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func expect[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	options := []cmp.Option{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()}
	if diff := cmp.Diff(want, got, options...); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// captured decodes what a Zed server sent, with each pair of edits replacing the first text by the second.
func captured[T any](t *testing.T, name string, edits ...string) (value T) {
	t.Helper()
	file, err := os.ReadFile("testdata/" + name + ".json")
	if err != nil {
		t.Fatal(err)
	}
	text := string(file)
	for i := 0; i < len(edits); i += 2 {
		if !strings.Contains(text, edits[i]) {
			t.Fatalf("%s has no %s", name, edits[i])
		}
		text = strings.ReplaceAll(text, edits[i], edits[i+1])
	}
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestCapturedPort(t *testing.T) {
	p, err := decodePort(captured[object](t, "port"), "node1")
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "port", p.Port, model.Port{
		ID: "0f46d04f-f508-4ecc-afe2-125269ad9207", Network: "38183d38-b853-4b2d-b43a-4a9561117117",
		Segment: model.Segment{Type: model.NetworkVXLAN, ID: 504},
		MAC:     model.MAC{0xfa, 0x16, 0x3e, 0x4b, 0xe5, 0xc7}, IPs: []netip.Addr{addr("10.1.0.58")},
		Owner: "compute:nova", AdminUp: true, PortSecurity: true,
		Groups: []model.GroupID{"53f73d63-d1e7-47be-8396-f6e202628e42"},
	})
}

func TestWhichPortsBelongOnANode(t *testing.T) {
	for name, c := range map[string]struct {
		host  string
		edits []string
		local bool
	}{
		"bound here":          {"node1", nil, true},
		"bound elsewhere":     {"node2", nil, false},
		"inactive binding":    {"node1", []string{`"ACTIVE"`, `"INACTIVE"`}, false},
		"binding failed":      {"node1", []string{`"binding_levels"`, `"ignored"`}, false},
		"migrating here":      {"node2", []string{`"{}"`, `"{\"migrating_to\": \"node2\"}"`}, true},
		"migrating elsewhere": {"node2", []string{`"{}"`, `"{\"migrating_to\": \"node3\"}"`}, false},
		"a router's copy":     {"node2", []string{"compute:nova", "network:ha_router_replicated_interface"}, true},
	} {
		p, err := decodePort(captured[object](t, "port", c.edits...), c.host)
		if err != nil {
			t.Fatal(name, err)
		}
		expect(t, name, p.local, c.local)
	}
}

func TestSegmentIsThatOfTheNodesBottomLevel(t *testing.T) {
	level := func(host, number, vlan string) string {
		return `{"versioned_object.data": {"host": "` + host + `", "level": ` + number + `, "segment": {"versioned_object.data":
			{"network_type": "vlan", "physical_network": "rack", "segmentation_id": ` + vlan + `}}}},`
	}
	levels := `"binding_levels": [`
	p, err := decodePort(captured[object](t, "port", levels, levels+level("node1", "1", "7")+level("node2", "2", "8")), "node1")
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "segment", p.Segment, model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "rack", ID: 7})
}

func TestUnreadablePortIsRefused(t *testing.T) {
	for _, edit := range [][]string{
		{"fa:16:3e:4b:e5:c7", "fa:16"}, {"10.1.0.58", "fe80::1%x,actions=normal"}, {"504", "16777216"},
		{"38183d38-b853", "../../x"}, {`"admin_state_up": true`, `"admin_state_up": "yes"`},
	} {
		if p, err := decodePort(captured[object](t, "port", edit...), "node1"); p != nil || err == nil {
			t.Errorf("%s: got %+v, %v", edit[1], p, err)
		}
	}
}

func TestRules(t *testing.T) {
	remote := uuid(1)
	for fields, want := range map[string]*model.Rule{
		`"protocol": null, "remote_ip_prefix": "0.0.0.0/0"`: {Family: 4},
		`"protocol": "TCP", "port_range_min": 1, "port_range_max": 9, "remote_ip_prefix": "10.0.0.9/8"`: {
			Family: 4, Protocol: model.TCP, Ports: &model.PortRange{Min: 1, Max: 9}, RemotePrefix: prefix("10.0.0.0/8")},
		`"ethertype": "IPv6", "protocol": "icmp", "port_range_min": 0`: {Family: 6, Protocol: model.ICMPv6, ICMPType: new(uint8(0))},
		`"protocol": "1", "port_range_min": 3, "port_range_max": 4`: {
			Family: 4, Protocol: model.ICMP, ICMPType: new(uint8(3)), ICMPCode: new(uint8(4))},
		`"protocol": "vrrp", "remote_group_id": "` + remote + `"`: {Family: 4, Protocol: 112, RemoteSet: model.AddressSetID(remote)},

		`"protocol": "carrier-pigeon"`: nil,
		`"protocol": "256"`:            nil,
		`"protocol": "hopopt"`:         nil,
		`"direction": "sideways"`:      nil,
		`"ethertype": "ARP"`:           nil,
		`"remote_ip_prefix": "::/0"`:   nil,
		`"remote_ip_prefix": "10/8"`:   nil,
		`"remote_group_id": "default"`: nil,

		`"port_range_min": 22, "port_range_max": 22`:                            nil,
		`"protocol": "udplite", "port_range_min": 22, "port_range_max": 22`:     nil,
		`"protocol": "tcp", "port_range_min": 22`:                               nil,
		`"protocol": "tcp", "port_range_min": 1, "port_range_max": 65536`:       nil,
		`"protocol": "icmp", "port_range_max": 1`:                               nil,
		`"protocol": "icmp", "port_range_min": 256`:                             nil,
		`"remote_ip_prefix": "10.0.0.0/8", "remote_group_id": "` + remote + `"`: nil,
	} {
		r, err := decodeRule(object{fields: []byte(`{"direction": "ingress", "ethertype": "IPv4", ` + fields + `}`)}, model.OVSFirewall)
		if (err != nil) != (want == nil) {
			t.Errorf("%s: got %+v, %v", fields, r, err)
		} else if want != nil {
			want.Direction = model.Ingress
			expect(t, fields, r.Rule, *want)
		}
	}
}

func TestCapturedGroups(t *testing.T) {
	c := newCache(model.SwitchSettings{Host: "node1"}, quiet)
	security, addresses := captured[object](t, "security_group"), captured[object](t, "address_group")
	c.store(groupResource, security, c.tick())
	c.store(addressGroupResource, addresses, c.tick())
	expect(t, "stateless", c.groups.get(security.id).stateless, false)
	expect(t, "rules", len(c.rules.byGroup[security.id]), 6)
	expect(t, "addresses", c.addressGroups.get(addresses.id).prefixes, []netip.Prefix{prefix("198.51.100.0/24")})
}

func TestCapturedRouter(t *testing.T) {
	limits, err := decodeRateLimits(captured[object](t, "qos_policy"))
	if err != nil {
		t.Fatal(err)
	}
	limit := model.RateLimit{Kbps: 100000, BurstKbits: 10000}
	expect(t, "limits", limits, model.RateLimits{Ingress: limit, Egress: limit})
	forwarder, forwarding, err := decodePortForwarding(captured[object](t, "port_forwarding"))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "forwarding", forwarding, model.PortForwarding{
		ID: "8083d9cd-164a-49b1-8ade-c0a26b72f733", Protocol: model.TCP, InternalIP: addr("10.1.0.251"),
		ExternalPorts: model.PortRange{Min: 8080, Max: 8080}, InternalPorts: model.PortRange{Min: 80, Max: 80},
	})

	w := captured[*wireRouter](t, "router", `"qos_policy_id": null`, `"qos_policy_id": "gold"`)
	w.Forwarders = []wireFloatingIP{{ID: forwarder, Address: "203.0.113.250"}}
	w.FloatingIPs = append(w.FloatingIPs, w.Forwarders...)
	r, err := routerDecoder{
		forwardings: map[string][]model.PortForwarding{forwarder: {forwarding}},
		limits:      map[string]model.RateLimits{"gold": limits},
	}.router(w)
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "gateway", r.Gateway, &model.Gateway{SNAT: true, RouterPort: model.RouterPort{
		ID: "153a0820-aab5-4742-b26f-35a1bce91b50", Network: "610a4d04-16b6-4b09-80ff-ae6b70aa3eee",
		MAC: model.MAC{0xfa, 0x16, 0x3e, 0x4b, 0x3d, 0xae}, MTU: 1500, AdminUp: true,
		Addresses: []netip.Prefix{prefix("203.0.113.88/24")},
		Subnets:   []model.Subnet{{Prefix: prefix("203.0.113.0/24"), Gateway: addr("203.0.113.1")}},
	}})
	expect(t, "interfaces", len(r.Interfaces), len(w.Interfaces))
	expect(t, "floating IPs", r.FloatingIPs, []model.FloatingIP{
		{ID: "74479db7-5654-428d-b022-a8675a093218", Address: addr("203.0.113.117"), FixedIP: addr("10.1.0.58"),
			Status: model.FloatingIPActive, Limits: limits},
		{ID: model.FloatingIPID(forwarder), Address: addr("203.0.113.250"), Forwardings: []model.PortForwarding{forwarding}},
	})
	expect(t, "routes", r.Routes, []model.Route{{Destination: prefix("198.51.100.0/24"), NextHop: addr("10.1.0.250")}})
}

func TestRouterValuesAreChecked(t *testing.T) {
	for _, edit := range [][]string{
		{"153a0820-aab5", `x\n-A INPUT`}, {"74479db7", "../"}, {"fa:16:3e:4b:3d:ae", "ff:ff:ff:ff:ff:ff"},
		{`"mtu": 1500`, `"mtu": -1`}, {"203.0.113.117", "2001:db8::1"}, {`"203.0.113.88"`, `"::1"`},
		{`"203.0.113.1"`, `"fe80::1%;"`}, {`"ipv6_ra_mode": null`, `"ipv6_ra_mode": "};"`},
		{`"4": null`, `"4": "-j ACCEPT"`}, {`"admin_state_up"`, `"other"`},
	} {
		if _, err := (routerDecoder{}).router(captured[*wireRouter](t, "router", edit...)); err == nil {
			t.Errorf("%s was accepted", edit[1])
		}
	}
}

func TestUnusableRouteOrNameServerSpoilsNoRouter(t *testing.T) {
	w := captured[*wireRouter](t, "router", "198.51.100.0/24", "2001:db8::/32")
	w.Gateway.Subnets[0].Nameservers = []string{"fe80::1%{ }", "192.0.2.53"}
	var skipped int
	r, err := routerDecoder{skip: func(error) { skipped++ }}.router(w)
	if err != nil {
		t.Fatal(err)
	}
	expect(t, "skipped", skipped, 2)
	expect(t, "routes", r.Routes, nil)
	expect(t, "name servers", r.Gateway.Subnets[0].Nameservers, []netip.Addr{addr("192.0.2.53")})
}
