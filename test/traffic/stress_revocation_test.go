//go:build e2e

package traffic_test

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// stressConfig allows for an ovs-vswitchd that is short of processor time.
const stressConfig = "[ovs]\novsdb_timeout = 60\n"

// newStressCloud has veths: unlike the lab's taps they queue nothing, so a packet meets the switch as it is sent. By
// default its leases would outlast any revocation that missed them.
func newStressCloud(t *testing.T, options lab.Options) cloud {
	t.Helper()
	options.L2Population, options.Lease, options.Config = true, cmp.Or(options.Lease, longLease), stressConfig+options.Config
	options.NICs = map[string]lab.NIC{}
	for _, port := range []string{"client", "near", "far", "other", "red-client", "red-near", "red-far"} {
		options.NICs[port] = lab.Veth
	}
	return newCloud(t, redPorts+bystanderPorts, options)
}

func TestRevocationUnderLoad(t *testing.T) {
	c := newStressCloud(t, lab.Options{})
	c.revocationsUnderLoad(floodFromRed)
	c.step("a reused ifindex, ofport and address inherit nothing", cloud.reusedPort)
	c.step("a reused local VLAN inherits nothing", cloud.reusedVLAN)
}

func floodFromRed(t *torrent) { t.floodFrom("red-client", "red-far") }

// revocationsUnderLoad calls prepare before each revocation, to have the torrent's lanes fast.
func (c cloud) revocationsUnderLoad(prepare func(*torrent)) {
	own := c.VM("client").IPv4()
	c.step("a rule", func(c cloud) {
		c.cutUnderLoad(own, prepare, func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	})
	c.step("a group member", func(c cloud) {
		c.Edit(func(f *topology.File) {
			f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "friends"})
			f.Port("client").SecurityGroups = []string{"clients", "friends"}
			f.Port("other").SecurityGroups = []string{"clients", "friends"}
			f.SecurityGroup("servers").Rules = []topology.Rule{{Direction: model.Ingress, RemoteGroup: "friends"}}
		})
		c.cutUnderLoad(own, prepare, func(f *topology.File) { f.Port("client").SecurityGroups = []string{"clients"} })
	})
	c.step("an address pair", func(c cloud) {
		pair := c.pairAddress(c.VM("client"))
		c.Must(c.VM("client").AddAddress(lab.GuestNIC, netip.PrefixFrom(pair, pair.BitLen())))
		c.cutUnderLoad(pair, prepare, func(f *topology.File) { f.Port("client").AddressPairs = nil })
	})
	c.step("a port", func(c cloud) {
		c.cutUnderLoad(own, prepare, func(f *topology.File) {
			f.Ports = slices.DeleteFunc(f.Ports, func(p topology.Port) bool { return p.Name == "client" })
		})
	})
}

// openFrom opens UDP from one of the client's addresses to each server.
func (c cloud) openFrom(source netip.Addr) (flows []*flow) {
	c.Helper()
	for _, server := range servers {
		from := endpoint{c.VM("client"), netip.AddrPortFrom(source, c.FreshPort())}
		flows = append(flows, c.connect("udp", from, c.endpoint(server, c.FreshPort())))
	}
	return flows
}

func (c cloud) cutUnderLoad(source netip.Addr, prepare func(*torrent), revoke func(*topology.File)) {
	flows := c.openFrom(source)
	t := c.torrent(c.bothWays(flows...))
	prepare(t)
	if source != c.VM("client").IPv4() {
		// An address pair says what a port may send from, and nothing about what it may be sent.
		t.lanes = []*lane{t.lanes[0], t.lanes[2]}
	}
	t.wantCut(c.switchReporters(), func() { c.Edit(revoke) })
}

// reusedPort has the servers go on answering a client whose place another port has taken.
func (c cloud) reusedPort() {
	flows := c.openFrom(c.VM("client").IPv4())
	first := c.torrent(c.bothWays(flows...))
	first.awaitFast()
	first.stop()

	c.Must(c.HandOver(c.Deadline(), "client", "heir"))
	var answers []*lane
	for _, f := range flows {
		own, server := netip.MustParseAddrPort(f.client.LocalAddr().String()), netip.MustParseAddrPort(f.server.LocalAddr().String())
		f.client = c.dial("udp", endpoint{c.VM("heir"), own}, endpoint{addr: server})
		answers = append(answers, c.lane(f.server, f.client, f.nodes))
	}
	c.torrent(answers).wantCut(c.switchReporters(), func() {
		c.Edit(func(f *topology.File) { f.Port("client").Name = "heir" })
	})
	c.Cleanup(func() { c.Must(c.Unplug(c.Deadline(), "heir")) })
	// The same answers arrive, and are fast, once the heir has asked for them itself.
	c.torrent(c.bothWays(flows...)).awaitFast()
}

