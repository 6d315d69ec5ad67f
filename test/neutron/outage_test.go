//go:build e2e && soak

package neutron

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// outageCloud has an HA router on two gateway nodes, and a compute node that no failover touches.
type outageCloud struct {
	site
	gateways [2]*node
	compute  *node
	group    string
	router   *project
	// guest is on the compute node and has the floating IP. Its tunnel peer is on a gateway.
	guest, tunnelPeer *vm
	floating          floatingIP
	// tagged is on the compute node and on a VLAN network. Its peer is on a gateway.
	tagged, taggedPeer *vm
	vlan               *network
}

// TestSoakOutages keeps to one cloud, because making one is most of a test's cost.
func TestSoakOutages(t *testing.T) {
	s := newSite(t)
	s.run("stopped agents leave no fanout queue", site.testNoFanoutQueueIsLeft)
	c := newOutageCloud(s)
	for _, part := range []struct {
		name string
		test func(outageCloud)
	}{
		{"management traffic crosses an empty bridge", outageCloud.testEmptyManagementBridge},
		{"a network's first ports come up together", outageCloud.testFirstPortsTogether},
		{"forwarding entries arrive late after a restart", outageCloud.testLateForwardingEntries},
		{"a router update keeps failing", outageCloud.testFailingRouterUpdate},
		{"a network's MTU changes", outageCloud.testChangedMTU},
		{"a fast flow follows a migration", outageCloud.testFastFlowFollowsMigration},
		{"without a broker", outageCloud.testWithoutBroker},
		{"HA states are sent again", outageCloud.testHAStatesAreSentAgain},
	} {
		c.part(part.name, part.test)
	}
}

func newOutageCloud(s site) outageCloud {
	s.Helper()
	c := outageCloud{site: s, compute: s.addNode(true, shuntL2), group: s.addOpenGroup()}
	for i := range c.gateways {
		c.gateways[i] = c.addNode(true, shuntL2, shuntL3)
	}
	c.router = &project{routerKind: routerKind{ha: true}, first: c.addNetwork(false, "10.1.0.0/24")}
	c.router.id = model.RouterID(c.addRouterOfKind(c.router.routerKind, c.router.first).ID)
	c.vlan = c.addProviderNetwork(provider.Segment{NetworkType: "vlan", PhysicalNetwork: "external"})
	c.guest, c.tunnelPeer = c.boot(c.compute, c.router.first, c.group), c.boot(c.gateways[0], c.router.first, c.group)
	c.tagged, c.taggedPeer = c.boot(c.compute, c.vlan, c.group), c.boot(c.gateways[0], c.vlan, c.group)
	c.floating = c.addFloatingIP(c.guest.id)
	c.addSink(c.guest.Namespace)
	c.addSink(c.tagged.Namespace)
	primary, backup := c.elected()
	c.awaitHAStates(c.router, primary, backup)
	c.follow(c.inbound(c.floating, c.guest))
	return c
}

func (c outageCloud) part(name string, test func(outageCloud)) {
	c.run(name, func(s site) {
		c.site = s
		test(c)
	})
}

// elected waits until the router has one primary and one backup. It does not ask the server.
func (c outageCloud) elected() (primary, backup *node) {
	c.Helper()
	primary, backup = c.gateways[0], c.gateways[1]
	c.AwaitThat("the router has a primary and a backup", func() error {
		if primary.inHAState(c.router, model.HAPrimary) != nil {
			primary, backup = backup, primary
		}
		return errors.Join(primary.inHAState(c.router, model.HAPrimary), backup.inHAState(c.router, model.HABackup))
	})
	return primary, backup
}

// fastFlow opens a flow to a VM of the compute node, and waits until it hits there.
func (c outageCloud) fastFlow(from *lab.Namespace, to netip.Addr) flow {
	c.Helper()
	f := c.openFlow(from, to)
	c.awaitHits(c.compute, f.Exchange)
	return f
}

var leadingCookie = regexp.MustCompile(`^ *(cookie=\w+, )?`)

