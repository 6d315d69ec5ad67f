package cache

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

type fields = map[string]any

func TestCapturedPort(t *testing.T) {
	p, err := DecodePort(rpctest.Captured[rpc.Object](t, "port"), "node1")
	if err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "port", p.Port, model.Port{
		ID: "0f46d04f-f508-4ecc-afe2-125269ad9207", Network: "38183d38-b853-4b2d-b43a-4a9561117117",
		Segment: model.Segment{Type: model.NetworkVXLAN, ID: 504},
		MAC:     model.MAC{0xfa, 0x16, 0x3e, 0x4b, 0xe5, 0xc7}, IPs: []netip.Addr{netip.MustParseAddr("10.1.0.58")},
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
		p, err := DecodePort(rpctest.Captured[rpc.Object](t, "port", c.edits...), c.host)
		if err != nil {
			t.Fatal(name, err)
		}
		rpctest.Expect(t, name, p.Local, c.local)
	}
}

func TestSegmentIsThatOfTheNodesBottomLevel(t *testing.T) {
	level := func(host, number, vlan string) string {
		return `{"versioned_object.data": {"host": "` + host + `", "level": ` + number + `, "segment": {"versioned_object.data":
			{"network_type": "vlan", "physical_network": "rack", "segmentation_id": ` + vlan + `}}}},`
	}
	levels := `"binding_levels": [`
	p, err := DecodePort(rpctest.Captured[rpc.Object](t, "port", levels, levels+level("node1", "1", "7")+level("node2", "2", "8")), "node1")
	if err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "segment", p.Segment, model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "rack", ID: 7})
}

func TestUnreadablePortIsRefused(t *testing.T) {
	for _, edit := range [][]string{
		{"fa:16:3e:4b:e5:c7", "fa:16"}, {"10.1.0.58", "fe80::1%x,actions=normal"}, {"504", "16777216"},
		{"38183d38-b853", "../../x"}, {`"admin_state_up": true`, `"admin_state_up": "yes"`},
	} {
		if p, err := DecodePort(rpctest.Captured[rpc.Object](t, "port", edit...), "node1"); p != nil || err == nil {
			t.Errorf("%s: got %+v, %v", edit[1], p, err)
		}
	}
}

func TestRules(t *testing.T) {
	remote := rpctest.UUID(1)
	for fields, want := range map[string]*model.Rule{
		`"protocol": null, "remote_ip_prefix": "0.0.0.0/0"`: {Family: 4},
		`"protocol": "TCP", "port_range_min": 1, "port_range_max": 9, "remote_ip_prefix": "10.0.0.9/8"`: {
			Family: 4, Protocol: model.TCP, Ports: &model.PortRange{Min: 1, Max: 9}, RemotePrefix: netip.MustParsePrefix("10.0.0.0/8")},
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
		r, err := decodeRule(rpc.Object{Fields: []byte(`{"direction": "ingress", "ethertype": "IPv4", ` + fields + `}`)}, model.OVSFirewall)
		if (err != nil) != (want == nil) {
			t.Errorf("%s: got %+v, %v", fields, r, err)
		} else if want != nil {
			want.Direction = model.Ingress
			rpctest.Expect(t, fields, r.Rule, *want)
		}
	}
}

func TestCapturedGroups(t *testing.T) {
	c := New("node1", model.OVSFirewall, rpctest.Quiet)
	security, addresses := rpctest.Captured[rpc.Object](t, "security_group"), rpctest.Captured[rpc.Object](t, "address_group")
	c.Pulled(GroupQuery, nil, []rpc.Object{security}, c.Tick())
	c.Pulled(AddressGroupQuery, nil, []rpc.Object{addresses}, c.Tick())
	rpctest.Expect(t, "stateless", c.Groups.Get(security.ID).Stateless, false)
	rpctest.Expect(t, "rules", len(c.Rules.In(GroupQuery.For(security.ID))), 6)
	rpctest.Expect(t, "addresses", c.AddressGroups.Get(addresses.ID).Prefixes, []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")})
}

func TestPolicyRules(t *testing.T) {
	qos, err := DecodePolicy(rpctest.NewObject(1, 0, fields{"rules": []fields{
		rpctest.QoSRule("QosBandwidthLimitRule", fields{"direction": "ingress", "max_kbps": 1, "max_burst_kbps": 2}),
		rpctest.QoSRule("QosPacketRateLimitRule", fields{"direction": "egress", "max_kpps": 3, "max_burst_kpps": 4}),
		rpctest.QoSRule("QosMinimumBandwidthRule", fields{"direction": "egress", "min_kbps": 5}),
		rpctest.QoSRule("QosMinimumBandwidthRule", fields{"direction": "ingress", "min_kbps": 6}),
		rpctest.QoSRule("QosMinimumPacketRateRule", fields{"direction": "any", "min_kpps": 7}),
		rpctest.QoSRule("QosDscpMarkingRule", fields{"dscp_mark": 0}),
		rpctest.QoSRule("QosFutureRule", fields{}),
	}}))
	rpctest.Expect(t, "the unknown rule is named", err != nil, true)
	rpctest.Expect(t, "QoS", qos, &model.QoS{
		Ingress: model.QoSLimit{Kbps: 1, BurstKbits: 2}, Egress: model.QoSLimit{Kpps: 3, BurstKpackets: 4}, MinKbps: 5, MarkDSCP: true,
	})
}

func TestWhichPolicyApplies(t *testing.T) {
	for port, want := range map[[2]string]string{
		{"compute:nova", ""}: "network's", {"compute:nova", "own"}: "own",
		{"network:dhcp", ""}: "", {"network:dhcp", "own"}: "own",
		{model.OwnerRouterGateway, ""}: "network's", {model.OwnerFloatingGateway, ""}: "network's",
	} {
		w := wirePort{Owner: port[0], Policy: port[1], NetworkPolicy: "network's"}
		rpctest.Expect(t, port[0], w.policy(), want)
	}
}

func TestSweepForgetsOnlyWhatIsOldAndNeedless(t *testing.T) {
	c := New("node1", model.OVSFirewall, rpctest.Quiet)
	port, group := rpctest.Captured[rpc.Object](t, "port"), rpctest.Captured[rpc.Object](t, "security_group")
	c.Pulled(PortQuery, nil, []rpc.Object{port}, c.Tick())
	c.Pulled(GroupQuery, nil, []rpc.Object{group}, c.Tick())
	c.Ports.delete(rpctest.UUID(1))
	sweep := func(cutoff time.Time, needed ...Query) []int {
		c.Sweep(cutoff, func(q Query) bool { return slices.Contains(needed, q) })
		return []int{len(c.Ports.entries), len(c.Groups.entries), len(c.Rules.entries), len(c.Ports.listed) + len(c.Rules.listed)}
	}
	rpctest.Expect(t, "within the retention", sweep(time.Now().Add(-Retention)), []int{2, 1, 6, 2})
	rpctest.Expect(t, "after it", sweep(time.Now(), GroupQuery.For(group.ID), MembersQuery.For(group.ID)), []int{1, 1, 6, 2})
	rpctest.Expect(t, "once nothing is needed", sweep(time.Now()), []int{0, 0, 0, 0})
}