// addNetwork gives node1 a network with a client and a server, and returns its local VLAN.
func (c cloud) addNetwork(name string, vni model.SegmentID) (vlan model.LocalVLAN, remove func()) {
	c.Helper()
	undo := c.Edit(func(f *topology.File) {
		f.Networks = append(f.Networks, topology.Network{Name: name, Type: model.NetworkVXLAN, VNI: vni})
		for _, original := range []string{"client", "near"} {
			port := *f.Port(original)
			port.Name, port.Network = name+"-"+original, name
			f.Ports = append(f.Ports, port)
		}
	})
	ports := c.Status(c.Member("node1")).Ports
	vlan = ports[slices.IndexFunc(ports, func(p admin.Port) bool { return p.Network == model.NetworkID(name) })].LocalVLAN
	return vlan, func() {
		c.Must(c.Unplug(c.Deadline(), name+"-client"))
		c.Must(c.Unplug(c.Deadline(), name+"-near"))
		undo()
	}
}

// reusedVLAN has a network leave while the agent is dead, so that nothing is cleaned up after it.
func (c cloud) reusedVLAN() {
	node, from, to := c.Member("node1"), c.FreshPort(), c.FreshPort()
	vlan, remove := c.addNetwork("old", 300)
	c.wantFast(c.connect("tcp", c.endpoint("old-client", from), c.endpoint("old-near", to)))
	segment := &layers.TCP{SrcPort: layers.TCPPort(to), DstPort: layers.TCPPort(from), ACK: true, Window: 1000}
	answer := frames{"an answer": c.ipFrame(identity4(c.VM("near")), identity4(c.VM("client")), layers.IPProtocolTCP, segment)}
	c.wire("old-near", "old-client").wantPassed(answer)

	node.L2.Kill()
	remove()
	// The first start sweeps the VLAN's flows, and only the second finds it free.
	c.startAgents()
	node.L2.Kill()
	c.startAgents()
	if len(c.conntrack(node, to)) == 0 {
		c.Fatal("the old connection has gone before its zone is reused")
	}
	if reused, _ := c.addNetwork("new", 301); reused != vlan {
		c.Fatalf("the new network has local VLAN %d, and the old one had %d", reused, vlan)
	}
	c.wire("new-near", "new-client").wantDropped(answer)
	c.wantFast(c.connect("tcp", c.endpoint("new-client", from), c.endpoint("new-near", to)))
}

func newStressRouterLab(t *testing.T) *routerLab {
	t.Helper()
	r := newRouterLab(t, lab.Options{Accelerate: true, L2Population: true, Lease: longLease})
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	return r
}

func TestFloatingIPRevocationUnderLoad(t *testing.T) {
	r := newStressRouterLab(t)
	flood := r.torrent(r.floatingLanes())
	flood.floodFrom("green1", "green2")
	r.wantFloatingIPsCut(flood)
}

// floatingLanes lead both ways between the outside and each floating IP.
func (r *routerLab) floatingLanes() (lanes []*lane) {
	r.Helper()
	for i, vm := range []string{"near", "far"} {
		outside, inside := netip.AddrPortFrom(netip.MustParseAddr("203.0.113.1"), r.FreshPort()), r.endpoint(vm, r.FreshPort())
		floating := netip.AddrPortFrom(r.router().FloatingIPs[i].Address, inside.addr.Port())
		lanes = append(lanes, r.bothWays(&flow{
			client: r.cloud.dial("udp", endpoint{&lab.VM{Namespace: r.Outside}, outside}, endpoint{addr: floating}),
			server: r.cloud.dial("udp", inside, endpoint{addr: outside}),
			nodes:  uint64(i + 1),
		})...)
	}
	// Under emulation, a torrent would leave the router no time to find its neighbours.
	for _, l := range lanes {
		r.Await(func() error {
			offer(l.from, make([]byte, 8))
			if l.drain(); l.arrived.Load() == 0 {
				return fmt.Errorf("%s: nothing arrives", l.name)
			}
			return nil
		})
	}
	return lanes
}

// wantFloatingIPsCut relies on the outside's sockets taking nothing from the router's own address.
func (r *routerLab) wantFloatingIPsCut(t *torrent) {
	r.Helper()
	t.wantCut([]reporter{func(ctx context.Context) (admin.Sync, error) {
		status, err := r.Here.RoutingStatus(ctx)
		return status.Sync, err
	}}, func() { r.Edit(func(f *topology.File) { f.Router("r1").FloatingIPs = nil }) })
}
