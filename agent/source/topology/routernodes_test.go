package topology

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
)

const spreadTopology = `
nodes:
  - {name: net1, tunnel_address: 10.91.0.1}
  - {name: net2, tunnel_address: 10.91.0.2}
  - {name: outer, tunnel_address: 10.91.0.3, floating_gateways: [{network: public, addresses: [203.0.113.5]}]}
  - {name: inner, tunnel_address: 10.91.0.4}
  - {name: idle}
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24, "fd00:1::/64"]}
  - {name: green, type: vxlan, vni: 2, subnets: [10.2.0.0/24]}
  - {name: red, type: vxlan, vni: 3, subnets: [10.3.0.0/24]}
  - {name: vrrp, type: vxlan, vni: 4}
  - {name: public, type: flat, physical_network: physnet1, subnets: [203.0.113.0/24]}
ports:
  - name: a
    network: blue
    node: outer
    mac: "fa:16:3e:00:00:01"
    addresses: [10.1.0.5]
    address_pairs: [{address: 10.1.0.9}, {address: 10.1.0.128/25}, {address: 192.0.2.1}]
  - {name: b, network: green, node: inner, mac: "fa:16:3e:00:00:02", addresses: [10.2.0.5]}
routers:
  - name: spread
    distributed: true
    ha: {nodes: [net1, net2], network: vrrp, vrid: 7}
    interfaces:
      - {network: blue, addresses: [10.1.0.254, "fd00:1::1"]}
      - {network: green, addresses: [10.2.0.1], snat_addresses: [10.2.0.2]}
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips:
      - {address: 203.0.113.10, fixed_ip: 10.1.0.5}
      - {address: 203.0.113.11, fixed_ip: 10.2.0.5}
      - {address: 203.0.113.12, fixed_ip: 10.1.0.9}
      - {address: 203.0.113.13, port_forwardings: [{protocol: tcp, external_ports: 22, fixed_ip: 10.1.0.5}]}
  - name: pair
    ha: {nodes: [net2, net1], network: vrrp, vrid: 8}
    interfaces: [{network: red, addresses: [10.3.0.1]}]
`

