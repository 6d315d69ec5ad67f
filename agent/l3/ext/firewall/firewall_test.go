package firewall_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"shunt/agent/l3/ext/firewall"
	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

func port(id string, number byte, addresses ...string) model.RouterPort {
	p := model.RouterPort{ID: model.PortID(id), Network: model.NetworkID(fmt.Sprint("net", number)), MAC: model.MAC{2, 5: number}, AdminUp: true}
	for _, address := range addresses {
		p.Addresses = append(p.Addresses, netip.MustParsePrefix(address))
	}
	return p
}

// router divides the addresses of policytest, 0 to 7, among two interfaces and the outside. All lie behind routes.
func router(distributed bool, first, second *model.FirewallGroup) *model.Router {
	r := &model.Router{
		ID: "r", AdminUp: true, Distributed: distributed,
		Interfaces: []model.RouterPort{port("a", 1, "10.1.0.1/24", "fd01::1/64"), port("b", 2, "10.2.0.1/24", "fd02::1/64")},
		Gateway:    &model.Gateway{RouterPort: port("g", 3, "203.0.113.2/24", "2001:db8::2/64")},
	}
	for destination, hop := range map[string]string{
		"10.0.0.0/29": "10.1.0.9", "10.0.0.4/30": "10.2.0.9", "10.0.0.6/31": "203.0.113.9",
		"fd00::/125": "fd01::9", "fd00::4/126": "fd02::9", "fd00::6/127": "2001:db8::9",
	} {
		r.Routes = append(r.Routes, model.Route{Destination: netip.MustParsePrefix(destination), NextHop: netip.MustParseAddr(hop)})
	}
	if distributed {
		r.HostsSNAT, r.AgentGateway = true, &model.Gateway{RouterPort: port("f", 3, "203.0.113.3/24")}
		r.SNATPorts = []model.RouterPort{port("sa", 1, "10.1.0.2/24", "fd01::2/64"), port("sb", 2, "10.2.0.2/24", "fd02::2/64")}
	}
	r.AttachFirewalls(map[model.PortID]*model.FirewallGroup{"a": first, "b": second})
	return r
}

// sideOf returns 0 and 1 for the interfaces, and 2 for the outside.
func sideOf(end netip.AddrPort) int { return []int{0, 0, 0, 0, 1, 1, 2, 2}[end.Addr().As16()[15]] }

func compile(t rapid.TB, r *model.Router) *plan.Plan {
	compiler := plan.Compiler{Settings: &model.RouterSettings{}, Extensions: []plan.Extension{firewall.Share}}
	compiled, err := compiler.Compile(r, plan.Facts{IPv6: true, Link: plan.Link{Subnet: netip.MustParsePrefix("169.254.64.0/31")}})
	if err != nil {
		t.Fatal(err)
	}
	return compiled
}

// The rules are walked as text, as they would be read from a node.
func TestRulesAgreeWithThePolicy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// The two UUIDs would share their chains under the stock agent's names.
		groups := []*model.FirewallGroup{nil, policytest.FirewallGroup(t, "0a0b0c0d-1"), policytest.FirewallGroup(t, "0a0b0c0d-2")}
		sides := []*model.FirewallGroup{rapid.SampledFrom(groups).Draw(t, "first"), rapid.SampledFrom(groups).Draw(t, "second"), nil}
		compiled, packets := compile(t, router(rapid.Bool().Draw(t, "distributed"), sides[0], sides[1])), policytest.Packets(t)
		devices := map[plan.Role][]string{
			plan.Centralized: {"qr-a", "qr-b", "qg-g"}, plan.Distributed: {"qr-a", "qr-b", "rfp-r"}, plan.SNAT: {"sg-sa", "sg-sb", "qg-g"},
		}
		for _, ns := range compiled.Namespaces() {
			for _, p := range packets {
				if ns.Role != plan.Floating {
					expectVerdict(t, compiled, ns, p, sides, devices[ns.Role])
				}
			}
		}
	})
}

