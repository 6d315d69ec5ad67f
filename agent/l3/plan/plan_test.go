package plan_test

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l3/ext/metadata"
	"shunt/agent/l3/ext/portforward"
	"shunt/agent/l3/ext/qos"
	"shunt/agent/l3/ext/radvd"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

var update = flag.Bool("update", false, "rewrite the golden files")

var (
	ip     = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func settings() *model.RouterSettings {
	return &model.RouterSettings{
		Metadata: model.MetadataSettings{
			Enabled: true, Port: 9697, Socket: "/var/lib/neutron/metadata_proxy", User: "root", Group: "root",
			ConfigDir: "/var/lib/neutron/ns-metadata-proxy",
			Timeouts: model.ProxyTimeouts{
				Request: 30 * time.Second, Connect: 30 * time.Second, Client: 32 * time.Second, Server: 32 * time.Second, KeepAlive: 30 * time.Second,
			},
		},
		Advertisements: model.AdvertisementSettings{ConfigDir: "/var/lib/neutron/ra", MinInterval: 30 * time.Second, MaxInterval: 100 * time.Second},
		Daemons:        model.DaemonSettings{PIDDir: "/var/lib/neutron/external/pids"},
	}
}

func port(id model.PortID, mode model.RAMode, addresses ...string) model.RouterPort {
	p := model.RouterPort{ID: id, MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, id[0]}, MTU: 1450, AdminUp: true}
	for _, address := range addresses {
		p.Addresses = append(p.Addresses, prefix(address))
		p.Subnets = append(p.Subnets, model.Subnet{Prefix: prefix(address).Masked(), RAMode: mode})
	}
	return p
}

func route(destination, via string) model.Route {
	return model.Route{Destination: prefix(destination), NextHop: ip(via)}
}

func example() *model.Router {
	r := &model.Router{
		ID: "r1", AdminUp: true,
		Interfaces: []model.RouterPort{
			port("a-slaac-0123456789", model.RASLAAC, "10.1.0.1/24", "fd00:1::1/64"),
			port("b-stateless", model.RAStateless, "fd00:2::1/64"),
			port("c-stateful", model.RAStateful, "fd00:3::1/64"),
			port("d-no-mode", model.RANone, "fd00:4::1/64", "::1:1/64"),
			port("e-down", model.RASLAAC, "10.5.0.1/24", "fd00:5::1/64"),
		},
		Gateway: &model.Gateway{
			RouterPort: port("g-uplink", "", "203.0.113.2/24", "2001:db8::2/64"), SNAT: true,
			ExtraSubnets: []netip.Prefix{prefix("198.51.100.0/24")},
			Limits:       model.RateLimits{Egress: model.RateLimit{Kbps: 1000}},
		},
		FloatingIPs: []model.FloatingIP{
			{ID: "f1", Address: ip("203.0.113.10"), FixedIP: ip("10.1.0.5"), Limits: model.RateLimits{Ingress: model.RateLimit{Kbps: 8000, BurstKbits: 100}}},
			{ID: "f2", Address: ip("198.51.100.10"), Forwardings: []model.PortForwarding{
				{ID: "p1", Protocol: model.TCP, ExternalPorts: model.PortRange{Min: 1000, Max: 1009}, InternalPorts: model.PortRange{Min: 2000, Max: 2009}, InternalIP: ip("10.1.0.6")},
				{ID: "p2", Protocol: model.UDP, ExternalPorts: model.PortRange{Min: 50, Max: 59}, InternalPorts: model.PortRange{Min: 53, Max: 53}, InternalIP: ip("10.1.0.6")},
			}},
		},
		Routes: []model.Route{
			route("172.16.0.0/16", "10.1.0.8"), route("172.16.0.0/16", "10.1.0.7"), route("172.17.0.0/16", "198.51.100.1"),
			route("fd00:9::/48", "fd00:2::9"), route("172.18.0.0/16", "10.5.0.9"),
		},
	}
	r.Interfaces[0].Subnets[1].Nameservers = []netip.Addr{ip("10.1.0.2"), ip("fd00::a"), ip("fd00::b"), ip("fd00::c"), ip("fd00::d")}
	r.Interfaces[4].AdminUp = false
	r.Gateway.Subnets[0].Gateway = ip("192.0.2.1")
	return r
}

