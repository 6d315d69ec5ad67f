//go:build e2e

package l2_test

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/mdlayher/packet"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

var (
	everyone = model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	vxlan    = model.Segment{Type: model.NetworkVXLAN, ID: 100}
	vlan     = model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "external", ID: 300}
	flat     = model.Segment{Type: model.NetworkFlat, PhysicalNetwork: "external"}
)

// sharedNetwork is several nodes that share one network, and whose guests send only the frames that a test gives them.
type sharedNetwork struct {
	labtest.T
	nodes  []*node
	agents []*agent
	guests []*guest
	// witnesses has one guest for each node. They are in guests too.
	witnesses []*guest
	probes    *int
}

// guest is a VM on a port.
type guest struct {
	name string
	node int
	port model.Port
	// vm is for its device's name. Frames go through conn.
	vm   *lab.VM
	conn *packet.Conn

	mu    sync.Mutex
	heard [][]byte
}

func newSharedNetwork(t *testing.T, nodes int) *sharedNetwork {
	t.Helper()
	c, l := &sharedNetwork{T: labtest.T{TB: t, Patience: 20 * time.Second}, probes: new(int)}, labtest.New(t)
	for i := range nodes {
		added := labtest.Value(l.AddNode(labtest.For(t).Deadline(), fmt.Sprint("node", i), netip.Addr{}))(t)
		c.nodes = append(c.nodes, &node{labtest.For(t), added})
		c.witnesses = append(c.witnesses, c.plug("witness", i, 200+byte(i), "compute:nova"))
	}
	return c
}

// plug adds a guest, whose name gets the number of its node. Guests with one number have the same addresses.
func (c *sharedNetwork) plug(name string, node int, number byte, owner string) *guest {
	c.Helper()
	n := c.nodes[node]
	g := &guest{name: fmt.Sprint(name, node), node: node, port: model.Port{
		ID: model.PortID(name), Network: "net", MAC: model.MAC{0xfa, 5: number}, IPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 1, 0, number})},
		Owner: owner, AdminUp: true, PortSecurity: true, Groups: []model.GroupID{"open"},
	}}
	var err error
	g.vm, err = n.Plug(n.Deadline(), lab.VMSpec{Port: g.port.ID, MAC: g.port.MAC})
	n.Must(err)
	n.Must(g.vm.Sysctl("net/ipv6/conf/all/disable_ipv6", "1"))
	g.conn, err = g.vm.ListenFrames(lab.GuestNIC)
	n.Must(err)
	c.Cleanup(func() { g.conn.Close() })
	go g.listen()
	c.guests = append(c.guests, g)
	return g
}

func (g *guest) listen() {
	for buffer := make([]byte, 2048); ; {
		n, _, err := g.conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		g.mu.Lock()
		g.heard = append(g.heard, slices.Clone(buffer[:n]))
		g.mu.Unlock()
	}
}

// copies returns the frames that have arrived with a marker.
func (g *guest) copies(marker []byte) [][]byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(g.heard), func(frame []byte) bool { return !bytes.Contains(frame, marker) })
}

// with runs a subtest under agents of its own, which start on empty bridges.
func (c *sharedNetwork) with(name string, adjust func(*model.SwitchSettings), run func(*sharedNetwork)) {
	c.Subtest(name, func(t labtest.T) {
		sub := *c
		sub.T = t
		for _, n := range c.nodes {
			own := &node{labtest.For(t.TB), n.Node}
			sub.agents = append(sub.agents, own.startAgent(adjust, func(s *model.SwitchSettings) { s.DropFlowsOnStart = true }))
			own.run("ovs-appctl", "fdb/flush")
		}
		run(&sub)
	})
}

func dvrMAC(node int) model.MAC { return model.MAC{0xfa, 0x16, 0x3f, 5: byte(node)} }

// wire puts every guest on a segment. As l2population does, it names the VMs that are running, and no router's port.
func (c *sharedNetwork) wire(segment model.Segment) {
	c.Helper()
	in, out := model.Rule{Direction: model.Ingress, Family: model.IPv4}, model.Rule{Direction: model.Egress, Family: model.IPv4}
	open, client := &model.SecurityGroup{Rules: []model.Rule{in, out}}, &model.SecurityGroup{Rules: []model.Rule{out}}
	for i, a := range c.agents {
		forwarding, macs, ports := &model.Forwarding{}, &model.DVRMACs{Local: dvrMAC(i)}, answers()
		for j, other := range c.nodes {
			if j != i {
				forwarding.Flood, macs.Remote = append(forwarding.Flood, other.LocalIP), append(macs.Remote, dvrMAC(j))
			}
		}
		for _, g := range c.guests {
			port := g.port
			if port.Segment = segment; g.node == i {
				ports[port.ID] = &port
			} else if !port.NetworkOwned() && !port.Incoming && port.AdminUp {
				forwarding.Remotes = append(forwarding.Remotes, model.RemotePort{MAC: port.MAC, IPs: port.IPs, Peer: c.nodes[g.node].LocalIP})
			}
		}
		a.send(model.SwitchUpdate{
			Ports: ports, Groups: map[model.GroupID]*model.SecurityGroup{"open": open, "client": client}, DVRMACs: macs,
			Forwarding: map[model.NetworkID]*model.Forwarding{"net": forwarding}, Synced: true, TunnelsSynced: true,
		})
	}
	for _, a := range c.agents {
		a.awaitSync(inSync)
	}
	// The userspace datapath drops a tunnel's packets until it has resolved the peer.
	for node := range c.nodes {
		c.drain(node)
	}
}

