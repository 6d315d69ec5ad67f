package topology

import (
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"shunt/agent/model"
)

const routedTopology = `
nodes:
  - {name: n1, tunnel_address: 10.91.0.1}
  - {name: n2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24, "fd00:1::/64"], address_scope: inner}
  - {name: green, type: vxlan, vni: 2, subnets: [10.1.0.0/16]}
  - {name: public, type: flat, physical_network: physnet1, subnets: [203.0.113.0/24, 198.51.100.0/24]}
ports:
  - {name: vm, network: blue, node: n2, mac: "fa:16:3e:00:00:01", addresses: [10.1.0.5]}
routers:
  - name: r1
    node: n1
    interfaces:
      - {network: blue, addresses: [10.1.0.1, "fd00:1::1"], ra_mode: slaac, nameservers: ["fd00::53"]}
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1], rate_limits: {egress: {kbps: 500}}}
    floating_ips:
      - {address: 203.0.113.10, fixed_ip: 10.1.0.5}
      - address: 198.51.100.10
        port_forwardings:
          - {protocol: tcp, external_ports: 1000-1009, fixed_ip: 10.1.0.6, internal_ports: 2000-2009}
          - {protocol: udp, external_ports: 1005, fixed_ip: 10.1.0.6}
    routes:
      - {destination: 172.16.0.0/16, next_hop: 10.1.0.9}
`

func parseRouted(t *testing.T) *File {
	t.Helper()
	file, err := Parse("routed", []byte(routedTopology))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestRouterReachesBothAgents(t *testing.T) {
	file := parseRouted(t)
	router := file.Desired(file.Router("r1"))
	port, gateway := router.Interfaces[0], router.Gateway
	if port.MTU != 1450 || port.Addresses[1].String() != "fd00:1::1/64" || port.Subnets[0].RAMode != "" || port.Subnets[1].RAMode != model.RASLAAC {
		t.Errorf("interface %+v", port)
	}
	if !gateway.SNAT || gateway.Subnets[0].Gateway.String() != "203.0.113.1" || gateway.Limits.Egress.Kbps != 500 ||
		!slices.Equal(gateway.ExtraSubnets, []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}) {
		t.Errorf("gateway %+v", gateway)
	}
	if floating := router.FloatingIPs; floating[0].FixedScope != "inner" || floating[1].Forwardings[1].InternalPorts.Max != 1005 {
		t.Errorf("floating IPs %+v", floating)
	}
	here, there := file.switchState(model.SwitchSettings{Host: "n1"}), file.switchState(model.SwitchSettings{Host: "n2"})
	for _, leg := range []model.RouterPort{port, gateway.RouterPort} {
		if got := here.ports[leg.ID]; got == nil || got.MAC != leg.MAC || got.Filtered() || !got.AdminUp || there.ports[leg.ID] != nil {
			t.Errorf("the L2 agent on the router's node gets %+v for %+v", got, leg)
		}
	}
	if remotes := there.forwarding["blue"].Remotes; len(remotes) != 1 || remotes[0].MAC != port.MAC {
		t.Errorf("the other node knows of %+v", remotes)
	}
}

func TestRouterSurvivesMarshal(t *testing.T) {
	file := parseRouted(t)
	text, err := file.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	if again, err := Parse("again", text); err != nil || !reflect.DeepEqual(file, again) {
		t.Errorf("read back differently (%v):\n%s", err, text)
	}
}

func TestBadRouters(t *testing.T) {
	for _, test := range []struct{ old, replacement, want string }{
		{"    node: n1", "    node: n9", `routed:13: routers[0].node: nodes has no entry called "n9"`},
		{"name: r1", "name: " + strings.Repeat("r", 65), "longer than 64"},
		{"[10.1.0.1,", "[10.1.0.5,", "10.1.0.5 is already used on line 10"},
		{"[10.1.0.1,", "[10.9.0.1,", "is in no subnet of network blue"},
		{"    gateway:", "      - {network: green, addresses: [10.1.9.1]}\n    gateway:", "overlaps 10.1.0.0/24"},
		{"    gateway:", "      - {network: blue, addresses: [10.1.0.2]}\n    gateway:", "network blue is already used"},
		{"    gateway:", "    # gateway:", "floating_ips: need a gateway"},
		{"slaac", "dhcp", "must be slaac"},
		{"[203.0.113.1]", `["2001:db8::1"]`, "needs an IPv6 address"},
		{"[203.0.113.1]", "[203.0.113.1, 203.0.113.3]", "is the second for IPv4"},
		{"kbps: 500", "burst_kbits: 500", "kbps: must be given"},
		{"address: 203.0.113.10", "address: 203.0.113.2", "already used"},
		{", fixed_ip: 10.1.0.5", "", "needs either fixed_ip or port_forwardings"},
		{"fixed_ip: 10.1.0.5", "fixed_ip: 10.7.0.5", "no subnet that the router has an interface on"},
		{"protocol: udp", "protocol: tcp", "overlap those of an earlier"},
		{"protocol: udp", "protocol: icmp", "must be tcp, udp or sctp"},
		{"2000-2009", "2000-2004", "as many as external_ports"},
		{"next_hop: 10.1.0.9", "next_hop: 10.8.0.9", "no subnet that the router is on"},
		{"destination: 172.16.0.0/16", "destination: 10.1.0.0/24", "needs no route"},
	} {
		_, err := Parse("routed", []byte(strings.Replace(routedTopology, test.old, test.replacement, 1)))
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("with %q: got %v, want an error with %q", test.replacement, err, test.want)
		}
	}
}

func TestRouterSourceFollowsTheFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "topology.yaml")
	write := func(text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write(routedTopology)
	reloads, notices := make(chan os.Signal), make(chan model.RouterNotice)
	source, err := NewRouterSource(path, "n1", reloads, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = source.Run(t.Context(), notices) }()
	expect := func(revision uint64, routers int) {
		t.Helper()
		notice := <-notices
		ids, _ := source.RouterIDs(t.Context())
		found, _ := source.Routers(t.Context(), []model.RouterID{"r1", "unknown"})
		if notice.Revision != revision || notice.FullSync != (revision > 1) || len(ids) != routers || len(found) != routers {
			t.Fatalf("notice %+v with routers %q, want revision %d with %d", notice, ids, revision, routers)
		}
	}
	expect(1, 1)
	write(strings.Replace(routedTopology, "    node: n1", "    node: n2", 1))
	reloads <- syscall.SIGHUP
	expect(2, 0)
}

func TestAReloadNamesOnlyTheChangedRouters(t *testing.T) {
	type routers = map[model.RouterID]*model.Router
	old := routers{"a": {ID: "a"}, "b": {ID: "b"}}
	for _, test := range []struct {
		now     routers
		changed []model.RouterID
	}{
		{routers{"a": {ID: "a"}, "b": {ID: "b", AdminUp: true}, "c": {ID: "c"}}, []model.RouterID{"b", "c"}},
		{routers{"a": {ID: "a"}, "b": {ID: "b"}}, nil},
		{routers{"b": {ID: "b", AdminUp: true}}, nil},
	} {
		if notice := noticeOf(old, test.now); !slices.Equal(notice.Changed, test.changed) || notice.FullSync != (test.changed == nil) {
			t.Errorf("got %+v, want %q or else a full sync", notice, test.changed)
		}
	}
}
