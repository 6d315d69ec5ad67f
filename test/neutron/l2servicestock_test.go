//go:build e2e && stock

package neutron

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// takeOverByForce kills the agent, since with these extensions the stock one of 2026.2 does not end on SIGTERM.
func (s site) takeOverByForce(n *node, from program) {
	s.Helper()
	n.running[from].Kill()
	delete(n.running, from)
	s.start(n, shuntL2)
	s.awaitSync(n, shuntL2)
}

// Every subnet here has a gateway. Without one, the answers would come from the metadata address.
func TestNodeDHCPEqualsStock(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withNodeDHCP+"[DEFAULT]\ndhcp_lease_duration = 7200\n[dhcp]\ndhcp_renewal_time = 1000\ndhcp_rebinding_time = 2000\n", stockL2)
	plain, rich := s.addNetwork(true, "10.1.0.0/24"), s.addNetwork(true, "10.2.0.0/25")
	s.addSubnet(plain, "fd00:1::/64", fields{"ipv6_address_mode": "dhcpv6-stateful", "gateway_ip": "fd00:1::1"})
	s.addSubnet(rich, "fd00:2::/64", fields{"ipv6_address_mode": "dhcpv6-stateful", "gateway_ip": "fd00:2::1", "dns_nameservers": []string{"fd00:2::54", "fd00:2::53"}})
	s.request(http.MethodPut, "subnets/"+rich.subnets[0], fields{"subnet": fields{"dns_nameservers": []string{"10.2.0.54", "10.2.0.53"},
		"host_routes": []fields{{"destination": "192.0.2.0/25", "nexthop": "10.2.0.9"}}}}, nil)
	s.request(http.MethodPut, "networks/"+rich.id, fields{"network": fields{"mtu": 1400}}, nil)
	guests := []*vm{s.bootInstance(n, plain, "plain", nil), s.bootInstance(n, rich, "rich", nil)}

	ipv4, stateful, _ := dhcpClients()
	answers := func() map[string]lab.Lease {
		// A client that remembers a lease would show that one's options.
		s.Shell(n.Namespace, `rm -rf "$1"/dhcp-clients`, lab.StateDir)
		all := map[string]lab.Lease{}
		for _, v := range guests {
			for _, client := range slices.Concat(ipv4, stateful) {
				lease := s.askDHCP(v, client)
				// These tell the time. The stock agent's identifier does too.
				for _, name := range []string{"expiry", "starts", "life_starts", "dhcp6_server_id", "dhcp6_client_id"} {
					delete(lease, name)
				}
				all[fmt.Sprint(v.ip, " ", client)] = lease
			}
		}
		return all
	}
	want := answers()
	t.Logf("the stock agent's answers: %v", want)
	s.Must(labtest.Equal(want[fmt.Sprint(guests[1].ip, " ", lab.Udhcpc)]["dns"], "10.2.0.54 10.2.0.53"))
	s.takeOverByForce(n, stockL2)
	s.expectAsStock("the answers after a takeover", answers(), want)
	s.swap(n, shuntL2, stockL2)
	s.expectAsStock("the answers after a rollback", answers(), want)
}

func TestMetadataPathPassesBetweenStockAndShunt(t *testing.T) {
	const firstWithTheExtension = 26
	first := stockL2
	if controller.Release() < firstWithTheExtension {
		t.Log("this stock agent lacks the extension, so Shunt takes over from itself")
		first = shuntL2.unaccelerated()
	}
	m := newMetadataPath(t, first)
	network := m.addNetwork(true, "10.1.0.0/24")
	early := m.bootInstance(m.node, network, "early", nil)
	m.awaitInstance(early, "early")
	m.expectWays(early)
	ways, mappings := m.ways(early), m.heartbeat(m.node, first)["bridge_mappings"]

	m.takeOverByForce(m.node, first)
	m.expectAsStock("the ways after a takeover", m.ways(early), ways)
	m.Must(isInstance(m.ask(m.alias(early, "ip")))("early"))
	m.Await(func() error {
		return labtest.Equal(m.Shell(m.node.Namespace, "pgrep -x haproxy"), m.Shell(m.node.Namespace, `echo "$1"`, m.proxyPID()))
	})
	late := m.bootInstance(m.node, network, "late", nil)
	m.expectAsStock("the heartbeat's mappings", m.heartbeat(m.node, shuntL2)["bridge_mappings"], mappings)
	ways = m.ways(late)

	m.swap(m.node, shuntL2, first)
	m.awaitInstance(early, "early")
	m.awaitInstance(late, "late")
	m.expectAsStock("the ways after a rollback", m.ways(late), ways)
}