func compiler(settings *model.RouterSettings) plan.Compiler {
	return plan.Compiler{Settings: settings, Extensions: []plan.Extension{metadata.Share, radvd.Share, portforward.Share, qos.Share}}
}

func compile(t *testing.T, r *model.Router) *plan.Plan {
	t.Helper()
	p, err := compiler(settings()).Compile(r, plan.Facts{IPv6: true})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func describe(p *plan.Plan) string {
	var b strings.Builder
	fmt.Fprintln(&b, "sysctls", p.Sysctls)
	for _, d := range p.Devices {
		fmt.Fprintln(&b, "device", d.Name, d.MAC, "mtu", d.MTU, d.Addresses, "sysctls", d.Sysctls, "ingress", d.Ingress, "egress", d.Egress)
	}
	for _, r := range p.Routes {
		fmt.Fprintln(&b, "route", r.Destination, r.NextHops)
	}
	for _, warning := range p.Warnings {
		fmt.Fprintln(&b, "warning", warning)
	}
	for _, d := range p.Daemons {
		fmt.Fprintf(&b, "daemon %s %q\n%s", d.Service, d.Args, d.Config)
	}
	return b.String()
}

func TestGolden(t *testing.T) {
	for name, ipv6 := range map[string]bool{"testdata/example.golden": true, "testdata/example-without-ipv6.golden": false} {
		p, err := compiler(settings()).Compile(example(), plan.Facts{IPv6: ipv6})
		if err != nil {
			t.Fatal(err)
		}
		compareWithGolden(t, name, describe(p))
	}
}

func compareWithGolden(t *testing.T, name, got string) {
	t.Helper()
	if *update {
		if err := os.WriteFile(name, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(want), got); diff != "" {
		t.Errorf("%s: -want +got:\n%s", name, diff)
	}
}

func TestThePlanDoesNotDependOnOrder(t *testing.T) {
	r := example()
	slices.Reverse(r.Interfaces)
	slices.Reverse(r.FloatingIPs)
	slices.Reverse(r.Routes)
	if diff := cmp.Diff(describe(compile(t, example())), describe(compile(t, r))); diff != "" {
		t.Error(diff)
	}
}

func TestRulesAreSelectiveUnlessTheirExtensionSaysOtherwise(t *testing.T) {
	if compile(t, example()).Selective {
		t.Error("the agent's own extensions keep connections from opening")
	}
	c := compiler(settings())
	c.Extensions = append(c.Extensions, func(plan.Input) (share plan.Share) {
		share.AddRule(model.IPv4, "filter", "FORWARD", "-p tcp -m tcp --dport 25 -j DROP")
		return share
	})
	if p, err := c.Compile(example(), plan.Facts{}); err != nil || !p.Selective {
		t.Errorf("a rule for one port leaves connections to open (%v)", err)
	}
}

func TestAStockProxyCanBeAdopted(t *testing.T) {
	stock, err := os.ReadFile("testdata/stock.haproxy.conf")
	if err != nil {
		t.Fatal(err)
	}
	proxy := compile(t, example()).Daemons[0]
	for _, test := range []struct {
		old, new string
		adopted  bool
	}{
		{"", "", true},
		{"    pidfile", "    nbthread    2\n    pidfile", true},
		{"local0 info", "local0 debug", true},
		{"server          32s", "server          33s", false},
		{"    http-request del-header X-Neutron-Network-ID\n", "", false},
	} {
		if config := strings.Replace(string(stock), test.old, test.new, 1); proxy.Matches(config) != test.adopted {
			t.Errorf("adopted is %t; -stock +ours:\n%s", !test.adopted, cmp.Diff(config, proxy.Config))
		}
	}
}

func TestRefusals(t *testing.T) {
	for want, spoil := range map[string]func(*model.Router){
		"HA router":              func(r *model.Router) { r.HA = true },
		"unreadable":             func(r *model.Router) { *r = model.Router{ID: r.ID, Invalid: errors.New("unreadable")} },
		`router ID "../r1"`:      func(r *model.Router) { r.ID = "../r1" },
		`router ID "r1\n  bind"`: func(r *model.Router) { r.ID = "r1\n  bind" },
		`port ID "a -j DROP"`:    func(r *model.Router) { r.Interfaces[0].ID = "a -j DROP" },
		`port ID "g+"`:           func(r *model.Router) { r.Gateway.ID = "g+" },
		"would share the device": func(r *model.Router) { r.Interfaces[1].ID = "a-slaac-012-other" },
		"MAC address":            func(r *model.Router) { r.Gateway.MAC[0] = 1 },
		"MTU 70000":              func(r *model.Router) { r.Gateway.MTU = 70000 },
		"address 224.0.0.1/24":   func(r *model.Router) { r.Gateway.Addresses[0] = prefix("224.0.0.1/24") },
	} {
		r := example()
		spoil(r)
		if _, err := compiler(settings()).Compile(r, plan.Facts{IPv6: true}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestABadPartIsLeftOutAndNamed(t *testing.T) {
	usual := compile(t, example()).Warnings
	for _, test := range []struct {
		warning string
		failed  model.FloatingIPID
		spoil   func(*model.Router)
	}{
		{"not an IPv4 unicast address", "f1", func(r *model.Router) { r.FloatingIPs[0].Address = ip("fd00::1") }},
		{"its fixed IP", "f1", func(r *model.Router) { r.FloatingIPs[0].FixedIP = ip("fe80::1%a b") }},
		{"already has that address", "f1", func(r *model.Router) { r.FloatingIPs[0].Address = ip("203.0.113.2") }},
		{"has no ports", "f2", func(r *model.Router) { r.FloatingIPs[1].Forwardings[0].Protocol = model.ICMP }},
		{"not a range", "f2", func(r *model.Router) { r.FloatingIPs[1].Forwardings[0].InternalPorts.Max = 1 }},
		{"port forwarding ID", "f2", func(r *model.Router) { r.FloatingIPs[1].Forwardings[0].ID = "x\n-F" }},
		{"connected to that subnet", "", func(r *model.Router) { r.Routes[0] = route("10.1.0.0/24", "10.1.0.8") }},
		{"own address", "", func(r *model.Router) { r.Routes[0].NextHop = ip("10.1.0.1") }},
		{"of one IP version", "", func(r *model.Router) { r.Routes[0].NextHop = ip("fd00:1::9") }},
		{"too small for IPv6", "", func(r *model.Router) { r.Interfaces[2].MTU = 1200 }},
	} {
		r := example()
		test.spoil(r)
		p := compile(t, r)
		added := slices.DeleteFunc(p.Warnings, func(w string) bool { return slices.Contains(usual, w) })
		if len(added) != 1 || !strings.Contains(added[0], test.warning) {
			t.Errorf("warnings %q, want one with %q", added, test.warning)
		}
		for _, id := range []model.FloatingIPID{"f1", "f2"} {
			if status := p.FloatingIPs[id]; (status == model.FloatingIPError) != (id == test.failed) || status == "" {
				t.Errorf("%s: floating IP %s is %q", test.warning, id, status)
			}
		}
	}
}

func TestAnExtraDefaultRouteReplacesTheGateways(t *testing.T) {
	r := example()
	r.Routes = []model.Route{route("0.0.0.0/0", "10.1.0.9")}
	routes := compile(t, r).Routes
	if last := routes[len(routes)-1]; last.Destination.Bits() != 0 || !slices.Equal(last.NextHops, []plan.NextHop{{Device: "qr-a-slaac-012", Via: ip("10.1.0.9")}}) {
		t.Errorf("routes %v", routes)
	}
}

func TestTheConfiguredIPv6GatewayIsAFallback(t *testing.T) {
	s := settings()
	s.IPv6Gateway = ip("fe80::1")
	for own, want := range map[netip.Addr]netip.Addr{{}: s.IPv6Gateway, ip("2001:db8::1"): ip("2001:db8::1")} {
		r := example()
		r.Gateway.Subnets[1].Gateway = own
		p, err := compiler(s).Compile(r, plan.Facts{IPv6: true})
		if err != nil {
			t.Fatal(err)
		}
		i := slices.IndexFunc(p.Routes, func(r plan.Route) bool { return r.Destination == prefix("::/0") })
		if i < 0 || p.Routes[i].NextHops[0].Via != want || p.Devices[len(p.Devices)-1].Sysctls[0].Value != "0" {
			t.Errorf("want a default route via %s and no advertisements accepted:\n%s", want, describe(p))
		}
	}
}

func TestRevoked(t *testing.T) {
	withoutSNAT := example()
	withoutSNAT.Gateway.SNAT = false
	for _, test := range []struct {
		name     string
		router   *model.Router
		protocol model.Protocol
		// ends are source, destination, new source and new destination.
		ends    string
		revoked bool
	}{
		{"to a floating IP", example(), model.TCP, "192.0.2.9:1 203.0.113.10:80 192.0.2.9:1 10.1.0.5:80", false},
		{"to its old VM", example(), model.TCP, "192.0.2.9:1 203.0.113.10:80 192.0.2.9:1 10.1.0.4:80", true},
		{"to it before it had a VM", example(), model.UDP, "192.0.2.9:1 203.0.113.10:80 192.0.2.9:1 203.0.113.10:80", true},
		{"from a floating IP", example(), model.TCP, "10.1.0.5:1 192.0.2.9:80 203.0.113.10:7 192.0.2.9:80", false},
		{"from its old VM", example(), model.TCP, "10.1.0.4:1 192.0.2.9:80 203.0.113.10:1 192.0.2.9:80", true},
		{"to a retired address", example(), model.TCP, "192.0.2.9:1 203.0.113.99:80 192.0.2.9:1 10.1.0.4:80", true},
		{"from a retired address", example(), model.TCP, "10.1.0.4:1 192.0.2.9:80 203.0.113.99:1 192.0.2.9:80", true},
		{"a shifted port", example(), model.TCP, "192.0.2.9:1 198.51.100.10:1003 192.0.2.9:1 10.1.0.6:2003", false},
		{"a port shifted otherwise", example(), model.TCP, "192.0.2.9:1 198.51.100.10:1003 192.0.2.9:1 10.1.0.6:2004", true},
		{"a range to one port", example(), model.UDP, "192.0.2.9:1 198.51.100.10:57 192.0.2.9:1 10.1.0.6:53", false},
		{"a forwarding that is gone", example(), model.UDP, "192.0.2.9:1 198.51.100.10:1003 192.0.2.9:1 10.1.0.6:2003", true},
		{"SNAT", example(), model.TCP, "10.1.0.4:1 192.0.2.9:80 203.0.113.2:7 192.0.2.9:80", false},
		{"SNAT from before the floating IP", example(), model.TCP, "10.1.0.5:1 192.0.2.9:80 203.0.113.2:7 192.0.2.9:80", false},
		{"SNAT that is now off", withoutSNAT, model.TCP, "10.1.0.4:1 192.0.2.9:80 203.0.113.2:7 192.0.2.9:80", true},
		{"hairpin with SNAT off", withoutSNAT, model.TCP, "10.1.0.4:1 203.0.113.10:80 203.0.113.2:7 10.1.0.5:80", false},
		{"east-west", withoutSNAT, model.TCP, "10.1.0.4:1 10.2.0.4:80 10.1.0.4:1 10.2.0.4:80", false},
	} {
		var ends []netip.AddrPort
		for end := range strings.FieldsSeq(test.ends) {
			ends = append(ends, netip.MustParseAddrPort(end))
		}
		revoked := compile(t, test.router).Revoked([]netip.Addr{ip("203.0.113.99")})
		if got := revoked(plan.Connection{Protocol: test.protocol, Source: ends[0], Destination: ends[1], NewSource: ends[2], NewDestination: ends[3]}); got != test.revoked {
			t.Errorf("%s: revoked is %t", test.name, got)
		}
	}
}
