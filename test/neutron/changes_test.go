//go:build e2e

package neutron

import (
	"errors"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab"
	"shunt/lab/labtest"
)

func TestChangesAroundOneNode(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith("[agent]\nextensions = qos\n", shuntL2, shuntL3)
	group := s.addOpenGroup()
	s.run("subnets of two addresses and of one", func(s site) { s.testSmallestSubnets(n, group) })
	s.run("equal MACs on two networks", func(s site) { s.testEqualMACs(n, group) })
	s.run("limits change while the agent is stopped", func(s site) { s.testLimitsChangedUnheard(n, group) })
	s.run("ports are bound when the agent revives", func(s site) { s.testRebinding(n, group) })
}

func (s site) testSmallestSubnets(n *node, group string) {
	boot := func(network *network) *vm {
		port := s.createPort(n, network, ports.CreateOpts{SecurityGroups: &[]string{group}})
		v := s.plug(n, network, port, func(spec *lab.VMSpec) { spec.Gateways = nil })
		s.awaitPortStatus(v, "ACTIVE")
		return v
	}
	addNetwork := func(prefix string) *network {
		created := &network{id: s.post("networks", "network", fields{}), prefix: netip.MustParsePrefix(prefix)}
		s.post("subnets", "subnet", fields{"network_id": created.id, "cidr": prefix, "ip_version": 4, "enable_dhcp": false, "gateway_ip": nil})
		return created
	}
	link := addNetwork("10.3.0.4/31")
	a, b := boot(link), boot(link)
	s.awaitHits(n, s.talk(a, b).Exchange)
	s.talk(b, a)
	s.Must(labtest.Equal(boot(addNetwork("10.3.0.9/32")).ip.String(), "10.3.0.9"))
}

func (s site) testEqualMACs(n *node, group string) {
	var connections []*labtest.Probe
	for range 2 {
		network := s.addNetwork(false, "10.1.0.0/24")
		server := s.plug(n, network, s.createPort(n, network, ports.CreateOpts{MACAddress: "fa:16:3e:0e:0e:0e", SecurityGroups: &[]string{group}}))
		connections = append(connections, s.talk(s.boot(n, network, group), server))
	}
	for _, c := range connections {
		s.awaitHits(n, c.Exchange)
	}
}

func (s site) testLimitsChangedUnheard(n *node, group string) {
	v := s.boot(n, s.addNetwork(false, "10.1.0.0/24"), group)
	policy := s.post("qos/policies", "policy", fields{"name": "test"})
	limits := "qos/policies/" + policy + "/bandwidth_limit_rules"
	add := func(direction string, kbps int) string {
		return limits + "/" + s.post(limits, "bandwidth_limit_rule", fields{"direction": direction, "max_kbps": kbps})
	}
	update := func(limit string, change fields) {
		s.request(http.MethodPut, limit, fields{"bandwidth_limit_rule": change}, nil)
	}
	limit := add("egress", 1000)
	s.request(http.MethodPut, "ports/"+v.id, fields{"port": fields{"qos_policy_id": policy}}, nil)
	s.awaitShaping(n, v, shaping{egressKbps: "1000"})
	update(limit, fields{"direction": "ingress"})
	s.awaitShaping(n, v, shaping{egressKbps: "0", ingressBits: "1000000"})

	unheard := func(want shaping, change func()) {
		s.Helper()
		s.stop(n, shuntL2)
		change()
		s.start(n, shuntL2)
		s.awaitSync(n, shuntL2)
		s.awaitShaping(n, v, want)
	}
	unheard(shaping{egressKbps: "0", ingressBits: "2000000"}, func() { update(limit, fields{"max_kbps": 2000}) })
	unheard(shaping{egressKbps: "3000"}, func() {
		s.request(http.MethodDelete, limit, nil, nil)
		limit = add("egress", 3000)
	})
	unheard(shaping{egressKbps: "0"}, func() { s.request(http.MethodDelete, limit, nil, nil) })
}

// The server tries again to bind a node's ports when a heartbeat shows that its agent is back.
func (s site) testRebinding(n *node, group string) {
	network, router := s.addNetwork(false, "10.1.0.0/24"), s.addRouter()
	s.stop(n, shuntL2)
	labtest.Value(s.controller.SQL(s.Context(),
		"update agents set heartbeat_timestamp = '2000-01-01' where host = '"+n.Name+"' and agent_type = 'Open vSwitch agent'"))(s)
	v := s.plug(n, network, s.createPort(n, network, ports.CreateOpts{SecurityGroups: &[]string{group}}))
	gateway := labtest.Value(routers.AddInterface(s.Context(), s.api, router.ID, routers.AddInterfaceOpts{SubnetID: network.subnets[0]}).Extract())(s)
	for _, port := range []string{v.id, gateway.PortID} {
		s.AwaitThat("the port's binding has failed", func() error {
			var reply struct {
				Port struct {
					Type string `json:"binding:vif_type"`
				}
			}
			s.request(http.MethodGet, "ports/"+port, nil, &reply)
			return labtest.Equal(reply.Port.Type, "binding_failed")
		})
	}
	s.start(n, shuntL2)
	s.awaitPortStatus(v, "ACTIVE")
	s.addPinger(v.Namespace, network.prefix.Addr().Next())
}

// The VMs stay plugged through their Linux bridges.
func TestANodeChangesFromTheHybridFirewall(t *testing.T) {
	s := newSite(t)
	hybrid := shuntL2.with(withHybrid)
	n := s.addNode(true, hybrid)
	s.Shell(n.Namespace, "iptables -A FORWARD -p sctp -j DROP")
	network, clients, strangers, servers := s.addNetwork(false, "10.1.0.0/24"), s.addGroup(), s.addGroup(), s.addGroup()
	revoke := s.allow(servers, rules.CreateOpts{RemoteGroupID: clients})
	client, stranger, server := s.boot(n, network, clients), s.boot(n, network, strangers), s.boot(n, network, servers)
	s.Must(labtest.Equal(server.Hybrid, true))
	open := s.talk(client, server)
	s.expectBlocked(stranger.Namespace, probeAddress(server.ip))
	rulesAndSets := func() string { return s.Shell(n.Namespace, "iptables-save; ip6tables-save; ipset list -name") }
	s.Must(errors.Join(labtest.Contains(rulesAndSets(), "neutron-openvswi-"), labtest.Contains(rulesAndSets(), "NIPv4")))

	s.swap(n, hybrid, shuntL2)
	left := rulesAndSets()
	if strings.Contains(left, "neutron-openvswi-") || strings.Contains(left, "NIPv") || !strings.Contains(left, "-p sctp") {
		t.Errorf("the node should have its own rule, and nothing of the old firewall:\n%s", left)
	}
	s.Must(open.Exchange())
	s.expectBlocked(stranger.Namespace, probeAddress(server.ip))
	s.allow(servers, rules.CreateOpts{RemoteGroupID: strangers})
	s.talk(stranger, server)
	revoke()
	s.awaitCut(client.Namespace, open)
}
