//go:build e2e && !guest

package traffic_test

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// TestRouterHasNoHistory changes a router, and compares each result with the same router built from nothing.
func TestRouterHasNoHistory(t *testing.T) {
	t.Parallel()
	options := lab.Options{L2Population: true, Config: "[DEFAULT]\nha_vrrp_health_check_interval = 30\n" + haConfig}
	r := newRouterLabWith(t, options, func(file *topology.File) {
		addFloatingGateways(file)
		file.Networks = append(file.Networks, topology.Network{Name: "election", Type: "vxlan", VNI: 9})
	})
	routes := func() {
		r.addRoute("172.16.0.0/24", "10.1.0.12")
		r.addRoute("172.16.0.0/24", "10.2.0.11")
		r.addRoute("172.17.0.0/24", "198.51.100.1")
		r.addRoute("fd00:99::/64", "fd00:1::12")
		r.addRoute("fd00:99::/64", "fd00:2::11")
	}
	for _, change := range []struct {
		name string
		edit func(*topology.Router)
	}{
		{"it gains routes and forwardings", func(*topology.Router) { routes(); r.forwardPorts() }},
		{"it becomes distributed, with an address pair", func(router *topology.Router) {
			router.Distributed = true
			r.Topology.Port("far").AddressPairs = []topology.AddressPair{{Address: topology.Prefix{Prefix: netip.MustParsePrefix("10.1.0.99/32")}}}
		}},
		{"it loses the pair, a floating IP and next hops", func(router *topology.Router) {
			r.Topology.Port("far").AddressPairs = nil
			router.FloatingIPs, router.Routes = router.FloatingIPs[1:], router.Routes[1:4]
		}},
		{"its gateway changes its address", func(router *topology.Router) { router.Gateway.Addresses[0] = netip.MustParseAddr("203.0.113.3") }},
		{"it becomes centralized", func(router *topology.Router) { router.Distributed = false }},
		{"it loses its gateway and an interface", func(router *topology.Router) {
			router.Gateway, router.FloatingIPs, router.Routes, router.Interfaces = nil, nil, nil, router.Interfaces[:1]
		}},
	} {
		change.edit(r.router())
		r.Reapply()
		r.expectFresh(change.name)
	}

	original, err := topology.Parse("original", r.original)
	r.Must(err)
	r.Must(r.Apply(r.Deadline(), original))
	routes()
	r.router().Node, r.router().HA = "", electedOnTwoNodes(1)
	r.Reapply()
	primary, _ := r.elected()
	primary.passwordIsHidden()

	r.Must(primary.Here.WriteFile(haFiles+"r1/ha_check_script_9.sh", "# For an earlier virtual router ID.\n"))
	r.router().Routes = r.router().Routes[1:]
	r.Reapply()
	r.expectText("the HA files", primary.Exec("ls", haFiles+"r1"), false, "ha_check_script_9.sh")

	primary.restart(func() {
		primary.Exec("sh", "-c", "kill -9 "+strings.Join(strings.Fields(primary.keepalived("r1")), " "))
		r.router().Node, r.router().HA, r.router().Routes = primary.Here.Name, nil, nil
		r.Reapply()
	})
	primary.expectFresh("it is no longer HA, and its keepalived was killed")
}

// passwordIsHidden also starts from the mode that the stock agent gives the file.
func (r *routerLab) passwordIsHidden() {
	exposed := func(when string) {
		if files := r.Exec("find", lab.StateDir, "-type", "f", "-perm", "/077", "-exec", "grep", "-l", "auth_pass secret", "{}", ";"); files != "" {
			r.Errorf("%s, others can read the password in %s", when, files)
		}
	}
	const config = haFiles + "r1/keepalived.conf"
	r.expectText("keepalived.conf", r.Exec("cat", config), true, "auth_pass secret")
	exposed("in a new router")
	before := r.keepalived("r1")
	r.restart(func() { r.Exec("chmod", "644", config) })
	exposed("in an adopted router")
	if after := r.keepalived("r1"); after != before {
		r.Errorf("keepalived was %s, and is %s", before, after)
	}
}

func (r *routerLab) expectFresh(after string) {
	r.Helper()
	changed, routers := r.routerState(), r.Topology.Routers
	r.Topology.Routers = nil
	r.Reapply()
	r.expectNamespaces()
	r.Topology.Routers = routers
	r.Reapply()
	if diff := cmp.Diff(r.routerState(), changed); diff != "" {
		r.Errorf("%s: -fresh +changed:\n%s", after, diff)
	}
}

// incidental matches what may differ between equal routers: counters, device indexes, and the priority that a floating
// IP's rule was allocated.
var incidental = regexp.MustCompile(`\[\d+:\d+\]|@if\d+|\b327\d\d:`)

// routerState returns what the node holds of its routers. Where order counts, lines are numbered.
func (r *routerLab) routerState() []string {
	const script = `for ns in $(ls /run/netns); do ip netns exec $ns sh -c '
		ip -o address | awk "{print \$2, \$4}"
		ip -br link | awk "{print \$1, \$3}"
		grep . /sys/class/net/*/mtu
		ip route show table all | grep -v "table local"
		ip rule; ip -6 rule; ip neighbour show nud permanent
		for table in raw mangle nat filter; do iptables -t $table -S | cat -n; ip6tables -t $table -S | cat -n; done
		grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf
		' | sed "s/^/$ns /"; done
		ovs-vsctl list-ports br-int
		cd ` + lab.StateDir + `; find . -path '*r1*'; cat ra/* ns-metadata-proxy/* 2>/dev/null || true`
	// The kernel gives a device its link-local address when it notices the carrier, which can take it a second.
	r.Await(func() error {
		for line := range strings.Lines(r.Exec("ip", "-all", "netns", "exec", "ip", "-br", "address")) {
			if fields := strings.Fields(line); len(fields) > 1 && strings.Contains(fields[0], "-") && !strings.Contains(line, "fe80:") {
				return fmt.Errorf("%s has no link-local address", fields[0])
			}
		}
		return nil
	})
	return slices.Sorted(strings.Lines(incidental.ReplaceAllString(r.Exec("sh", "-c", script)+"\n", "")))
}
