package plan_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

func haSettings() *model.RouterSettings {
	s := settings()
	s.HA = model.HASettings{ConfigDir: "/var/lib/neutron/ha_confs", AdvertInterval: 2 * time.Second, NoTrack: true}
	return s
}

func withVRRP(r *model.Router) *model.Router {
	r.HA, r.VRRP = true, &model.VRRP{Port: port("7840194a-0000", "", "169.254.195.37/18"), Wired: true, ID: 202}
	return r
}

func mac(last byte) model.MAC { return model.MAC{0xfa, 0x16, 0x3e, 0, 1, last} }

// distributed has a subnet with IPv6, and one in the external network's scope.
func distributed() *model.Router {
	r := example()
	r.Distributed, r.HostsSNAT = true, true
	r.Interfaces = []model.RouterPort{r.Interfaces[0], port("b-routable", "", "10.2.0.1/24")}
	r.SNATPorts = []model.RouterPort{port("s-a", "", "10.1.0.254/24", "fd00:1::fe/64"), port("t-b", "", "10.2.0.254/24")}
	for i, network := range []model.NetworkID{"a", "b"} {
		r.Interfaces[i].Network, r.SNATPorts[i].Network = network, network
	}
	r.Interfaces[1].ScopeIPv4, r.Gateway.ScopeIPv4 = "routable", "routable"
	r.Interfaces[0].Neighbours = []model.Neighbour{
		{Address: ip("fd00:1::5"), MAC: mac(5)}, {Address: ip("10.1.0.5"), MAC: mac(5)},
		// A tenant can give a port each of these as an address pair.
		{Address: ip("10.1.0.254"), MAC: mac(6)}, {Address: ip("10.1.0.1"), MAC: mac(6)}, {Address: ip("224.0.0.18"), MAC: mac(6)},
		{Address: ip("10.1.0.9"), MAC: model.MAC{1, 0, 0x5e, 0, 0, 1}},
	}
	r.AgentGateway = &model.Gateway{RouterPort: port("f-agent", "", "203.0.113.101/24"), ExtraSubnets: r.Gateway.ExtraSubnets}
	r.AgentGateway.Network, r.AgentGateway.Subnets[0].Gateway = "public", ip("192.0.2.1")
	r.FloatingIPs[1].Placement = model.PlacedCentrally
	r.FloatingIPs = append(r.FloatingIPs, model.FloatingIP{ID: "f3", Address: ip("203.0.113.11"), FixedIP: ip("10.1.0.6"), Placement: model.PlacedAhead})
	r.Routes = r.Routes[:3]
	return r
}

func withoutExternal() *model.Router {
	r := distributed()
	r.HostsSNAT, r.AgentGateway = false, nil
	return r
}

func facts(connected, running, primary bool) plan.Facts {
	return plan.Facts{
		IPv6: true, Connected: connected, Running: running, Primary: primary, Link: plan.Link{Subnet: prefix("169.254.88.134/31")},
		Priorities: map[netip.Addr]int{ip("203.0.113.10"): 38070, ip("203.0.113.11"): 38071},
	}
}

func describeNamespaces(p *plan.Plan) string {
	var b strings.Builder
	line := func(name string, value any) {
		if text := fmt.Sprint(value); text != "[]" && text != "map[]" && text != "" {
			fmt.Fprintf(&b, "%s %s\n", name, strings.TrimSpace(text))
		}
	}
	for _, ns := range p.Namespaces() {
		line("== namespace", ns.Name)
		line("sysctls", ns.Sysctls)
		for _, d := range ns.Devices {
			line("device", fmt.Sprint(d.Name, " ", d.MAC, " mtu ", d.MTU))
			line("    addresses", d.Addresses)
			line("    virtual", d.Virtual)
			line("    proxied", d.Proxied)
			line("    neighbours", d.Neighbours)
			line("    sysctls", d.Sysctls)
			line("    ingress", d.Ingress)
			line("    egress", d.Egress)
		}
		for _, route := range ns.Routes {
			line("route", route)
		}
		for _, rule := range ns.Rules {
			line("rule", rule)
		}
		for _, daemon := range ns.Daemons {
			if daemon.Config != "" {
				line("daemon", daemon.Service)
			}
		}
		if e := ns.VRRP; e != nil {
			line("state", e.State)
			line("health check\n", e.HealthCheck)
			for _, daemon := range []model.Daemon{e.Keepalived, e.Conntrackd} {
				if daemon.Config != "" {
					fmt.Fprintf(&b, "daemon %s %q\n%s", daemon.Service, daemon.Args, daemon.Config)
				}
			}
		}
	}
	for _, warning := range p.Warnings {
		line("warning", warning)
	}
	return b.String()
}

func TestGoldenKinds(t *testing.T) {
	everything := haSettings()
	everything.HA.AuthType, everything.HA.AuthPassword, everything.HA.HealthCheckInterval = "PASS", "secret", 5*time.Second
	everything.HA.Conntrackd = model.ConntrackdSettings{
		Enabled: true, HashSize: 1, HashLimit: 2, UnixBacklog: 3, EventBuffer: 4, MaxEventBuffer: 5, SendBuffer: 6, ReceiveBuffer: 7,
		Multicast: ip("225.0.0.50"), BasePort: 3780,
	}
	for name, test := range map[string]struct {
		router   *model.Router
		settings *model.RouterSettings
		facts    plan.Facts
	}{
		"distributed":             {distributed(), settings(), facts(false, false, false)},
		"distributed-no-external": {withoutExternal(), settings(), facts(false, false, false)},
		"distributed-backup":      {withVRRP(distributed()), haSettings(), facts(true, true, false)},
		"primary":                 {withVRRP(example()), everything, facts(true, true, true)},
		"unwired":                 {withVRRP(example()), everything, facts(false, false, false)},
	} {
		p, err := compiler(test.settings).Compile(test.router, test.facts)
		if err != nil {
			t.Fatal(err)
		}
		compareWithGolden(t, "testdata/"+name+".golden", describeNamespaces(p))
	}
}

