package trace

import (
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

func TestARoutersFirewallRuleIsNamed(t *testing.T) {
	rule := func(id string, action model.FirewallAction, port uint16) model.FirewallRule {
		return model.FirewallRule{ID: id, Action: action, Family: model.IPv4, Protocol: model.TCP, DestinationPorts: &model.PortRange{Min: port, Max: port}}
	}
	a := &model.FirewallGroup{ID: "a", AdminUp: true, Egress: []model.FirewallRule{rule("out", model.FirewallAllow, 1)}}
	b := &model.FirewallGroup{ID: "b", AdminUp: true, Ingress: []model.FirewallRule{rule("no", model.FirewallDeny, 1), rule("rst", model.FirewallReject, 2)}}
	devices := []admin.FilteredDevice{{Name: "qr-a", Group: a}, {Name: "qr-b", Group: b}, {Name: "qr-c", Group: &model.FirewallGroup{ID: "c"}, Across: "rfp-r"}}
	for _, test := range []struct {
		in, out      string
		port         uint16
		target, want string
	}{
		{"qr-a", "qr-b", 1, "ACCEPT", "allowed by rule out of firewall group a"},
		{"qg-r", "qr-b", 1, "DROP", "denied by rule no of firewall group b"},
		{"qr-a", "qr-b", 2, "REJECT", "rejected by rule rst of firewall group b"},
		{"qr-a", "qr-b", 3, "DROP", "no egress rule of firewall group a and no ingress rule of b matches"},
		{"qr-a", "qg-r", 3, "DROP", "no egress rule of firewall group a matches"},
		{"rfp-r", "qr-c", 1, "DROP", "firewall group c is down"},
		{"qg-r", "qr-b", 1, "ACCEPT", "its iptables rules let it pass"},
		{"qr-d", "qr-c", 1, "", ""},
		{"qr-a", "qg-r", 1, "DROP", ""},
	} {
		router := &routerView{ID: "r", Namespace: "qrouter-r"}
		end := netip.AddrPortFrom(netip.MustParseAddr("10.0.0.1"), test.port)
		p := passage{
			tracer: &tracer{node: &node{routing: admin.RouterWiring{Firewalls: map[string][]admin.FilteredDevice{router.Namespace: devices}}}},
			router: router, state: ruleset.Packet{In: test.in, Out: test.out, Protocol: model.TCP, Source: end, Destination: end},
		}
		p.explainRouterFirewall(ruleset.Decision{Target: test.target})
		got := strings.Join(p.Warnings, "")
		for _, step := range p.Steps {
			got += step.Detail
		}
		if !strings.Contains(got, test.want) || test.want == "" && got != "" {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}