// writtenFlows returns the flows of bridges without their cookies, leaving out the learned ones.
func (s site) writtenFlows(n *node, bridges ...string) (all []string) {
	s.Helper()
	for _, bridge := range bridges {
		for line := range strings.Lines(labtest.Value(n.Run(s.Context(), "ovs-ofctl", "-O", "OpenFlow14", "--no-stats", "dump-flows", bridge))(s)) {
			if !strings.Contains(line, " hard_timeout=") {
				all = append(all, bridge+" "+leadingCookie.ReplaceAllString(line, ""))
			}
		}
	}
	slices.Sort(all)
	return all
}

func sameFlows(want, got []string) error {
	if diff := cmp.Diff(want, got); diff != "" {
		return fmt.Errorf("the flows differ (-want +got):\n%s", diff)
	}
	return nil
}

// mend undoes damage to the controller, which later tests share. It works in clean-up functions too.
func (s site) mend(statements string) {
	s.Helper()
	labtest.Value(s.controller.SQL(context.WithoutCancel(s.Context()), statements))(s)
}

func (s site) testNoFanoutQueueIsLeft() {
	fanouts := func(except []string) []string {
		return slices.DeleteFunc(strings.Fields(labtest.Value(s.controller.Rabbitmqctl(s.Context(), "list_queues", "name"))(s)), func(name string) bool {
			return !strings.Contains(name, "_fanout_") || slices.Contains(except, name)
		})
	}
	// The server's own are complete once it has served an agent of each kind.
	n := s.addNode(true, shuntL2, shuntL3)
	s.stop(n, shuntL2)
	s.stop(n, shuntL3)
	others := fanouts(nil)
	for _, p := range []program{shuntL2, shuntL3} {
		s.start(n, p)
		s.awaitSync(n, p)
	}
	// The queues of a connection that was lost must not stay either.
	s.partition(n, shuntL2, shuntL3)()
	s.awaitSync(n, shuntL2)
	s.awaitSync(n, shuntL3)
	own := strings.Join(fanouts(others), " ")
	s.Must(errors.Join(labtest.Contains(own, "l3_agent_fanout_"), labtest.Contains(own, "neutron-vo-Port-")))
	s.stop(n, shuntL2)
	s.stop(n, shuntL3)
	s.Must(labtest.Equal(strings.Join(fanouts(others), " "), ""))
}

