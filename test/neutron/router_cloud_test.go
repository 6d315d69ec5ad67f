//go:build e2e

package neutron

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// The agents of a routedCloud elect a primary twice as fast as by default.
const quickElections = "ha_vrrp_advert_int = 1\n"

// routedCloud has two routers, which start as legacy and DVR.
type routedCloud struct {
	site
	// central hosts the routers at first, and has no VM. Peer may host them too, and starts with the stock agents.
	// Compute has only VMs.
	central, peer, compute *node
	group                  string
	projects               []*project
}

// project is a router between two networks.
type project struct {
	routerKind
	id            model.RouterID
	snat          netip.Addr
	first, second *network
	// onCompute and onPeer are the VMs of those nodes.
	onCompute, onPeer guests
}

// guests are two VMs on one node and different networks, of which one has a floating IP.
type guests struct {
	exposed, hidden *vm
	floating        floatingIP
}

func (k routerKind) String() string {
	return map[routerKind]string{{}: "legacy", {ha: true}: "HA", {distributed: true}: "DVR", {true, true}: "DVR+HA"}[k]
}

func newRoutedCloud(t *testing.T) *routedCloud {
	t.Helper()
	c := &routedCloud{site: newSite(t)}
	c.central = c.addNodeWith(withDVR("dvr_snat")+quickElections, shuntL2)
	c.compute = c.addNodeWith(withDVR("dvr"), shuntL2)
	c.peer = c.addNodeWith(withDVR("dvr_snat")+quickElections, stockL2)
	c.showRoutersOnFailure()
	c.serve(c.Outside, outsideName)
	c.group = c.addOpenGroup()
	// The projects' addresses are the same, so that a packet which strays reaches the wrong VM and is noticed.
	for _, kind := range []routerKind{{}, {distributed: true}} {
		pr := &project{routerKind: kind, first: c.addNetwork(false, "10.1.0.0/24"), second: c.addNetwork(false, "10.2.0.0/24")}
		router := c.addRouterOfKind(kind, pr.first, pr.second)
		pr.id, pr.snat = model.RouterID(router.ID), netip.MustParseAddr(router.GatewayInfo.ExternalFixedIPs[0].IPAddress)
		pr.onCompute, pr.onPeer = c.addGuests(c.compute, pr.first, pr.second), c.addGuests(c.peer, pr.second, pr.first)
		c.ignoreRedirects(pr.onPeer)
		c.projects = append(c.projects, pr)
	}
	// The L3 agents start last, because the server takes long to answer each of them for each step above.
	c.start(c.central, shuntL3)
	c.awaitAlive(c.central, shuntL3)
	for _, pr := range c.projects {
		c.schedule(pr, c.central)
	}
	c.start(c.compute, shuntL3)
	c.start(c.peer, stockL3)
	c.awaitAlive(c.peer, stockL3)
	c.awaitAlive(c.compute, shuntL3)
	return c
}

func (c *routedCloud) addGuests(n *node, exposed, hidden *network) guests {
	c.Helper()
	g := guests{exposed: c.addVM(c.site, n, exposed), hidden: c.addVM(c.site, n, hidden)}
	g.floating = c.addFloatingIP(g.exposed.id)
	return g
}

// ignoreRedirects is for the stock node's VMs. While the stock agent builds a distributed router, that redirects guests
// to its SNAT port, and one that obeys goes around its floating IP for minutes.
func (s site) ignoreRedirects(g guests) {
	s.Helper()
	for _, v := range []*vm{g.exposed, g.hidden} {
		for _, device := range []string{"all", lab.GuestNIC} {
			s.Must(v.Sysctl("net/ipv4/conf/"+device+"/accept_redirects", "0"))
		}
	}
}

