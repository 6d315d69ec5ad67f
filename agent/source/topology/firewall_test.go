package topology

import (
	"strings"
	"testing"
)

func TestMistakesInFirewallGroups(t *testing.T) {
	rule := func(text string) string { return "firewall_groups: [{name: a, egress: [{" + text + "}]}]" }
	for text, want := range map[string]string{
		"firewall_groups: [{name: a}, {name: a}]":                         "firewall_groups[1].name: a is already used",
		rule("protocol: tcp"):                                             "egress[0].action: must be allow, deny or reject",
		rule("action: deny, source_ports: 80"):                            "egress[0].source_ports: needs protocol tcp or udp",
		rule("action: deny, protocol: icmpv6, family: ipv4"):              "icmpv6 does not fit an IPv4 rule",
		rule("action: deny, source: 10.0.0.0/8, destination: 'fd00::/8'"): "egress[0].source: 10.0.0.0/8 does not fit an IPv6 rule",
		"networks: [{name: n, type: local, subnets: [10.0.0.0/24]}]\n" +
			"routers: [{name: r, node: a, interfaces: [{network: n, addresses: [10.0.0.1], firewall_group: none}]}]": `interfaces[0].firewall_group: firewall_groups has no entry called "none"`,
	} {
		if _, err := Parse("f", []byte("nodes: [{name: a}]\n"+text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}