// A frame is built around a marker by which its copies are recognised.
type frame func(marker []byte) []byte

func (g *guest) ip() netip.Addr { return g.port.IPs[0] }

// datagram is UDP from the guest's own addresses.
func (g *guest) datagram(mac model.MAC, ip netip.Addr) frame {
	return func(marker []byte) []byte {
		buffer := gopacket.NewSerializeBuffer()
		header := &layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolUDP, SrcIP: g.ip().AsSlice(), DstIP: ip.AsSlice()}
		udp := &layers.UDP{SrcPort: 9, DstPort: 9}
		_ = udp.SetNetworkLayerForChecksum(header)
		_ = gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, header, udp, gopacket.Payload(marker))
		return g.raw(mac, 0x0800, buffer.Bytes())(nil)
	}
}

func (g *guest) to(other *guest) frame { return g.datagram(other.port.MAC, other.ip()) }

func (g *guest) raw(to model.MAC, ether model.EtherType, payload []byte) frame {
	return func(marker []byte) []byte {
		return slices.Concat(to[:], g.port.MAC[:], []byte{byte(ether >> 8), byte(ether)}, payload, marker)
	}
}

func (g *guest) asksFor(ip netip.Addr) frame {
	return g.raw(everyone, 0x0806, slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, g.port.MAC[:], g.ip().AsSlice(), make([]byte, 6), ip.AsSlice()))
}

func (c *sharedNetwork) send(from *guest, f frame) (marker []byte) {
	c.Helper()
	*c.probes++
	marker = fmt.Appendf(nil, "<probe %d>", *c.probes)
	data := f(marker)
	if _, err := from.conn.WriteTo(data, &packet.Addr{HardwareAddr: data[:6]}); err != nil {
		c.Fatal(err)
	}
	return marker
}

// drain returns when a node's witness has been heard twice on every other node, so that earlier frames have arrived.
func (c *sharedNetwork) drain(node int) {
	c.Helper()
	from := c.witnesses[node]
	for range 2 {
		var markers [][]byte
		c.Await(func() error {
			markers = append(markers, c.send(from, from.datagram(everyone, netip.MustParseAddr("10.1.0.255"))))
			for _, w := range c.witnesses {
				if w != from && !slices.ContainsFunc(markers, func(m []byte) bool { return len(w.copies(m)) > 0 }) {
					return fmt.Errorf("%s does not hear %s", w.name, from.name)
				}
			}
			return nil
		})
	}
}

// probe sends a frame, and returns its marker once all its copies have arrived.
func (c *sharedNetwork) probe(from *guest, f frame) []byte {
	c.Helper()
	marker := c.send(from, f)
	c.drain(from.node)
	return marker
}

// expect waits until a frame reaches exactly these guests, each once, and returns the first one's copy.
func (c *sharedNetwork) expect(what string, from *guest, f frame, receivers ...*guest) (first []byte) {
	c.Helper()
	want := map[string]int{}
	for _, g := range receivers {
		want[g.name] = 1
	}
	c.Await(func() error {
		marker, got := c.probe(from, f), map[string]int{}
		for _, g := range c.guests {
			if copies := g.copies(marker); len(copies) > 0 {
				got[g.name] = len(copies)
			}
		}
		if !maps.Equal(got, want) {
			return fmt.Errorf("%s: arrived at %v, want %v", what, got, want)
		}
		if len(receivers) > 0 {
			first = receivers[0].copies(marker)[0]
		}
		return nil
	})
	return first
}

// others returns the guests that a broadcast should reach.
func (c *sharedNetwork) others(except ...*guest) []*guest {
	return slices.DeleteFunc(slices.Clone(c.guests), func(g *guest) bool { return slices.Contains(except, g) })
}

func firewall(kind model.Firewall) func(*model.SwitchSettings) {
	return func(s *model.SwitchSettings) { s.Firewall = kind }
}
