package plan_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l3/ext/cthelper"
	"shunt/agent/l3/ext/firewalllog"
	"shunt/agent/l3/ext/ndpproxy"
	"shunt/agent/l3/ext/snatlog"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

func compileServices(t *testing.T, r *model.Router, facts plan.Facts) *plan.Plan {
	t.Helper()
	facts.IPv6, facts.Link.Subnet = true, prefix("169.254.64.0/31")
	c := plan.Compiler{Settings: settings(), Extensions: []plan.Extension{cthelper.Share, ndpproxy.Share, snatlog.Share, firewalllog.Share}}
	p, err := c.Compile(r, facts)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func expectChain(t *testing.T, ns *plan.Namespace, family model.Family, table, chain string, want ...string) {
	t.Helper()
	if diff := cmp.Diff(want, ns.IPTables[family][table].Rules(plan.Owner.Prefix+chain)); diff != "" {
		t.Errorf("%s IPv%d %s %s -want +got:\n%s", ns.Name, family, table, chain, diff)
	}
}

func packet(protocol model.Protocol, from, to string) policy.Packet {
	return policy.Packet{Protocol: protocol, Source: netip.MustParseAddrPort(from), Destination: netip.MustParseAddrPort(to)}
}

func opens(ns *plan.Namespace, device string, leaving bool, from, to string) bool {
	rules, filtered := ns.Policy.RulesAt(device, leaving)
	return !filtered || rules.Evaluate(packet(model.TCP, from, to), nil).Action == policy.Allow
}

func helper(id, name string, port uint16) model.ConntrackHelper {
	return model.ConntrackHelper{ID: id, HelperModule: model.HelperModule{Name: name, Protocol: model.TCP}, Port: port}
}

// distribute gives the router its SNAT namespace and an agent gateway.
func distribute(r *model.Router) *model.Router {
	r.Distributed, r.HostsSNAT, r.FloatingIPs = true, true, nil
	r.SNATPorts = []model.RouterPort{port("s-snat", "", "10.1.0.254/24", "fd00:1::fe/64")}
	r.AgentGateway = &model.Gateway{RouterPort: port("f-agent", "", "203.0.113.3/24")}
	r.AgentGateway.Network = "public"
	return r
}

func TestConntrackHelpers(t *testing.T) {
	r := example()
	r.Services.Helpers = []model.ConntrackHelper{
		helper("b1234567-89", "irc", 6667), helper("a1234567-89", "ftp", 21), helper("c", "h323", 1720),
		helper("d", "ftp\n-A INPUT -j DROP", 22), helper("e", "-x", 23), helper("f g", "ftp", 24),
	}
	p := compileServices(t, r, plan.Facts{MissingHelpers: map[plan.HelperUse]bool{
		{r.Services.Helpers[0].HelperModule, model.IPv6}: true, {r.Services.Helpers[2].HelperModule, model.IPv4}: true,
	}})
	expectChain(t, &p.Namespace, model.IPv4, "raw", "PREROUTING", "-j neutron-l3-agent-cth")
	expectChain(t, &p.Namespace, model.IPv4, "raw", "cth", "-j neutron-l3-agent-cth-a123456", "-j neutron-l3-agent-cth-b123456")
	expectChain(t, &p.Namespace, model.IPv6, "raw", "cth", "-j neutron-l3-agent-cth-a123456")
	expectChain(t, &p.Namespace, model.IPv6, "raw", "cth-a123456", "-p tcp -m tcp --dport 21 -j CT --helper ftp")
	if got := strings.Count(fmt.Sprint(p.Warnings), "conntrack helper \""); got != 4 {
		t.Errorf("%d helpers are left out, want 4: %q", got, p.Warnings)
	}
	excludes := func(from, to string) bool { return p.Policy.Excludes(packet(model.TCP, from, to)) }
	if !excludes("10.1.0.5:999", "192.0.2.1:21") || !excludes("[2001:db8::1]:21", "[fd00:1::5]:999") || excludes("10.1.0.5:999", "192.0.2.1:22") {
		t.Errorf("the fast path leaves out %+v", p.Policy.Excluded)
	}
	if !p.Selective || !p.Verdict.Granted() {
		t.Errorf("selective: %t, verdict: %+v", p.Selective, p.Verdict)
	}

	r.Services.Helpers = []model.ConntrackHelper{helper("a", "sip", 5060), helper("b", "ftp", 21)}
	p = compileServices(t, distribute(r), plan.Facts{})
	expectChain(t, &p.Namespace, model.IPv4, "raw", "PREROUTING")
	expectChain(t, p.SNAT, model.IPv4, "raw", "PREROUTING", "-j neutron-l3-agent-cth")
	if p.Verdict.Granted() {
		t.Error("a router with the helper of SIP is accelerated")
	}
}

func publishedBy(ns *plan.Namespace) (all []netip.Addr) {
	for _, device := range ns.Devices {
		all = append(all, device.Published...)
	}
	return all
}

func TestNDPProxy(t *testing.T) {
	r := example()
	r.Interfaces = r.Interfaces[:2]
	r.Interfaces[1].ScopeIPv6 = "other"
	r.Services.NDPProxy = true
	for _, address := range []string{"fd00:1::5", "fd00:2::5", "fd00:1::6%a b", "10.1.0.5"} {
		r.Services.Published = append(r.Services.Published, model.PublishedAddress{Address: ip(address)})
	}
	const gateway = "qg-g-uplink"
	p := compileServices(t, r, plan.Facts{})
	expectChain(t, &p.Namespace, model.IPv6, "filter", "NDP", "-d fd00:1::5/128 -i qg-g-uplink -j ACCEPT", "-i qg-g-uplink -j DROP")
	expectChain(t, &p.Namespace, model.IPv6, "filter", "FORWARD", "-j neutron-l3-agent-scope", "-d fd00:1::/64 -i qg-g-uplink -j neutron-l3-agent-NDP")
	if got := publishedBy(&p.Namespace); !slices.Equal(got, []netip.Addr{ip("fd00:1::5")}) || strings.Count(fmt.Sprint(p.Warnings), "NDP proxy") != 3 {
		t.Errorf("%v are published, with the warnings %q", got, p.Warnings)
	}
	for inside, want := range map[string]bool{"[fd00:1::5]:1": true, "[fd00:1::6]:1": false} {
		const outside = "[2001:db8::1]:1"
		if in, out := opens(&p.Namespace, gateway, false, outside, inside), opens(&p.Namespace, gateway, true, inside, outside); in != want || out != want {
			t.Errorf("connections of %s open inwards: %t, and outwards: %t", inside, in, out)
		}
	}

	r.HA, r.VRRP = true, &model.VRRP{ID: 1, Port: port("h-ha", "", "169.254.192.1/18")}
	for _, primary := range []bool{false, true} {
		if got := publishedBy(&compileServices(t, r, plan.Facts{Primary: primary}).Namespace); (len(got) == 1) != primary {
			t.Errorf("a node that is primary: %t answers for %v", primary, got)
		}
	}

	r.HA, r.VRRP = false, nil
	r.Services.Published = []model.PublishedAddress{{Address: ip("fd00:1::5"), Local: true}, {Address: ip("fd00:1::6")}}
	p = compileServices(t, distribute(r), plan.Facts{})
	if got := fmt.Sprint(publishedBy(&p.Namespace), publishedBy(p.Floating), publishedBy(p.SNAT)); got != "[] [fd00:1::5] [fd00:1::6]" {
		t.Errorf("the router's, the floating and the SNAT namespace answer for %s", got)
	}
	expectChain(t, p.SNAT, model.IPv6, "filter", "NDP", "-d fd00:1::6/128 -i qg-g-uplink -j ACCEPT", "-i qg-g-uplink -j DROP")
}

const logTarget = "-m limit --limit 200/sec --limit-burst 100 -j NFLOG --nflog-prefix %s --nflog-group 21"

func TestSNATLog(t *testing.T) {
	r := example()
	r.Gateway.ScopeIPv4, r.Services.SNATLogs = "public", []model.Log{{ID: "audit", Accepted: true}}
	p := compileServices(t, r, plan.Facts{})
	expectChain(t, &p.Namespace, model.IPv4, "nat", "snat-log", "! -s 203.0.113.2/32 "+fmt.Sprintf(logTarget, "snat"))
	// Floating IPs and what is exempt from SNAT have left the chain by then.
	if rules := p.IPTables[model.IPv4]["nat"].Rules("neutron-l3-agent-snat"); !strings.HasSuffix(rules[1], "ACCEPT") ||
		rules[2] != "-o qg-g-uplink -j neutron-l3-agent-snat-log" || !strings.Contains(rules[3], "-j SNAT") {
		t.Errorf("the chain snat is %q", rules)
	}
	if opens(&p.Namespace, "qg-g-uplink", true, "10.1.0.77:1", "192.0.2.1:1") || !opens(&p.Namespace, "qg-g-uplink", true, "10.1.0.5:1", "192.0.2.1:1") {
		t.Errorf("only a floating IP's connections may open outwards: %+v", p.Policy)
	}
	if p = compileServices(t, distribute(r), plan.Facts{}); len(p.Logged) != 0 || len(p.SNAT.Logged) != 1 {
		t.Errorf("the router namespace logs %v, and the SNAT namespace %v", p.Logged, p.SNAT.Logged)
	}
	r.Gateway.SNAT = false
	if p = compileServices(t, r, plan.Facts{}); len(p.SNAT.Logged) != 0 {
		t.Errorf("without SNAT, the router logs %v", p.SNAT.Logged)
	}
}

func TestFirewallLog(t *testing.T) {
	r := example()
	r.Interfaces[1].Firewall, r.Interfaces[2].Firewall = &model.FirewallGroup{ID: "one", Project: "p"}, &model.FirewallGroup{ID: "two", Project: "q"}
	r.AttachFirewallLogs([]model.FirewallLog{
		{Log: model.Log{ID: "project", Project: "p", Accepted: true, Dropped: true}},
		{Log: model.Log{ID: "group", Dropped: true}, Firewall: "two"},
		{Log: model.Log{ID: "port", Dropped: true}, Port: "b-stateless"},
		{Log: model.Log{ID: "unfiltered", Dropped: true}, Port: r.Interfaces[0].ID},
	})
	p := compileServices(t, r, plan.Facts{})
	got := map[string]string{}
	for prefix, point := range p.Logged {
		for _, log := range point.Logs {
			got[prefix] += string(log.ID) + " "
		}
	}
	want := map[string]string{"accept-qr-b-stateless": "project ", "drop-qr-b-stateless": "port project ", "drop-qr-c-stateful": "group "}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
	target := fmt.Sprintf(logTarget, "accept-qr-b-stateless")
	expectChain(t, &p.Namespace, model.IPv6, "filter", "accepted", "-i qr-b-stateless "+target, "-o qr-b-stateless "+target)
	for _, leaving := range []bool{false, true} {
		if opens(&p.Namespace, "qr-b-stateless", leaving, "10.1.0.5:1", "192.0.2.1:1") || !opens(&p.Namespace, "qr-c-stateful", leaving, "10.1.0.5:1", "192.0.2.1:1") {
			t.Errorf("only a log of accepted connections keeps them from opening: %+v", p.Policy)
		}
	}
}

func TestSNATPortHasTheLogsOfAllItsInterfaces(t *testing.T) {
	r, group := example(), &model.FirewallGroup{ID: "one"}
	r.Interfaces = []model.RouterPort{port("four", "", "10.1.0.1/24"), port("six", "", "fd00:1::1/64")}
	distribute(r).AttachFirewalls(map[model.PortID]*model.FirewallGroup{"four": group, "six": group})
	r.AttachFirewallLogs([]model.FirewallLog{
		{Log: model.Log{ID: "a", Accepted: true}, Port: "four"}, {Log: model.Log{ID: "b", Dropped: true}, Port: "six"},
		{Log: model.Log{ID: "c", Dropped: true}, Firewall: "one"},
	})
	logged := compileServices(t, r, plan.Facts{}).SNAT.Logged
	if len(logged["accept-sg-s-snat"].Logs) != 1 || len(logged["drop-sg-s-snat"].Logs) != 2 {
		t.Errorf("the SNAT namespace logs %+v", logged)
	}
}

func TestProxyIsLeftAloneWithoutItsExtension(t *testing.T) {
	for _, on := range []bool{false, true} {
		c := plan.Compiler{Settings: settings()}
		c.Settings.Extensions.NDPProxy = on
		p, err := c.Compile(example(), plan.Facts{IPv6: true})
		if err != nil || strings.Contains(fmt.Sprint(p.Devices), "proxy_ndp") != on {
			t.Errorf("with the extension: %t, the devices are %v (%v)", on, p.Devices, err)
		}
	}
}
