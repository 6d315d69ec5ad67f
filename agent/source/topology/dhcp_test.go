package topology

import (
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
)

const dhcpTopology = `
nodes: [{name: node1}]
networks: [{name: blue, type: local, subnets: [10.0.0.0/24, 10.0.1.0/24, "fd00::/64"], dhcp: [%s]}]
ports: [{name: vm, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.1.5, 10.0.0.6, 10.0.0.5, "fd00::5"]}]
routers: [{name: router, node: node1, interfaces: [{network: blue, addresses: [10.0.1.1, 10.0.0.1]}]}]
`

func TestAPortIsToldItsFirstAddressInASubnetWithDHCP(t *testing.T) {
	file := mustParse(t, fmt.Sprintf(dhcpTopology, `{subnet: 10.0.0.0/24}, {subnet: "fd00::/64"}`))
	var got []string
	for _, b := range file.switchState(model.SwitchSettings{Host: "node1"}).ports["vm"].DHCP {
		got = append(got, fmt.Sprint(b.Address, " ", b.Gateway, " ", b.MTU))
	}
	if want := "10.0.0.6 10.0.0.1 1500, fd00::5 invalid IP 1500"; strings.Join(got, ", ") != want {
		t.Errorf("the bindings are %q", got)
	}
	if err := file.Fits(model.SwitchSettings{Host: "node1"}); err == nil || !strings.Contains(err.Error(), "extensions = dhcp") {
		t.Errorf("without the extension, the error is %v", err)
	}
}

func TestMistakesInDHCP(t *testing.T) {
	for dhcp, want := range map[string]string{
		`{subnet: 10.9.0.0/24}`:                                       "dhcp[0].subnet: must be one of the network's subnets",
		`{subnet: 10.0.0.0/24}, {subnet: 10.0.0.0/24}`:                "dhcp[1].subnet: 10.0.0.0/24 is already used",
		`{subnet: 10.0.0.0/24, gateway: "fd00::1"}`:                   "dhcp[0].gateway: must be an IPv4 address",
		`{subnet: "fd00::/64", nameservers: [10.0.0.1]}`:              "dhcp[0].nameservers[0]: must be an IPv6 address",
		`{subnet: 10.0.0.0/24, routes: [{destination: 10.8.0.0/16}]}`: "dhcp[0].routes[0].next_hop: must be an IPv4 address",
		`{subnet: "fd00::/64", routes: [{destination: "::/0"}]}`:      "dhcp[0].routes: cannot be told by DHCPv6",
	} {
		if _, err := Parse("f", fmt.Appendf(nil, dhcpTopology, dhcp)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives the error %v", dhcp, err)
		}
	}
}