// testEmptyManagementBridge has a node as a reboot leaves it: its way to the broker is a secure bridge without flows.
func (c outageCloud) testEmptyManagementBridge() {
	n := c.addNodeWith(withL2Population + "[ovs]\nbridge_mappings = external:" + lab.ExternalBridge + ",management:br-mgmt\n")
	const script = `ovs-vsctl add-br br-mgmt -- set Bridge br-mgmt datapath_type=$0 -- add-port br-mgmt $1
		ip address flush dev $1; ip link set $1 arp off; echo 1 >/proc/sys/net/ipv4/conf/$1/rp_filter
		ip address add $2/24 dev br-mgmt; ip link set br-mgmt up`
	labtest.Value(n.Run(c.Context(), "sh", "-ec", script, string(n.Datapath), lab.ManagementNIC, n.ManagementIP.String()))(c)
	dialBroker := func() error {
		ctx, cancel := context.WithTimeout(c.Context(), silence)
		defer cancel()
		conn, err := n.Dial(ctx, "tcp", controller.BrokerAddress)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	c.AwaitThat("the broker is reached over the bridge", dialBroker)
	labtest.Value(n.Run(c.Context(), "sh", "-ec", "ovs-vsctl set-fail-mode br-mgmt secure; ovs-ofctl del-flows br-mgmt"))(c)
	c.AwaitThat("the bridge forwards nothing", func() error { return labtest.Equal(dialBroker() == nil, false) })

	c.start(n, shuntL2)
	c.awaitSync(n, shuntL2)
	c.awaitHits(n, c.talk(c.boot(n, c.vlan, c.group), c.tagged).Exchange)
}

// testLateForwardingEntries holds the server up where a port is reported, which is after it has described the port and
// before it sends the network's entries.
func (c outageCloud) testLateForwardingEntries() {
	const holder = "select sleep(600)"
	sessions := func(condition string) []string {
		return strings.Fields(labtest.Value(c.controller.SQL(c.Context(), "select id from information_schema.processlist where "+condition))(c))
	}
	before := c.writtenFlows(c.compute, "br-tun")
	c.Must(labtest.Contains(strings.Join(before, ""), "dl_dst="+c.tunnelPeer.MAC.String()))
	f := c.fastFlow(c.tunnelPeer.Namespace, c.guest.ip)
	c.withoutLoss(func() {
		labtest.Value(c.controller.Start("table lock", "mariadb", "--no-defaults", "-S", controller.DatabaseSocket, "neutron",
			"-e", "lock tables provisioningblocks write; "+holder))(c)
		c.AwaitThat("the table is locked", func() error { return labtest.Equal(len(sessions("info = '"+holder+"'")), 1) })
		func() {
			defer c.mend("kill " + sessions("info = '" + holder + "'")[0])
			c.compute.running[shuntL2].Kill()
			c.start(c.compute, shuntL2)
			c.AwaitThat("the server is held up", func() error { return labtest.Equal(len(sessions("state like 'Waiting for table%'")) > 0, true) })
			c.awaitPortState(c.compute, c.guest.id, admin.PortUp)
			c.awaitHits(c.compute, f.Exchange)
			c.Must(sameFlows(before, c.writtenFlows(c.compute, "br-tun")))
			c.Must(labtest.Equal(labtest.Value(c.compute.status(c.Context(), shuntL2))(c).Sync.InSync, false))
		}()
		c.awaitSync(c.compute, shuntL2)
	}, f)
	c.Must(sameFlows(before, c.writtenFlows(c.compute, "br-tun")))
}

// inRouter runs a command in the router's namespace.
func (c outageCloud) inRouter(n *node, script string) string {
	c.Helper()
	return labtest.Value(n.Run(c.Context(), "ip", "netns", "exec", c.router.id.Namespace(), "sh", "-ec", script))(c)
}

// testFailingRouterUpdate takes a table from the server, so that it cannot describe a router that has changed.
func (c outageCloud) testFailingRouterUpdate() {
	// With this many, the pauses between them have grown to their longest.
	const failures = 8
	primary, _ := c.elected()
	state := func() string {
		return c.inRouter(primary, "ip -4 -brief address; ip -4 route; iptables -t nat -S") + labtest.Value(primary.keepalived(c.router))(c)
	}
	awaitFailures := func(count int) {
		c.Helper()
		c.AwaitThat("the agent has failed to fetch the router", func() error {
			return labtest.Equal(strings.Count(primary.running[shuntL3].Log(), "cannot fetch routers") >= count, true)
		})
	}
	before, f := state(), c.fastFlow(c.Outside, c.floating.ip)
	c.withoutLoss(func() {
		func() {
			labtest.Value(c.controller.SQL(c.Context(), "rename table floatingips to hidden"))(c)
			defer c.mend("rename table hidden to floatingips")
			labtest.Value(c.controller.SQL(c.Context(), fmt.Sprintf("insert into routerroutes (destination, nexthop, router_id) values ('172.16.0.0/24', '%s', '%s')",
				c.guest.ip, c.router.id)))(c)
			c.Must(c.connect(oslo.Config{}).Call(c.Context(), oslo.Request{
				Topic: "l3_agent", Server: primary.Name, Method: "routers_updated", Version: "1.0",
				Args: fields{"routers": []model.RouterID{c.router.id}},
			}, nil))
			awaitFailures(failures)
			c.Must(labtest.Equal(state(), before))
			c.awaitRouting(primary, c.router, true, c.openFlow(c.Outside, c.floating.ip).Exchange)

			c.Log("an agent that starts meanwhile does not take the router for stale")
			primary.running[shuntL3].Kill()
			c.start(primary, shuntL3)
			awaitFailures(2)
			c.Must(labtest.Equal(state(), before))
		}()
		c.AwaitThat("the update is in force", func() error { return labtest.Contains(state(), "172.16.0.0/24 via "+c.guest.ip.String()) })
	}, f)
}

func (c outageCloud) testChangedMTU() {
	f := c.fastFlow(c.Outside, c.floating.ip)
	c.request(http.MethodPut, "networks/"+c.router.first.id, fields{"network": fields{"mtu": 1300}}, nil)
	for _, n := range c.gateways {
		c.AwaitThat(n.Name+" has followed", func() error { return labtest.Equal(c.inRouter(n, "cat /sys/class/net/qr-*/mtu"), "1300\n") })
	}
	c.awaitHits(c.compute, f.Exchange)
}

func (c outageCloud) testWithoutBroker() {
	for _, n := range append(c.gateways[:], c.compute) {
		c.awaitSync(n, shuntL2)
	}
	labtest.Value(c.controller.Rabbitmqctl(c.Context(), "stop_app"))(c)
	func() {
		defer func() { labtest.Value(c.controller.Rabbitmqctl(c.Context(), "start_app"))(c) }()
		c.part("every flow returns after OVS restarts", outageCloud.testOVSRestarts)
		c.part("peers follow a failover", outageCloud.testUnreportedFailover)
		c.part("a starting agent leaves VLAN traffic flowing", outageCloud.testStartWithoutBroker)
	}()
	c.awaitSync(c.compute, shuntL2)
	primary, backup := c.elected()
	c.awaitHAStates(c.router, primary, backup)
}

func (c outageCloud) testOVSRestarts() {
	bridges := []string{lab.IntegrationBridge, "br-tun", lab.ExternalBridge}
	before := c.writtenFlows(c.compute, bridges...)
	for _, restart := range []func(context.Context) error{c.compute.RestartOVSDB, c.compute.RestartVSwitchd} {
		c.Must(restart(c.Context()))
		c.AwaitThat("the flows are back", func() error { return sameFlows(before, c.writtenFlows(c.compute, bridges...)) })
		c.awaitHits(c.compute, c.talk(c.tunnelPeer, c.guest).Exchange)
		c.awaitHits(c.compute, c.talk(c.taggedPeer, c.tagged).Exchange)
	}
}

func (c outageCloud) testUnreportedFailover() {
	primary, backup := c.elected()
	f := c.fastFlow(c.Outside, c.floating.ip)
	c.awaitRouting(primary, c.router, true, f.Exchange)
	c.Must(primary.CutOff(lab.UnderlayNIC, lab.ExternalNIC))
	c.Cleanup(func() { c.Must(primary.Reconnect(lab.UnderlayNIC, lab.ExternalNIC)) })
	c.AwaitThat("the backup has taken over", func() error { return backup.inHAState(c.router, model.HAPrimary) })
	c.AwaitThat("the flow is answered again", func() error { return f.send(silence) })
	c.awaitRouting(backup, c.router, true, f.Exchange)
	c.awaitHits(c.compute, f.Exchange)
}

func (c outageCloud) testStartWithoutBroker() {
	c.withoutLoss(func() {
		c.compute.running[shuntL2].Kill()
		c.start(c.compute, shuntL2)
		c.AwaitThat("the agent has tried the broker", func() error {
			status, err := c.compute.status(c.Context(), shuntL2)
			return errors.Join(err, labtest.Contains(status.Source.Error, "connection refused"))
		})
		// A new connection needs OVS, whatever leases there are.
		c.talk(c.tagged, c.taggedPeer)
	}, c.fastFlow(c.taggedPeer.Namespace, c.tagged.ip))
}

// testHAStatesAreSentAgain puts the states wrong on record, where only a report can put them right.
func (c outageCloud) testHAStatesAreSentAgain() {
	primary, backup := c.elected()
	c.awaitHAStates(c.router, primary, backup)
	forget := "update ha_router_agent_port_bindings set state = 'standby' where router_id = '" + string(c.router.id) + "'"

	c.Log("the agent reconnects")
	heal := c.partition(primary, shuntL3)
	labtest.Value(c.controller.SQL(c.Context(), forget))(c)
	heal()
	c.awaitHAStates(c.router, primary, backup)

	c.Log("the server takes the agent for dead")
	c.awaitSync(primary, shuntL3)
	labtest.Value(c.controller.SQL(c.Context(), forget))(c)
	heard := len(primary.running[shuntL3].Log())
	// A heartbeat that is under way overwrites the time, without the server having read it.
	c.AwaitThat("the agent hears that it is revived", func() error {
		notYet := labtest.Contains(primary.running[shuntL3].Log()[heard:], "agent_status=revived")
		if notYet != nil {
			labtest.Value(c.controller.SQL(c.Context(), "update agents set heartbeat_timestamp = '2000-01-01' where host = '"+primary.Name+"' and topic = 'l3_agent'"))(c)
		}
		return notYet
	})
	c.awaitHAStates(c.router, primary, backup)
}