func expectVerdict(t *rapid.T, compiled *plan.Plan, ns *plan.Namespace, p policy.Packet, sides []*model.FirewallGroup, devices []string) {
	from, to := sideOf(p.Source), sideOf(p.Destination)
	want := policy.OfCrossing(sides[from], sides[to]).Evaluate(p, nil).Action
	if ns.Role == plan.Distributed && from != 2 && to != 2 {
		want = policy.Allow
	}
	rules := ns.IPTables[p.Family()]
	walked := &ruleset.Packet{In: devices[from], Out: devices[to], Protocol: p.Protocol, Source: p.Source, Destination: p.Destination}
	if _, err := rules.Walk("mangle", "PREROUTING", walked); err != nil {
		t.Fatal(err)
	}
	decision, err := rules.Walk("filter", "FORWARD", walked)
	got := map[string]policy.Action{"": policy.Allow, "ACCEPT": policy.Allow, "DROP": policy.Deny, "REJECT": policy.Reject}[decision.Target]
	if err != nil || got != want {
		t.Fatalf("%s, %+v: the policy says %d, and the rules %q, %v", ns.Name, p, want, decision, err)
	}
	denied := compiled.Denied(ns)
	connection := plan.Connection{Protocol: p.Protocol, Source: p.Source, NewDestination: p.Destination}
	if cut := denied != nil && denied(connection); cut == (want == policy.Allow) {
		t.Fatalf("%s, %+v: the policy says %d, but cutting the open connection %t", ns.Name, p, want, cut)
	}
}

func TestChainsAreStocks(t *testing.T) {
	group := &model.FirewallGroup{ID: "5d1c9a30-7a54-4c0b-9d55-1c1f6f0f7c11", AdminUp: true, Ingress: []model.FirewallRule{
		{Action: model.FirewallReject, Family: model.IPv4, Protocol: model.TCP, Source: netip.MustParsePrefix("192.0.2.0/24"),
			Destination: netip.MustParsePrefix("0.0.0.0/0"), SourcePorts: &model.PortRange{Min: 1, Max: 9}, DestinationPorts: &model.PortRange{Min: 22, Max: 22}},
		{Action: model.FirewallAllow, Family: model.IPv4, Disabled: true},
		{Action: model.FirewallAllow, Family: model.IPv6},
		{Action: model.FirewallAllow, Family: model.IPv4, Protocol: model.UDP, Invalid: "bad ports"},
	}}
	compiled := compile(t, router(false, group, nil))
	table := compiled.IPTables[model.IPv4]["filter"]
	got := strings.Join(slices.Concat(table.Rules(plan.Owner.Prefix+"FORWARD"), table.Rules(plan.Owner.Prefix+"iv45d1c9a30")), "\n")
	const want = `-j scope
-m connmark --mark 0x8000/0x8000 -j dropped
-o qr-a -j iv45d1c9a30
-i qr-a -j ov45d1c9a30
-o qr-a -j fwaas-defau
-i qr-a -j fwaas-defau
-m state --state INVALID -j dropped
-m state --state RELATED,ESTABLISHED -j ACCEPT
-s 192.0.2.0/24 -p tcp -m tcp --sport 1:9 --dport 22 -j rejected
-p udp -j dropped`
	if diff := cmp.Diff(want, strings.ReplaceAll(got, plan.Owner.Prefix, "")); diff != "" {
		t.Error(diff)
	}
	if !slices.ContainsFunc(compiled.Warnings, func(w string) bool { return strings.Contains(w, "cannot be understood: bad ports") }) {
		t.Errorf("the warnings are %q", compiled.Warnings)
	}
}

func TestTheRoutersOwnConnectionsAreNeverCut(t *testing.T) {
	compiled := compile(t, router(false, &model.FirewallGroup{ID: "closed"}, nil))
	denied := compiled.Denied(&compiled.Namespace)
	for _, c := range []struct {
		from, to string
		cut      bool
	}{{"10.1.0.5:1", "10.2.0.5:1", true}, {"10.1.0.5:1", "10.1.0.1:9697", false}, {"203.0.113.2:1", "10.1.0.5:1", false}, {"10.1.0.5:1", "224.0.0.18:0", false}} {
		if got := denied(plan.Connection{Protocol: model.TCP, Source: netip.MustParseAddrPort(c.from), NewDestination: netip.MustParseAddrPort(c.to)}); got != c.cut {
			t.Errorf("from %s to %s: cut is %t", c.from, c.to, got)
		}
	}
}

func TestOnlyANodeThatFiltersSpeaksForADistributedRouter(t *testing.T) {
	r := router(true, &model.FirewallGroup{ID: "g"}, nil)
	bystander := func() bool { return compile(t, r).Bystander() }
	if bystander() {
		t.Error("the SNAT namespace's node is a bystander")
	}
	if r.HostsSNAT = false; !bystander() {
		t.Error("a node without a floating IP is no bystander")
	}
	r.Interfaces[0].Addresses, r.Interfaces[0].ScopeIPv4, r.Gateway.ScopeIPv4 = r.Interfaces[0].Addresses[:1], "public", "public"
	if warnings := compile(t, r).Warnings; bystander() || !strings.Contains(fmt.Sprint(warnings), "qr-a is in the gateway's address scope") {
		t.Errorf("a node with a way out of its own is a bystander, or lacks a warning: %q", warnings)
	}
}
