//go:build e2e

// Package traffic_test sends traffic through clusters of real agents that follow a topology. It runs on whichever
// datapath the kernel offers.
package traffic_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
)

// In cloudTopology a client may only open connections and a server may only accept them, so every reply depends on
// conntrack. UDP port 7 is always open, for barriers. The red network repeats the blue one's addresses and MACs. The
// address pairs are on no interface, so that no kernel answers frames that are crafted for them.
const cloudTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 100}
  - {name: red, type: vxlan, vni: 200}
security_groups:
  - {name: clients, rules: [{direction: egress}, {direction: egress, family: ipv6}]}
  - name: barrier
    rules:
      - {direction: ingress, protocol: udp, ports: 7}
      - {direction: egress, protocol: udp, ports: 7}
  - name: servers
    rules: &services
      - {direction: ingress, protocol: tcp, ports: 5000-5999}
      - {direction: ingress, protocol: udp, ports: 5000-5999}
      - {direction: ingress, protocol: tcp, ports: 5000-5999, family: ipv6}
      - {direction: ingress, protocol: udp, ports: 5000-5999, family: ipv6}
  - {name: red-servers, rules: *services}
ports:
  - &client
    name: client
    network: blue
    node: node1
    mac: fa:16:3e:00:00:01
    addresses: [10.0.0.1, "fd00::1"]
    address_pairs: [{address: 10.0.0.101}]
    security_groups: [clients, barrier]
  - &near
    name: near
    network: blue
    node: node1
    mac: fa:16:3e:00:00:02
    addresses: [10.0.0.2, "fd00::2"]
    address_pairs: [{address: 10.0.0.102}]
    security_groups: [servers, barrier]
  - &far
    name: far
    network: blue
    node: node2
    mac: fa:16:3e:00:00:03
    addresses: [10.0.0.3, "fd00::3"]
    address_pairs: [{address: 10.0.0.103}]
    security_groups: [servers, barrier]
`

const (
	redPorts = `
  - {<<: *client, name: red-client, network: red}
  - {<<: *near, name: red-near, network: red, security_groups: [red-servers, barrier]}
  - {<<: *far, name: red-far, network: red, security_groups: [red-servers, barrier]}
`
	bystanderPorts = `
  - {name: other, network: blue, node: node1, mac: "fa:16:3e:00:00:04", addresses: [10.0.0.4, "fd00::4"],
     security_groups: [clients, barrier]}
  - {name: bare, network: blue, node: node1, mac: "fa:16:3e:00:00:05", addresses: [10.0.0.5, "fd00::5"],
     port_security: false}
`
)

// servers names the server on the client's node, and the one across the tunnel.
var servers = []string{"near", "far"}

// A cloud is a cluster with this package's flows and frames.
type cloud struct{ labtest.Cluster }

// newCloud deploys cloudTopology and further ports, on taps and with the fast path on.
func newCloud(t *testing.T, morePorts string, options lab.Options) cloud {
	t.Helper()
	return deployCloud(t, cloudTopology+morePorts, options)
}

// deployCloud is newCloud for a variant of cloudTopology.
func deployCloud(t *testing.T, text string, options lab.Options) cloud {
	t.Helper()
	c := startCloud(t, text, options)
	c.openTunnel("client", "far")
	c.openTunnel("far", "client")
	return c
}

// startCloud deploys any topology, on taps and with the fast path on.
func startCloud(t *testing.T, text string, options lab.Options) cloud {
	t.Helper()
	options.Accelerate, options.NIC = true, lab.Tap
	c := cloud{labtest.NewCluster(t, text, options)}
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	return c
}

// openTunnel sends until a frame arrives. The userspace datapath drops a tunnel's first packet while it resolves the
// peer's address, and the tests allow no loss.
func (c cloud) openTunnel(from, to string) {
	c.Helper()
	w := c.wire(from, to)
	defer w.close()
	frame := c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 7)
	c.Await(func() error {
		if w.copies(frame) > 0 {
			return nil
		}
		w.send(frame)
		return fmt.Errorf("nothing from %s reaches %s", from, to)
	})
}

func (c cloud) step(name string, run func(cloud)) {
	c.Step(name, func(sub labtest.Cluster) { run(cloud{sub}) })
}

func (c cloud) killAgents() {
	for _, member := range c.Members {
		member.L2.Kill()
	}
}

// startAgents starts those that are not running.
func (c cloud) startAgents() {
	c.Helper()
	for _, member := range c.Members {
		if member.L2.Process == nil {
			c.Must(member.L2.Start(c.Deadline()))
		}
	}
	c.Must(c.Sync(c.Deadline()))
}

// conntrack returns the lines of a node's conntrack table for connections to a port.
func (c cloud) conntrack(member *lab.Member, port uint16) (entries []string) {
	c.Helper()
	for line := range strings.Lines(c.Command(member.Namespace, "ovs-appctl", "dpctl/dump-conntrack", "-s")) {
		if original, _, _ := strings.Cut(line, "reply="); strings.Contains(original, fmt.Sprintf("dport=%d", port)) {
			entries = append(entries, line)
		}
	}
	return entries
}

// pairAddress returns the address that a VM may use but does not have.
func (c cloud) pairAddress(vm *lab.VM) netip.Addr {
	port := c.Topology.Port(string(vm.Port))
	if len(port.AddressPairs) == 0 { // A further fixed address stands in.
		return vm.Addresses[len(vm.Addresses)-1].Addr()
	}
	return port.AddressPairs[0].Address.Addr()
}
