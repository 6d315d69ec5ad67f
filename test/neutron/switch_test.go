//go:build e2e

package neutron

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/addressgroups"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// lease has udhcpc ask for the VM's address, and gives the VM that address. The client runs no script.
func (s site) lease(v *vm, network *network) {
	s.Helper()
	client := labtest.Value(v.Start("udhcpc", "busybox", "udhcpc", "-f", "-T", "1", "-A", "1", "-s", "/bin/true", "-i", lab.GuestNIC))(s)
	defer client.Kill()
	s.ShowLogOnFailure(client)
	s.AwaitThat("the VM has a lease", func() error {
		return cmp.Or(client.Exited(), labtest.Contains(client.Log(), "lease of "+v.ip.String()+" obtained"))
	})
	s.Must(v.AddAddress(lab.GuestNIC, netip.PrefixFrom(v.ip, network.prefix.Bits())))
}

func TestSwitchBesideTheStockAgent(t *testing.T) { testSwitchBesideStock(t, true) }

func testSwitchBesideStock(t *testing.T, l2population bool) {
	s := newSite(t)
	// Between the two runs, the DHCP server is tried behind both kinds of agent.
	onShunt, onStock := []program{shuntL2, stockDHCP}, []program{stockL2}
	if l2population {
		onShunt, onStock = []program{shuntL2}, []program{stockL2, stockDHCP}
	}
	shunt, stock := s.addNode(l2population, onShunt...), s.addNode(l2population, onStock...)

	list := labtest.Value(s.controller.Run(t.Context(), "OS_AUTH_TYPE=none", "OS_ENDPOINT="+controller.APIURL, "openstack", "network", "agent",
		"list", "--host", shunt.Name, "--agent-type", "open-vswitch", "-f", "value", "-c", "Agent Type", "-c", "Alive"))(t)
	s.Must(labtest.Equal(list, "Open vSwitch agent True\n"))

	network, group := s.addNetwork(true, "10.1.0.0/24"), s.addGroup()
	dhcp := s.listAgents(t.Context(), agents.ListOpts{Binary: stockDHCP.binary})[0].ID
	s.Must(agents.ScheduleDHCPNetwork(t.Context(), s.api, dhcp, agents.ScheduleDHCPNetworkOpts{NetworkID: network.id}).ExtractErr())
	// The server of Neutron 29.0.0 does not tell the agent of that, but does tell it of a change.
	s.request(http.MethodPut, "networks/"+network.id, fields{"network": fields{"name": "scheduled"}}, nil)
	s.allow(group, rules.CreateOpts{RemoteGroupID: group})
	a, b := s.boot(shunt, network, group), s.boot(stock, network, group)
	s.lease(a, network)
	s.lease(b, network)
	s.awaitHits(shunt, s.talk(a, b).Exchange)
	s.awaitHits(shunt, s.talk(b, a).Exchange)
	s.Must(labtest.Contains(s.probe("q-agent-notifier-tunnel-update", shunt.Name, "pod_health_ping"), "does not support RPC method"))
}

// pair is a client and a server on two of Shunt's nodes, each in a security group of its own.
type pair struct {
	site
	network          *network
	near, far        *node
	client, server   *vm
	clients, servers string
}

func newPair(t *testing.T, l2population bool) pair {
	t.Helper()
	p := pair{site: newSite(t)}
	p.near, p.far = p.addNode(l2population, shuntL2), p.addNode(l2population, shuntL2)
	p.network, p.clients, p.servers = p.addNetwork(false, "10.1.0.0/24"), p.addGroup(), p.addGroup()
	p.client, p.server = p.boot(p.near, p.network, p.clients), p.boot(p.far, p.network, p.servers)
	return p
}

// open returns an accelerated connection from the client to the server.
func (p pair) open() *labtest.Probe {
	p.Helper()
	c := p.talk(p.client, p.server)
	p.awaitHits(p.far, c.Exchange)
	return c
}

func (p pair) cutBy(change func()) {
	p.Helper()
	c := p.open()
	change()
	p.awaitCut(p.client.Namespace, c)
}