// showRoutersOnFailure logs each router namespace of the nodes, and their ports' local VLANs, while they are still there.
func (c *routedCloud) showRoutersOnFailure() {
	const script = `for ns in $(ls /run/netns | grep -E '^(qrouter|snat|fip)-'); do
		echo "# $ns"
		ip netns exec $ns sh -c 'ip -4 -brief address; ip rule; ip -4 route show table all type unicast; ip -4 neighbour; iptables -t nat -S | grep "NAT --to"'
	done
	ovs-vsctl --format=table --columns=name,tag list Port`
	c.Cleanup(func() {
		for _, n := range []*node{c.central, c.peer, c.compute} {
			if c.Failed() {
				text, err := n.Run(context.WithoutCancel(c.Context()), "sh", "-c", script)
				c.Logf("--- the routers of %s (error: %v)\n%s", n.Name, err, text)
			}
		}
	})
}

// addVM does not wait for the port. The VM answers for as long as the test of s lasts.
func (c *routedCloud) addVM(s site, n *node, network *network) *vm {
	s.Helper()
	return s.plug(n, network, s.createPort(n, network, ports.CreateOpts{SecurityGroups: &[]string{c.group}}))
}

func (c *routedCloud) project(kind routerKind) *project {
	for _, pr := range c.projects {
		if pr.routerKind == kind {
			return pr
		}
	}
	panic("no router is " + kind.String())
}

// stage runs a subtest that the later ones build on.
func (c *routedCloud) stage(name string, test func(site)) {
	if c.run(name, test); c.Failed() {
		c.FailNow()
	}
}

// together runs subtests at the same time, so that one which waits in vain keeps no other from reporting.
func (s site) together(tests map[string]func(site)) {
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { s.run(name, test) })
	}
	running.Wait()
}

// route is a way through a router, with what the far end must see.
type route struct {
	from   *lab.Namespace
	to     netip.Addr
	server string
	source netip.Addr
}

func (s site) follow(r route) *labtest.Probe {
	s.Helper()
	return s.reach(r.from, probeAddress(r.to), r.server, r.source)
}

func between(from, to *vm) route { return route{from.Namespace, to.ip, to.id, from.ip} }

func outbound(from *vm, source netip.Addr) route {
	return route{from.Namespace, lab.OutsideAddress.Addr(), outsideName, source}
}

func (s site) inbound(f floatingIP, to *vm) route {
	return route{s.Outside, f.ip, to.id, lab.OutsideAddress.Addr()}
}

func (s site) routes(pr *project) map[string]route {
	here, there := pr.onCompute, pr.onPeer
	return map[string]route{
		"east-west on compute":       between(here.exposed, here.hidden),
		"east-west on peer":          between(there.exposed, there.hidden),
		"east-west to peer":          between(here.exposed, there.exposed),
		"east-west to compute":       between(there.hidden, here.hidden),
		"SNAT from compute":          outbound(here.hidden, pr.snat),
		"SNAT from peer":             outbound(there.hidden, pr.snat),
		"floating IP into compute":   s.inbound(here.floating, here.exposed),
		"floating IP into peer":      s.inbound(there.floating, there.exposed),
		"floating IP out of compute": outbound(here.exposed, here.floating.ip),
		"floating IP out of peer":    outbound(there.exposed, there.floating.ip),
		"floating IP to floating IP": {here.exposed.Namespace, there.floating.ip, there.exposed.id, here.floating.ip},
	}
}

// expectTraffic follows every route of every router.
func (c *routedCloud) expectTraffic(s site) {
	tests := map[string]func(site){}
	for _, pr := range c.projects {
		for name, r := range s.routes(pr) {
			tests[pr.String()+" "+name] = func(s site) { s.follow(r) }
		}
	}
	s.together(tests)
}

func (s site) switchFastPath(state string, nodes ...*node) {
	s.Helper()
	for _, n := range nodes {
		labtest.Value(n.Run(s.Context(), labtest.Binary(s), "fastpath", state))(s)
	}
}

