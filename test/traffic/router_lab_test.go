//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// routerTopology has its router on node1. The VMs "near" and "far" have floating IPs.
const routerTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24, "fd00:1::/64"]}
  - {name: green, type: vxlan, vni: 2, subnets: [10.2.0.0/24, "fd00:2::/64"]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24, 198.51.100.0/24, "2001:db8::/64"]}
  - {name: tagged, type: vlan, physical_network: external, vlan: 300, subnets: [192.0.2.0/24]}
security_groups:
  - name: open
    rules:
      - {direction: egress}
      - {direction: ingress}
      - {direction: egress, family: ipv6}
      - {direction: ingress, family: ipv6}
ports:
  - {name: near, network: blue, node: node1, mac: "fa:16:3e:00:01:0a", addresses: [10.1.0.10, "fd00:1::10"], security_groups: [open]}
  - {name: far, network: blue, node: node2, mac: "fa:16:3e:00:01:0b", addresses: [10.1.0.11, "fd00:1::11"], security_groups: [open]}
  - {name: spare, network: blue, node: node1, mac: "fa:16:3e:00:01:0c", addresses: [10.1.0.12, "fd00:1::12"], port_security: false}
  - {name: green1, network: green, node: node1, mac: "fa:16:3e:00:02:0a", addresses: [10.2.0.10, "fd00:2::10"], security_groups: [open]}
  - {name: green2, network: green, node: node2, mac: "fa:16:3e:00:02:0b", addresses: [10.2.0.11, "fd00:2::11"], port_security: false}
  - {name: tagged, network: tagged, node: node2, mac: "fa:16:3e:00:03:01", addresses: [192.0.2.1], port_security: false}
routers:
  - name: r1
    node: node1
    interfaces:
      - {network: blue, addresses: [10.1.0.1, "fd00:1::1"]}
      - {network: green, addresses: [10.2.0.1, "fd00:2::1"]}
    gateway: {network: public, addresses: [203.0.113.2, "2001:db8::2"], next_hops: [203.0.113.1, "2001:db8::1"]}
    floating_ips:
      - {address: 203.0.113.10, fixed_ip: 10.1.0.10}
      - {address: 203.0.113.11, fixed_ip: 10.1.0.11}