func TestChangesThroughTheAPIReachOpenConnections(t *testing.T) {
	p := newPair(t, true)
	t.Log("a rule is deleted")
	p.cutBy(p.allow(p.servers, rules.CreateOpts{Protocol: rules.ProtocolTCP, PortRangeMin: probePort, PortRangeMax: probePort}))

	t.Log("a member leaves a remote group")
	revoke := p.allow(p.servers, rules.CreateOpts{RemoteGroupID: p.clients})
	p.cutBy(func() { p.updatePort(p.client, ports.UpdateOpts{SecurityGroups: &[]string{p.addGroup()}}) })
	p.updatePort(p.client, ports.UpdateOpts{SecurityGroups: &[]string{p.clients}})
	p.cutBy(revoke)

	t.Log("an address leaves an address group")
	addresses := addressgroups.UpdateAddressesOpts{Addresses: []string{p.client.ip.String() + "/32"}}
	group := labtest.Value(addressgroups.Create(t.Context(), p.api, addressgroups.CreateOpts{Addresses: addresses.Addresses}).Extract())(t)
	p.allow(p.servers, rules.CreateOpts{RemoteAddressGroupID: group.ID})
	p.cutBy(func() {
		labtest.Value(addressgroups.RemoveAddresses(t.Context(), p.api, group.ID, addresses).Extract())(t)
	})

	t.Log("a rule is deleted unheard, while the server takes the agent for dead")
	p.allow(p.servers, rules.CreateOpts{Description: "unheard"})
	p.cutBy(func() {
		labtest.Value(p.controller.SQL(t.Context(), `
			delete from standardattributes where description = 'unheard';
			update agents set heartbeat_timestamp = '2000-01-01' where host = '`+p.far.Name+`'`))(t)
	})
	p.Must(labtest.Contains(p.far.running[shuntL2].Log(), "agent_status=revived"))

	t.Log("a port is disabled, enabled and deleted")
	p.allow(p.servers, rules.CreateOpts{})
	p.cutBy(func() { p.updatePort(p.server, ports.UpdateOpts{AdminStateUp: new(false)}) })
	p.awaitPortStatus(p.server, "DOWN")
	p.updatePort(p.server, ports.UpdateOpts{AdminStateUp: new(true)})
	p.awaitPortStatus(p.server, "ACTIVE")
	p.cutBy(func() { p.Must(ports.Delete(t.Context(), p.api, p.server.id).ExtractErr()) })

	t.Log("a port is unplugged")
	p.Must(p.client.Unplug(t.Context()))
	p.awaitPortStatus(p.client, "DOWN")
}

func TestSwitchRestartLosesNoPacket(t *testing.T) {
	for _, l2population := range []bool{true, false} {
		t.Run(fmt.Sprint("l2population=", l2population), func(t *testing.T) {
			p := newPair(t, l2population)
			p.allow(p.servers, rules.CreateOpts{RemoteGroupID: p.clients})
			p.addSink(p.server.Namespace)
			flow, connection := p.openFlow(p.client.Namespace, p.server.ip), p.open()
			p.withoutLoss(func() {
				p.crash(p.far, shuntL2)
				p.stop(p.near, shuntL2)
				p.start(p.near, shuntL2)
				p.awaitSync(p.near, shuntL2)
				p.awaitHits(p.far, connection.Exchange)
			}, flow)
		})
	}
}

func TestSwitchCatchesUpAfterAPartition(t *testing.T) {
	p := newPair(t, true)
	p.allow(p.servers, rules.CreateOpts{RemoteGroupID: p.clients, Protocol: rules.ProtocolUDP})
	revoke := p.allow(p.servers, rules.CreateOpts{RemoteGroupID: p.clients, Protocol: rules.ProtocolTCP})
	leaver := p.boot(p.near, p.network, p.clients)
	knows := func(v *vm) bool {
		flows := strings.Split(labtest.Value(p.far.Run(t.Context(), "ovs-ofctl", "-O", "OpenFlow13", "dump-flows", "br-tun"))(t), "\n")
		// Flows with a time-out were learned from traffic, and are not l2population's.
		return slices.ContainsFunc(flows, func(flow string) bool {
			return strings.Contains(flow, "dl_dst="+v.MAC.String()) && !strings.Contains(flow, "hard_timeout")
		})
	}
	p.AwaitThat("the far node knows the port", func() error { return labtest.Equal(knows(leaver), true) })
	p.addSink(p.server.Namespace)
	flow, connection := p.openFlow(p.client.Namespace, p.server.ip), p.open()

	var joiner *vm
	p.withoutLoss(func() {
		heal := p.partition(p.far, shuntL2)
		revoke()
		p.Must(ports.Delete(t.Context(), p.api, leaver.id).ExtractErr())
		joiner = p.boot(p.near, p.network, p.clients)
		p.Must(errors.Join(connection.Exchange(), labtest.Equal(knows(leaver), true)))
		heal()
		p.awaitCut(p.client.Namespace, connection)
		p.AwaitThat("the forwarding entries are current", func() error {
			return errors.Join(labtest.Equal(knows(leaver), false), labtest.Equal(knows(joiner), true))
		})
	}, flow)
	p.openFlow(joiner.Namespace, p.server.ip)
}