func parseSpread(t *testing.T, more string) *File {
	t.Helper()
	file, err := Parse("spread", []byte(spreadTopology+more))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestEachNodeGetsItsPartOfARouter(t *testing.T) {
	file := parseSpread(t, "")
	const central = "203.0.113.11:2 203.0.113.12:2 203.0.113.13:2"
	for node, want := range map[string]string{
		"net1":  "spread vrrp=169.254.192.7/18,50 snat " + central + " pair vrrp=169.254.193.8/18,49",
		"net2":  "spread vrrp=169.254.193.7/18,49 snat " + central + " pair vrrp=169.254.192.8/18,50",
		"outer": "spread fg=203.0.113.5/24,203.0.113.1 203.0.113.10:0",
		"inner": "spread",
		"idle":  "",
	} {
		var got []string
		wired := file.switchState(model.SwitchSettings{Host: node}).ports
		for _, r := range file.RoutersOn(node) {
			got = append(got, string(r.ID))
			ports := slices.Clone(r.Interfaces)
			if r.VRRP != nil {
				got = append(got, fmt.Sprintf("vrrp=%s,%d", r.VRRP.Port.Addresses[0], r.VRRP.Priority))
				ports = append(ports, r.VRRP.Port)
			}
			if r.HostsSNAT {
				got = append(got, "snat")
				ports = append(append(ports, r.SNATPorts...), r.Gateway.RouterPort)
			}
			if g := r.AgentGateway; g != nil {
				got = append(got, fmt.Sprintf("fg=%s,%s", g.Addresses[0], g.Subnets[0].Gateway))
				ports = append(ports, g.RouterPort)
			}
			for _, floating := range r.FloatingIPs {
				got = append(got, fmt.Sprintf("%s:%d", floating.Address, floating.Placement))
			}
			for _, port := range ports {
				if wired[port.ID] == nil || wired[port.ID].MAC != port.MAC {
					t.Errorf("the L2 agent of %s gets %+v for %+v", node, wired[port.ID], port)
				}
				delete(wired, port.ID)
			}
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%s gets %q, want %q", node, got, want)
		}
		for _, port := range wired {
			if port.NetworkOwned() {
				t.Errorf("the L2 agent of %s gets %+v, which its L3 agent does not plug", node, port)
			}
		}
	}
}

func TestDistributedRouterKnowsItsNeighbours(t *testing.T) {
	r := parseSpread(t, "").RoutersOn("inner")[0]
	got := fmt.Sprint(r.Interfaces[0].Neighbours, r.SNATPorts[0].Addresses, r.SNATPorts[1].Addresses)
	const want = "[{10.1.0.5 fa:16:3e:00:00:01} {10.1.0.9 fa:16:3e:00:00:01}] [10.1.0.253/24 fd00:1::ffff:ffff:ffff:fffe/64] [10.2.0.2/24]"
	if got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestDistributedRoutersThatShareANetworkStayTogether(t *testing.T) {
	file := parseSpread(t, "  - {name: next, distributed: true, interfaces: [{network: green, addresses: [10.2.0.3]}]}\n")
	if routers := file.RoutersOn("outer"); !slices.ContainsFunc(routers, func(r *model.Router) bool { return r.ID == "next" }) {
		t.Errorf("the node has only %+v", routers)
	}
}

func TestSpreadRoutersSurviveMarshal(t *testing.T) {
	file := parseSpread(t, "")
	text, err := file.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	if again, err := Parse("again", text); err != nil || !reflect.DeepEqual(file, again) {
		t.Errorf("read back differently (%v):\n%s", err, text)
	}
}

func TestBadSpreadRouters(t *testing.T) {
	const another = "routers:\n  - {name: %s, node: net1, distributed: true, gateway: {network: public, addresses: [203.0.113.3]}}\n"
	for _, test := range []struct{ old, replacement, want string }{
		{"    distributed: true", "    node: net1", "does not apply to an HA router"},
		{"    distributed: true", "", "apply only to a distributed router"},
		{"    ha: {nodes: [net1, net2]", "    # ", "routers[0].node: is missing"},
		{"[net1, net2]", "[]", "needs from 1 to 32"},
		{"[net1, net2]", "[net1, net1]", "net1 is already used"},
		{"[net1, net2]", "[net1, net3]", `no entry called "net3"`},
		{"[net1, net2]", "[net1, idle]", "idle needs a tunnel_address"},
		{"network: vrrp", "network: red", "red has subnets"},
		{"type: vxlan, vni: 4", "type: local", "would not hear each other"},
		{"vrid: 8", "vrid: 7", "the router on line 23 has 7 too"},
		{"vrid: 8", "vrid: 0", "must be from 1 to 255"},
		{"addresses: [10.1.0.5]", "addresses: [10.1.0.253]", "the default, 10.1.0.253, is not free"},
		{"[10.2.0.2]", "[10.2.0.5]", "10.2.0.5 is already used"},
		{`"fd00:1::1"]`, `"fd00:1::1"], snat_addresses: [10.1.0.2]`, "need an address in fd00:1::/64"},
		{"[203.0.113.5]", "[203.0.113.10]", "203.0.113.10 is already used"},
		{"[203.0.113.5]", "[]", "needs at least one entry"},
		{"[{network: public", "[{network: private", `no entry called "private"`},
		{"routers:\n", fmt.Sprintf(another, "other"), "must equal those of other"},
		{"routers:\n  - name: spread", fmt.Sprintf(another, "long-name-1") + "  - name: long-name-10", "the device name rfp-long-name-"},
	} {
		_, err := Parse("spread", []byte(strings.Replace(spreadTopology, test.old, test.replacement, 1)))
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("with %q: got %v, want an error with %q", test.replacement, err, test.want)
		}
	}
}