// routedPackets counts what the kernel has forwarded in a router's namespace, which the fast path goes around.
func (s site) routedPackets(n *node, pr *project) (count int) {
	s.Helper()
	ns := labtest.Value(n.OpenNamespace(pr.id.Namespace()))(s)
	defer ns.Close()
	s.Must(ns.Do(func() error {
		text, err := os.ReadFile("/proc/thread-self/net/snmp")
		if err != nil {
			return err
		}
		// The second line has the figures for IP, and ForwDatagrams is the sixth.
		_, err = fmt.Sscan(strings.Fields(strings.Split(string(text), "\n")[1])[6], &count)
		return err
	}))
	return count
}

// awaitRouting repeats traffic until it is routed on the node, either by the fast path or by the router's namespace.
func (s site) awaitRouting(n *node, pr *project, fast bool, traffic func() error) {
	s.Helper()
	const burst = 20
	s.AwaitThat(fmt.Sprintf("%s routes with fast=%t", n.Name, fast), func() error {
		hits, routed := labtest.Value(n.SwitchStatus(s.Context()))(s).FastPath.Hits, s.routedPackets(n, pr)
		for range burst {
			s.Must(traffic())
		}
		after := labtest.Value(n.SwitchStatus(s.Context()))(s).FastPath
		hits, routed = after.Hits-hits, s.routedPackets(n, pr)-routed
		if fast && hits >= burst && routed < burst/2 || !fast && hits == 0 && routed >= burst {
			return nil
		}
		return fmt.Errorf("%d packets hit and %d crossed the namespace; %+v", hits, routed, after)
	})
}

func (s site) l3AgentID(n *node) string {
	s.Helper()
	// The server lists Shunt and the stock agent as one.
	return labtest.Value(s.agentID(n, stockL3))(s)
}

func (s site) schedule(pr *project, n *node) {
	s.Helper()
	// The server answers with a conflict if one of its own transactions gets in the way.
	s.AwaitThat("the router is scheduled", func() error {
		return agents.ScheduleL3Router(s.Context(), s.api, s.l3AgentID(n), agents.ScheduleL3RouterOpts{RouterID: string(pr.id)}).ExtractErr()
	})
}

func (s site) unschedule(pr *project, n *node) {
	s.Helper()
	s.Must(agents.RemoveL3Router(s.Context(), s.api, s.l3AgentID(n), string(pr.id)).ExtractErr())
}

// hosts returns the nodes that the router is scheduled to, each with its HA state.
func (s site) hosts(pr *project) map[string]string {
	s.Helper()
	var reply struct {
		Agents []struct {
			Host  string
			State string `json:"ha_state"`
		}
	}
	s.request(http.MethodGet, "routers/"+string(pr.id)+"/l3-agents", nil, &reply)
	states := map[string]string{}
	for _, agent := range reply.Agents {
		states[agent.Host] = agent.State
	}
	return states
}

// awaitHAStates waits until the API and the nodes themselves agree on who is primary.
func (s site) awaitHAStates(pr *project, primary *node, backups ...*node) {
	s.Helper()
	s.AwaitThat(fmt.Sprintf("%s is the primary of the %s router", primary.Name, pr), func() error {
		want, errs := map[string]string{primary.Name: "active"}, primary.inHAState(pr, model.HAPrimary)
		for _, n := range backups {
			want[n.Name], errs = "standby", errors.Join(errs, n.inHAState(pr, model.HABackup))
		}
		if errs != nil {
			return errs
		}
		return labtest.Equal(fmt.Sprint(s.hosts(pr)), fmt.Sprint(want))
	})
}

func (n *node) inHAState(pr *project, want model.HAState) error {
	state, err := os.ReadFile(n.Path(lab.StateDir + "/ha_confs/" + string(pr.id) + "/state"))
	_, errKeepalived := n.keepalived(pr)
	return errors.Join(err, errKeepalived, labtest.Equal(model.HAState(state), want))
}

// keepalived returns the pid of the router's daemon.
func (n *node) keepalived(pr *project) (string, error) {
	pid, err := os.ReadFile(n.Path(lab.StateDir + "/ha_confs/" + string(pr.id) + ".pid.keepalived"))
	return string(pid), err
}

func (n *node) hasNamespace(name string) bool {
	_, err := os.Stat(n.Path("/run/netns/" + name))
	return err == nil
}