`

// routerProbePort is where every VM and the outside answer, by TCP and UDP.
const routerProbePort = 7000

// routerLab is a cluster with routerTopology. Its outside also has the addresses 198.18.0.1 and 2001:db8:ffff::1,
// which only default routes lead to, and routes to the tenant networks.
type routerLab struct {
	cloud
	// original is the topology that each step starts from.
	original []byte
}

func newRouterLab(t *testing.T, options lab.Options) *routerLab {
	t.Helper()
	return newRouterLabWith(t, options, func(*topology.File) {})
}

// newRouterLabWith is newRouterLab for a variant of routerTopology.
func newRouterLabWith(t *testing.T, options lab.Options, vary func(*topology.File)) *routerLab {
	t.Helper()
	file := labtest.Value(topology.Parse("routerTopology", []byte(routerTopology)))(t)
	vary(file)
	text := labtest.Value(file.Marshal())(t)
	// Under emulation, ovs-vswitchd can take longer than the default to make a port.
	options.Config += "\n[ovs]\novsdb_timeout = 60"
	r := &routerLab{cloud{labtest.NewCluster(t, string(text), options)}, text}
	r.Must(r.Outside.AddAddress(lab.GuestNIC, netip.MustParsePrefix("2001:db8::1/64"), netip.MustParsePrefix("198.51.100.1/24")))
	r.Must(r.Outside.AddAddress("lo", netip.MustParsePrefix("198.18.0.1/32"), netip.MustParsePrefix("2001:db8:ffff::1/128")))
	r.Must(r.Outside.AddRoute(netip.MustParsePrefix("10.0.0.0/8"), netip.MustParseAddr("203.0.113.2")))
	r.Must(r.Outside.AddRoute(netip.MustParsePrefix("fd00::/16"), netip.MustParseAddr("2001:db8::2")))
	r.serve("outside", routerProbePort)
	for _, port := range r.Topology.Ports {
		r.serve(port.Name, routerProbePort)
	}
	return r
}

// step runs a part of a test, and then puts the topology back. The parts share the cluster, so a failure ends them all.
func (r *routerLab) step(name string, run func(*routerLab)) {
	r.Helper()
	r.Stage(name, func(sub labtest.Cluster) { run(&routerLab{cloud{sub}, r.original}) })
	if have, _ := r.Topology.Marshal(); string(have) != string(r.original) {
		original, err := topology.Parse("original", r.original)
		r.Must(err)
		r.Must(r.Apply(r.Deadline(), original))
	}
}

// on returns the lab with another node in the place of node1.
func (r *routerLab) on(node string) *routerLab { return &routerLab{cloud{r.On(node)}, r.original} }

func (r *routerLab) router() *topology.Router { return r.Topology.Router("r1") }

// desired returns the router with its ports' IDs and MACs, which the topology derives.
func (r *routerLab) desired() *model.Router { return r.Topology.Desired(r.router()) }

// inside runs a command in the router's namespace, the way that an operator would.
func (r *routerLab) inside(argv ...string) string {
	r.Helper()
	return r.in("qrouter-r1", argv...)
}

func (r *routerLab) in(namespace string, argv ...string) string {
	r.Helper()
	return r.Exec(slices.Concat([]string{"ip", "netns", "exec", namespace}, argv)...)
}

func (r *routerLab) namespace() *lab.Namespace {
	r.Helper()
	ns, err := r.Here.OpenNamespace("qrouter-r1")
	r.Must(err)
	r.Cleanup(ns.Close)
	return ns
}

// restart stops node1's L3 agent, runs meanwhile, and starts the agent again.
func (r *routerLab) restart(meanwhile func()) {
	r.Helper()
	r.Must(r.Here.L3.Stop(r.Deadline()))
	meanwhile()
	r.Must(r.Here.L3.Start(r.Deadline()))
	r.Must(r.Sync(r.Deadline()))
}

func (r *routerLab) serve(name string, port int) (stop func()) {
	r.Helper()
	return r.Serve(r.At(name), name, port, "tcp", "udp")
}

// dial takes "ADDRESS" or "ADDRESS:PORT". It returns once the server has answered.
func (r *routerLab) dial(from, network, to string, limit time.Duration) (*labtest.Probe, error) {
	if addr, err := netip.ParseAddr(to); err == nil {
		to = netip.AddrPortFrom(addr, routerProbePort).String()
	}
	return r.Probe(r.At(from), network, to, limit)
}

// reaches waits until a new connection is answered by the server of that name, and checks the source that it sees.
func (r *routerLab) reaches(from, network, to, server, source string) (conn *labtest.Probe) {
	r.Helper()
	if !strings.Contains(server, ":") {
		server = fmt.Sprint(server, ":", routerProbePort)
	}
	r.Await(func() (err error) {
		if conn, err = r.dial(from, network, to, 2*time.Second); err != nil {
			return fmt.Errorf("%s to %s: %w", from, to, err)
		}
		return nil
	})
	if conn.Server != server || conn.Source.Addr().String() != source {
		r.Fatalf("%s to %s by %s reached %s from %s, want %s from %s", from, to, network, conn.Server, conn.Source, server, source)
	}
	return conn
}

// routerSilence is how long a probe that must not get through is waited for.
const routerSilence = 700 * time.Millisecond

func (r *routerLab) blocked(from, to string) {
	r.Helper()
	if conn, err := r.dial(from, "tcp", to, routerSilence); err == nil {
		r.Fatalf("%s to %s reached %s", from, to, conn.Server)
	}
}

func (r *routerLab) broken(conn *labtest.Probe) {
	r.Helper()
	if err := conn.ExchangeWithin(routerSilence); err == nil {
		r.Fatalf("the connection to %s still reaches %s", conn.RemoteAddr(), conn.Server)
	}
}

func (r *routerLab) alive(conn *labtest.Probe) {
	r.Helper()
	r.Must(conn.ExchangeWithin(30 * time.Second))
}

// everyPathWorks tries one connection of each kind.
func (r *routerLab) everyPathWorks() {
	r.Helper()
	r.reaches("near", "tcp", "10.2.0.11", "green2", "10.1.0.10")
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
}

func (r *routerLab) expectText(what, text string, present bool, parts ...string) {
	r.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) != present {
			r.Fatalf("%s: want %q present: %t, in:\n%s", what, part, present, text)
		}
	}
}
