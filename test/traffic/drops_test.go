//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// closedPort is allowed by no ingress rule of cloudTopology.
const closedPort = 6000

var stranger = netip.MustParseAddr("10.0.0.99")

func TestDropsBehindTheHybridFirewall(t *testing.T) {
	newCloud(t, bystanderPorts, lab.Options{Firewall: model.HybridFirewall}).countedDrops()
}

// dropsOf returns what a port's node has counted.
func (c cloud) dropsOf(port string) model.Drops {
	c.Helper()
	for _, p := range c.Status(c.Member(c.VM(port).Node.Name)).Ports {
		if string(p.ID) == port {
			return p.Drops
		}
	}
	c.Fatalf("status lacks port %s", port)
	return nil
}

// wantCounted sends a frame many times. The guests' kernels add a few drops of their own, such as of MLD.
func (c cloud) wantCounted(from, at string, reason model.DropReason, frame []byte) {
	c.Helper()
	const copies = 40
	w, before := c.wire(from, "near"), c.dropsOf(at)
	defer w.close()
	for range copies {
		w.send(frame)
	}
	var after model.Drops
	c.Await(func() error {
		if after = c.dropsOf(at); after[reason] < before[reason]+copies {
			return fmt.Errorf("%s has gone from %v to %v, after %d frames to be counted as %s", at, before, after, copies, reason)
		}
		return nil
	})
	if after.Total()-before.Total() >= 2*copies {
		c.Errorf("%s has gone from %v to %v, after only %d frames", at, before, after, copies)
	}
}

// invalidFrame has a SYN and a FIN.
func (c cloud) invalidFrame(from, to identity) []byte {
	return c.ipFrame(from, to, layers.IPProtocolTCP, &layers.TCP{SrcPort: layers.TCPPort(c.FreshPort()), DstPort: 5000, SYN: true, FIN: true})
}

func (c cloud) countedDrops() {
	client, near, far := identity4(c.VM("client")), identity4(c.VM("near")), identity4(c.VM("far"))
	sound := c.udpFrame(client, near, c.FreshPort(), 7)
	c.wantCounted("client", "near", model.DropNoRule, c.udpFrame(client, near, c.FreshPort(), closedPort))
	c.wantCounted("client", "far", model.DropNoRule, c.udpFrame(client, far, c.FreshPort(), closedPort))
	c.wantCounted("near", "near", model.DropNoRule, c.udpFrame(near, client, c.FreshPort(), closedPort))
	c.wantCounted("client", "client", model.DropSpoofed, c.udpFrame(identity{client.mac, stranger}, near, c.FreshPort(), 7))
	c.wantCounted("client", "client", model.DropSpoofed, c.arpFrame(client.mac, identity{client.mac, stranger}, near))
	c.wantCounted("client", "client", model.DropSpoofed, c.udpFrame(client, near, 67, 68))
	c.wantCounted("client", "client", model.DropSpoofed, slices.Concat(sound[:12], []byte{0x81, 0, 0, 9}, sound[12:]))
	c.wantCounted("near", "near", model.DropInvalid, c.invalidFrame(near, client))

	undo := c.Edit(func(f *topology.File) { f.Port("other").AdminUp = new(false) })
	c.wantCounted("other", "other", model.DropUnbound, c.udpFrame(identity4(c.VM("other")), near, c.FreshPort(), 7))
	before := c.dropsOf("other")[model.DropUnbound]
	undo()
	if after := c.dropsOf("other")[model.DropUnbound]; after < before {
		c.Errorf("the count has fallen from %d to %d since the port is wired", before, after)
	}

	c.Must(labtest.Matches(c.Exec("busybox", "wget", "-qO-", "http://"+model.DefaultL2MetricsAddress+"/metrics"),
		`(?s)shunt_drops_total\{agent="l2",reason="invalid"\} [1-9].*shunt_port_drops_total\{agent="l2",port="client",reason="spoofed"\} [1-9]`))
	c.Must(labtest.Matches(labtest.Value(c.Here.Shunt(c.Deadline(), "status"))(c), `\nnear +- +[1-9]\d+ +\d+ +[1-9]\d+ +0 +\d+\n`))
}

// overTheLimit sends until the limit of the port "other" has dropped something.
func (c cloud) overTheLimit(limit topology.QoSLimit) {
	c.Helper()
	defer c.Edit(func(f *topology.File) { f.Port("other").QoS.Egress = limit })()
	w, before := c.wire("other", "near"), c.dropsOf("other")[model.DropRateLimit]
	defer w.close()
	frame, sent := c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 7), uint64(0)
	var dropped uint64
	c.Await(func() error {
		for range 2000 {
			w.send(frame)
			sent++
		}
		if dropped = c.dropsOf("other")[model.DropRateLimit] - before; dropped == 0 {
			return fmt.Errorf("none of %d frames is counted as over %+v", sent, limit)
		}
		return nil
	})
	const guestsOwn = 20
	if arrived := uint64(w.copies(frame)); dropped+arrived > sent+guestsOwn {
		c.Errorf("of %d frames, %d have arrived and %d are counted as over %+v", sent, arrived, dropped, limit)
	}
}
