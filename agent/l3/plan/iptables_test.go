package plan_test

import (
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

func scopedPort(id model.PortID, scope model.AddressScope, addresses ...string) model.RouterPort {
	p := model.RouterPort{ID: id, ScopeIPv4: scope, ScopeIPv6: scope}
	for _, address := range addresses {
		p.Addresses = append(p.Addresses, netip.MustParsePrefix(address))
	}
	return p
}

func forwarding(id string, protocol model.Protocol, external, internal [2]uint16, to string) model.PortForwarding {
	return model.PortForwarding{
		ID: id, Protocol: protocol, InternalIP: ip(to),
		ExternalPorts: model.PortRange{Min: external[0], Max: external[1]}, InternalPorts: model.PortRange{Min: internal[0], Max: internal[1]},
	}
}

func defaults() plan.Compiler {
	return compiler(&model.RouterSettings{
		ExternalMark: 2, RandomFully: true, Metadata: model.MetadataSettings{Enabled: true, Port: 9697, Mark: 1},
	})
}

// stockRouter is the router for which the stock agent wrote testdata/stock.*.
func stockRouter() *model.Router {
	return &model.Router{
		Interfaces: []model.RouterPort{scopedPort("9d865e88-3bd5", "", "10.2.0.1/24"), scopedPort("9f8ada10-d865", "", "10.1.0.1/24")},
		Gateway:    &model.Gateway{RouterPort: scopedPort("153a0820-aab5", "", "203.0.113.88/24"), SNAT: true},
		FloatingIPs: []model.FloatingIP{
			{Address: ip("203.0.113.117"), FixedIP: ip("10.1.0.58")},
			{Address: ip("203.0.113.250"), Forwardings: []model.PortForwarding{
				forwarding("8083d9cd-0000", model.TCP, [2]uint16{8080, 8080}, [2]uint16{80, 80}, "10.1.0.251"),
			}},
		},
	}
}

func scopedRouter() *model.Router {
	return &model.Router{
		Interfaces: []model.RouterPort{
			scopedPort("private", "inner", "10.1.0.1/24", "fd00:1::1/64"), scopedPort("routable", "outer", "198.51.100.1/24"), scopedPort("plain", "", "10.2.0.1/24"),
		},
		Gateway: &model.Gateway{RouterPort: scopedPort("uplink", "outer", "2001:db8::2/64", "203.0.113.2/24"), SNAT: true},
		FloatingIPs: []model.FloatingIP{
			{Address: ip("203.0.113.10"), FixedIP: ip("10.1.0.5"), FixedScope: "inner"},
			{Address: ip("203.0.113.11"), FixedIP: ip("198.51.100.5"), FixedScope: "outer"},
			{Address: ip("203.0.113.12"), Forwardings: []model.PortForwarding{
				forwarding("shifted", model.TCP, [2]uint16{1000, 1009}, [2]uint16{2000, 2009}, "10.2.0.5"),
				forwarding("funnelled", model.UDP, [2]uint16{1000, 1009}, [2]uint16{53, 53}, "10.2.0.6"),
			}},
		},
	}
}

func parse(t *testing.T, text string) ruleset.Ruleset {
	t.Helper()
	rules, err := ruleset.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return rules
}

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestAStockRouterNeedsNoChange(t *testing.T) {
	for family, file := range map[model.Family]string{model.IPv4: "stock.ipv4", model.IPv6: "stock.ipv6"} {
		have := parse(t, read(t, file))
		if script := plan.Owner.Diff(have, defaults().RulesOf(stockRouter(), plan.Centralized, family, have)); script != "" {
			t.Errorf("%s would be changed:\n%s", file, script)
		}
		if chain := plan.Owner.Foreign(have); chain != "" {
			t.Errorf("%s: chain %s is taken for foreign", file, chain)
		}
	}
}

func TestGoldenRules(t *testing.T) {
	withoutSNAT, accelerated := stockRouter(), defaults()
	withoutSNAT.Gateway.SNAT, accelerated.Accelerated = false, true
	bare := compiler(&model.RouterSettings{Metadata: model.MetadataSettings{Mark: 1}})
	stock := parse(t, read(t, "stock.ipv4"))
	for name, test := range map[string]struct {
		router  *model.Router
		family  model.Family
		options plan.Compiler
		have    ruleset.Ruleset
	}{
		"scopes.ipv4":            {scopedRouter(), model.IPv4, defaults(), nil},
		"scopes.ipv6":            {scopedRouter(), model.IPv6, defaults(), nil},
		"stock-to-accelerated":   {stockRouter(), model.IPv4, accelerated, stock},
		"stock-to-snat-off":      {withoutSNAT, model.IPv4, defaults(), stock},
		"stock-to-empty-no-meta": {&model.Router{}, model.IPv4, bare, stock},
	} {
		t.Run(name, func(t *testing.T) {
			script := plan.Owner.Diff(test.have, test.options.RulesOf(test.router, plan.Centralized, test.family, test.have))
			if *update {
				if err := os.WriteFile("testdata/"+name+".golden", []byte(script), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			if diff := cmp.Diff(read(t, name+".golden"), script); diff != "" {
				t.Errorf("-want +got:\n%s", diff)
			}
		})
	}
}

func TestScopesKeepTheirMarks(t *testing.T) {
	r := scopedRouter()
	before := defaults().RulesOf(r, plan.Centralized, model.IPv4, nil)
	// The new scope comes first, and the scope that had the lowest mark goes.
	r.Interfaces[0] = scopedPort("added", "new", "10.9.0.1/24")
	r.FloatingIPs = nil
	got := defaults().RulesOf(r, plan.Centralized, model.IPv4, before)["mangle"].Rules(plan.Owner.Prefix + "scope")
	want := []string{
		"-i qr-added -j MARK --set-xmark 0x4030000/0xffff0000",
		"-i qr-routable -j MARK --set-xmark 0x4020000/0xffff0000",
		"-i qr-plain -j MARK --set-xmark 0x4000000/0xffff0000",
		"-i qg-uplink -j MARK --set-xmark 0x4020000/0xffff0000",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestScopesThatSplitNeverShareAMark(t *testing.T) {
	r := &model.Router{Interfaces: []model.RouterPort{scopedPort("a", "x", "10.1.0.1/24"), scopedPort("b", "x", "10.2.0.1/24"), scopedPort("c", "", "10.3.0.1/24")}}
	before := defaults().RulesOf(r, plan.Centralized, model.IPv4, nil)
	r.Interfaces[1].ScopeIPv4, r.Interfaces[2].ScopeIPv4 = "y", "z"
	var marks []string
	for _, rule := range defaults().RulesOf(r, plan.Centralized, model.IPv4, before)["mangle"].Rules(plan.Owner.Prefix + "scope") {
		marks = append(marks, rule[strings.LastIndex(rule, " ")+1:])
	}
	if len(slices.Compact(slices.Sorted(slices.Values(marks)))) != 3 || slices.Contains(marks, "0x4000000/0xffff0000") {
		t.Errorf("three scopes have the marks %q", marks)
	}
}

func TestOtherOwnersRulesAreLeftAlone(t *testing.T) {
	const anchor = "-A FORWARD -j neutron-filter-top\n"
	for name, test := range map[string]struct{ replacement, foreign, script string }{
		"metering": {
			":neutron-meter-FORWARD - [0:0]\n" + anchor + "-A FORWARD -j neutron-meter-FORWARD\n", "filter FORWARD", "",
		},
		"a rule in a shared chain": {anchor + "-A neutron-filter-top -s 10.1.0.9/32 -j DROP\n", "filter neutron-filter-top", ""},
		"a policy":                 {":OUTPUT DROP [0:0]\n" + anchor, "filter OUTPUT", ""},
		"an empty chain":           {":unused - [0:0]\n" + anchor, "", ""},
		"a lost hook": {
			"-A FORWARD -p udp -j DROP\n", "filter FORWARD",
			"*filter\n-D FORWARD -j neutron-l3-agent-FORWARD\n-I FORWARD 1 -j neutron-l3-agent-FORWARD\n-I FORWARD 1 -j neutron-filter-top\nCOMMIT\n",
		},
		"a jump to a chain that we no longer need": {
			":neutron-l3-agent-old - [0:0]\n" + anchor + "-A FORWARD -p udp -j neutron-l3-agent-old\n-A neutron-l3-agent-old -j DROP\n",
			"filter FORWARD", "*filter\n:neutron-l3-agent-old - [0:0]\nCOMMIT\n",
		},
	} {
		t.Run(name, func(t *testing.T) {
			have := parse(t, strings.Replace(read(t, "stock.ipv4"), anchor, test.replacement, 1))
			if got := plan.Owner.Foreign(have); got != test.foreign {
				t.Errorf("foreign chain %q, want %q", got, test.foreign)
			}
			if diff := cmp.Diff(test.script, plan.Owner.Diff(have, defaults().RulesOf(stockRouter(), plan.Centralized, model.IPv4, have))); diff != "" {
				t.Errorf("-want +got:\n%s", diff)
			}
		})
	}
}

func TestParseRefusesBrokenOutput(t *testing.T) {
	for _, text := range []string{"*nat\n:OUTPUT ACCEPT [0:0]\n", "-A OUTPUT -j DROP\n", "*nat\n-A missing -j DROP\nCOMMIT\n", ":OUTPUT ACCEPT\n"} {
		if _, err := ruleset.Parse(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestWalkKnowsEveryRuleOfTheStockAgent(t *testing.T) {
	walked := 0
	for _, table := range parse(t, read(t, "stock.ipv4")) {
		for _, chain := range table {
			for _, rule := range chain.Rules {
				// Each condition stands alone, since one that fails hides an unknown one beside it.
				conditions, _, _ := strings.Cut(ruleset.Uncommented(rule), "-j ")
				for _, condition := range regexp.MustCompile(`(-m \S+ )?(! )?--?[a-z]+ \S+`).FindAllString(conditions, -1) {
					walked++
					rules := ruleset.Ruleset{"t": {"IN": {Rules: []string{condition + " -j DROP"}}}}
					if _, err := rules.Walk("t", "IN", new(ruleset.Packet)); err != nil {
						t.Errorf("%s: %v", rule, err)
					}
				}
			}
		}
	}
	if walked == 0 {
		t.Error("the file has no conditions")
	}
}