func TestAStockKeepalivedCanBeAdopted(t *testing.T) {
	r := withVRRP(&model.Router{
		ID: "r1", Interfaces: []model.RouterPort{port("8e2338a7-3b00", "", "10.3.0.1/24")},
		Gateway:     &model.Gateway{RouterPort: port("da018241-5e00", "", "203.0.113.83/24")},
		FloatingIPs: []model.FloatingIP{{ID: "f", Address: ip("203.0.113.251"), FixedIP: ip("10.3.0.9")}},
	})
	r.Interfaces[0].MAC, r.Gateway.MAC = model.MAC{0xfa, 0x16, 0x3e, 0xd6, 0xfb, 0x63}, model.MAC{0xfa, 0x16, 0x3e, 0xfe, 0x72, 0x0c}
	r.Gateway.Subnets[0].Gateway = ip("203.0.113.1")
	zed, err := os.ReadFile("testdata/stock.keepalived.conf")
	if err != nil {
		t.Fatal(err)
	}
	const defaultRoute = "203.0.113.1 dev qg-da018241-5e no_track"
	for _, stock := range []string{string(zed), strings.Replace(string(zed), defaultRoute, defaultRoute+" protocol static", 1)} {
		running := facts(true, true, true)
		running.UnmarkedRoutes = plan.HasUnmarkedRoutes(stock)
		p, err := compiler(haSettings()).Compile(r, running)
		if err != nil {
			t.Fatal(err)
		}
		daemon := p.HA().Keepalived
		if !daemon.Matches(stock) {
			t.Errorf("-stock +ours:\n%s", cmp.Diff(stock, daemon.Config))
		}
		if daemon.Matches(strings.Replace(stock, "203.0.113.251", "203.0.113.252", 1)) {
			t.Error("a configuration with another address is taken for the same")
		}
	}
}

func TestANodeJoinsVRRPOnlyOnceItsPortIsWired(t *testing.T) {
	for _, test := range []struct{ wired, connected, running, waits bool }{
		{false, false, false, true}, {true, false, false, true}, {false, true, false, true},
		{true, true, false, false}, {false, false, true, false},
	} {
		r := withVRRP(example())
		r.VRRP.Wired = test.wired
		p, err := compiler(haSettings()).Compile(r, facts(test.connected, test.running, false))
		if err != nil || p.HA().Waiting() != test.waits {
			t.Errorf("%+v: got %+v, %v", test, p.HA(), err)
		}
	}
}

func TestTheVirtualAddressAvoidsTheHANetwork(t *testing.T) {
	for subnet, want := range map[string]string{
		"169.254.195.37/18": "169.254.0.5/24", "169.254.0.9/23": "169.254.2.5/24", "169.254.0.9/18": "169.254.128.5/24",
		"169.254.0.9/16": "invalid Prefix",
	} {
		if got := plan.VirtualAddress(&model.VRRP{Port: port("h", "", subnet), ID: 5}); got.String() != want {
			t.Errorf("with %s it is %s, want %s", subnet, got, want)
		}
	}
}

func TestTablesHaveTheStockAgentsNumbers(t *testing.T) {
	for address, want := range map[string]plan.Table{"10.4.0.1/24": 168034305, "169.254.88.135/31": 2852018311, "fd00:1::1/64": 489830067} {
		if got := plan.TableOf(prefix(address)); got != want {
			t.Errorf("%s has table %d, want %d", address, got, want)
		}
	}
}

func TestRefusalsOfOtherKinds(t *testing.T) {
	for want, spoil := range map[string]func(*model.Router, *model.HASettings){
		"no virtual router ID": func(r *model.Router, _ *model.HASettings) { r.VRRP.ID = 0 },
		"no IPv4 address":      func(r *model.Router, _ *model.HASettings) { r.VRRP.Port.Addresses = nil },
		`port ID "h }"`:        func(r *model.Router, _ *model.HASettings) { r.VRRP.Port.ID = "h }" },
		`port ID "s+"`:         func(r *model.Router, _ *model.HASettings) { r.SNATPorts[0].ID = "s+" },
		`network ID "../n"`:    func(r *model.Router, _ *model.HASettings) { r.AgentGateway.Network = "../n" },
		"control character":    func(_ *model.Router, s *model.HASettings) { s.AuthPassword = "a\n}" },
		"shorten ha_confs_path": func(_ *model.Router, s *model.HASettings) {
			s.Conntrackd.Enabled, s.ConfigDir = true, strings.Repeat("/a", 50)
		},
	} {
		r, s := withVRRP(distributed()), haSettings()
		spoil(r, &s.HA)
		if _, err := compiler(s).Compile(r, facts(true, true, true)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestALinkKeepsItsMACs(t *testing.T) {
	r, known := distributed(), facts(false, false, false)
	r.Interfaces = r.Interfaces[1:]
	known.Link.LocalMAC, known.Link.FloatingMAC = mac(1), mac(2)
	p, err := compiler(settings()).Compile(r, known)
	if err != nil {
		t.Fatal(err)
	}
	near, far := p.Devices[1], p.Floating.Devices[1]
	if near.MAC != mac(1) || far.Neighbours[0].MAC != mac(1) || far.MAC != mac(2) || near.Neighbours[0].MAC != mac(2) ||
		!slices.ContainsFunc(p.Routes, func(r plan.Route) bool { return r.NextHops[0].Via == mac(2).LinkLocal() }) {
		t.Error(describeNamespaces(p))
	}
}
