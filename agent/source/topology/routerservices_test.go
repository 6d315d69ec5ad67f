package topology

import (
	"fmt"
	"strings"
	"testing"
)

func TestRouterServicesThatAreRefused(t *testing.T) {
	const file = `
nodes: [{name: n, tunnel_address: 10.0.0.1}]
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: ["fd00:1::/64"]}
  - {name: green, type: vxlan, vni: 2, subnets: ["fd00:2::/64"], address_scope: other}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24, "2001:db8::/64"]}
firewall_groups: [{name: edge}]
routers:
  - {name: inner, node: n}
  - name: r
    node: n
    interfaces: [{network: blue, addresses: ["fd00:1::1"]}, {network: green, addresses: ["fd00:2::1"]}]
    gateway: {network: public, addresses: [203.0.113.2, "2001:db8::2"]}
    conntrack_helpers: [{helper: ftp, protocol: tcp, port: 21}]
    ndp_proxy: {addresses: ["fd00:1::5"]}
logs: [{name: a, router: r}, {name: b, firewall_group: edge}]
`
	f, err := Parse("f", []byte(file))
	if err != nil {
		t.Fatal(err)
	}
	if f.Needs("n").Logs {
		t.Error("the logs of routers need an extension of the L2 agent")
	}
	for _, c := range [][3]string{
		{"helper: ftp", "helper: 'ftp -j DROP'", "conntrack_helpers[0].helper: "},
		{"protocol: tcp", "protocol: icmp", "conntrack_helpers[0].protocol: must be tcp or udp"},
		{", port: 21", "", "conntrack_helpers[0].port: must be given"},
		{"port: 21}", "port: 21}, {helper: irc, protocol: tcp, port: 21}", "conntrack_helpers[1]: port 21"},
		{"fd00:1::5", "fd00:2::5", "ndp_proxy.addresses[0]: fd00:2::5 is in none"},
		{`, "2001:db8::2"`, "", "ndp_proxy: needs a gateway with an IPv6 address"},
		{"router: r}", "router: s}", "logs[0].router: "},
		{"router: r}", "router: inner}", "inner has no SNAT"},
		{"router: r}", "router: r, event: drop}", "logs[0].event: must be accept or all"},
		{"router: r}", "router: r, firewall_group: edge}", "more than one kind"},
		{"firewall_group: edge", "firewall_group: none", "logs[1].firewall_group: "},
	} {
		if _, err := Parse("f", []byte(strings.Replace(file, c[0], c[1], 1))); !strings.Contains(fmt.Sprint(err), c[2]) {
			t.Errorf("%s: got %v, want %s", c[1], err, c[2])
		}
	}
}
