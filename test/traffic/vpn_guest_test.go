//go:build e2e && guest

package traffic_test

import (
	"net/netip"
	"regexp"
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// vpnTopology has two sites. The tunnel "new" leads from blue to green by IKEv2, and "old" to green's other subnet by IKEv1.
const vpnTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24]}
  - {name: green, type: vxlan, vni: 2, subnets: [10.2.0.0/24]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
ports:
  - {name: here, network: blue, node: node1, mac: "fa:16:3e:00:01:0a", addresses: [10.1.0.10], port_security: false}
  - {name: there, network: green, node: node2, mac: "fa:16:3e:00:02:0a", addresses: [10.2.0.10, 10.2.0.210], port_security: false}
routers:
  - name: r1
    node: node1
    interfaces: [{network: blue, addresses: [10.1.0.1]}]
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    vpn_connections:
      - &new
        name: new
        peer_address: 203.0.113.3
        peer_subnets: [10.2.0.0/26, 10.2.0.64/26]
        local_id: one.example
        peer_id: two.example
        psk: "any \"text\"\n# will do"
        ike: {pfs: group31}
        ipsec: {encryption: aes-128-gcm-16, pfs: group31}
      - &old {name: old, peer_address: 203.0.113.3, peer_subnets: [10.2.0.128/25], psk: another, ike: {version: 1}}
  - name: r2
    node: node2
    interfaces: [{network: green, addresses: [10.2.0.1]}]
    gateway: {network: public, addresses: [203.0.113.3], next_hops: [203.0.113.1]}
    vpn_connections:
      - {<<: *new, peer_address: 203.0.113.2, peer_subnets: [10.1.0.0/24], local_subnets: [10.2.0.0/26, 10.2.0.64/26],
         local_id: two.example, peer_id: one.example, initiate: false}
      - {<<: *old, peer_address: 203.0.113.2, peer_subnets: [10.1.0.0/24], local_subnets: [10.2.0.128/25], initiate: false}
`

func TestKernelVPN(t *testing.T) {
	options := lab.Options{Accelerate: true, Lease: longLease, Config: "[ovs]\novsdb_timeout = 60\n[ipsec]\nipsec_status_check_interval = 8\n"}
	r := &routerLab{cloud: cloud{labtest.NewCluster(t, vpnTopology, options)}}
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	for _, name := range []string{"here", "there", "outside"} {
		r.serve(name, routerProbePort)
	}
	wire, ns := r.Eavesdrop(r.Lab, lab.ExternalNIC), r.namespace()
	confide := func(conn *labtest.Probe) {
		r.Helper()
		before := r.received(ns)
		for range routedBatch {
			r.Must(conn.RoundTrip("confidential\n", labtest.Patience))
		}
		if entered := r.received(ns) - before; entered < 2*routedBatch {
			r.Errorf("only %d of %d packets entered the router", entered, 2*routedBatch)
		}
	}

	t.Log("both tunnels carry traffic, and other traffic is fast")
	kept, doomed := r.reaches("here", "tcp", "10.2.0.10", "there", "10.1.0.10"), r.reaches("here", "tcp", "10.2.0.210", "there", "10.1.0.10")
	confide(kept)
	confide(doomed)
	confide(r.reaches("there", "udp", "10.1.0.10", "here", "10.2.0.10"))
	r.Must(kept.Echo(64 << 10))
	public := r.accelerated(r.reaches("here", "tcp", "203.0.113.1", "outside", "203.0.113.2"))
	r.awaitVPNStatus("r1", "new", model.VPNActive)
	r.awaitVPNStatus("r1", "old", model.VPNActive)

	t.Log("the agent restarts and deletes one connection, and the other keeps its keys")
	associations := func() []string {
		found := regexp.MustCompile(`spi 0x\w+ .*\n.*\n\s+aead`).FindAllString(r.inside("ip", "xfrm", "state"), -1)
		return slices.Sorted(slices.Values(found))
	}
	before := associations()
	r.restart(func() { confide(kept) })
	r.router().VPNConnections = r.router().VPNConnections[:1]
	r.Reapply()
	r.on("node2").awaitVPNStatus("r2", "old", model.VPNDown)
	r.broken(doomed)
	confide(kept)
	if after := associations(); len(before) == 0 || !slices.Equal(before, after) {
		t.Errorf("the associations were %q, and are %q", before, after)
	}

	t.Log("a new key ends the tunnel until the peer has it too")
	r.router().VPNConnections[0].PSK = "newer"
	r.Reapply()
	r.awaitVPNStatus("r1", "new", model.VPNDown)
	r.Must(labtest.Equal(kept.RoundTrip("confidential\n", routerSilence) != nil, true))
	r.Topology.Router("r2").VPNConnections[0].PSK = "newer"
	r.Reapply()
	confide(r.reaches("here", "tcp", "10.2.0.10", "there", "10.1.0.10"))

	r.Must(public.RoundTrip("public\n", labtest.Patience))
	r.Await(func() error { return labtest.Equal(wire.Count([]byte("public")) > 0, true) })
	r.Must(labtest.Equal(wire.Count([]byte("confidential")), 0))
	// The bulk transfer is judged by its outer headers.
	r.Must(labtest.Equal(wire.CountTo(netip.MustParseAddr("203.0.113.3")) > 50, true))
	r.Must(labtest.Equal(wire.CountTo(r.VM("there").IPv4()), 0))
	r.Must(labtest.Equal(wire.CountTo(r.VM("here").IPv4()), 0))
}
