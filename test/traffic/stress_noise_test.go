//go:build e2e

package traffic_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mdlayher/packet"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// smallCache is as many flows as the cache holds in TestNoisyNeighbour.
const smallCache = 4096

func TestNoisyNeighbour(t *testing.T) {
	c := newStressCloud(t, lab.Options{Config: fmt.Sprintf("[fastpath]\nmax_flows = %d", smallCache)})
	c.step("changing rules cost the other ports no hits", cloud.changingRules)
	c.step("many flows leave the others' connections fast", func(c cloud) { c.manyFlows(5 * smallCache) })
	c.step("a port that holds the cache makes room", cloud.cacheHeld)
}

// A noise is a port that opens UDP flows to the address pair of another, where no kernel answers.
type noise struct {
	c      cloud
	sender syscall.RawConn
	sink   *packet.Conn
	frame  []byte
	next   int
	// period is the number of flows after which the first comes again.
	period int
}

// Offsets in a UDP frame over IPv4.
const (
	frameDestination = 30
	frameSourcePort  = 34
	framePort        = 36
	frameChecksum    = 40
)

// noiseBurst fits into every queue on the way, so that what is tested is not whether OVS is overloaded.
const noiseBurst = 64

func (c cloud) noise(from, to string, period int) *noise {
	c.Helper()
	sender, err := c.VM(from).ListenFrames(lab.GuestNIC)
	c.Must(err)
	sink, err := c.VM(to).ListenFrames(lab.GuestNIC)
	c.Must(err)
	c.Cleanup(func() { sender.Close(); sink.Close() })
	frame := c.udpFrame(identity4(c.VM(from)), identity{c.VM(to).MAC, c.pairAddress(c.VM(to))}, 0, 0)
	clear(frame[frameChecksum:][:2])
	return &noise{c: c, sender: c.raw(sender), sink: sink, frame: frame, period: period}
}

// burst sends one packet on each of the next flows, and returns how many have arrived in time.
func (n *noise) burst(limit time.Duration) (arrived int) {
	n.c.Helper()
	for range noiseBurst {
		binary.BigEndian.PutUint16(n.frame[frameSourcePort:], uint16(10000+n.next/1000))
		binary.BigEndian.PutUint16(n.frame[framePort:], uint16(5000+n.next%1000))
		offer(n.sender, n.frame)
		n.next = (n.next + 1) % n.period
	}
	n.c.Must(n.sink.SetReadDeadline(time.Now().Add(limit)))
	for got := make([]byte, minFrame); arrived < noiseBurst; {
		if _, _, err := n.sink.ReadFrom(got); err != nil {
			break
		}
		if bytes.Equal(got[frameDestination:frameSourcePort], n.frame[frameDestination:frameSourcePort]) {
			arrived++
		}
	}
	return arrived
}

// deliver sends until so many packets have arrived, and calls between after each burst.
func (n *noise) deliver(packets int, between func()) {
	n.c.Helper()
	for arrived, lost := 0, 0; arrived < packets; between() {
		got := n.burst(time.Second)
		if arrived, lost = arrived+got, lost+noiseBurst-got; lost > packets/2 {
			n.c.Fatalf("%d packets of the noise have arrived, and %d have not", arrived, lost)
		}
	}
}

// tallies returns the hits and misses of what each port has sent.
func (c cloud) tallies() map[string]admin.Acceleration {
	c.Helper()
	all := map[string]admin.Acceleration{}
	for _, member := range c.Members {
		for _, port := range c.Status(member).Ports {
			all[string(port.ID)] = port.Acceleration
		}
	}
	return all
}

// hitsOver returns an error unless the client and both servers hit with over that share of what they send meanwhile.
func (c cloud) hitsOver(share float64, meanwhile func()) error {
	c.Helper()
	before := c.tallies()
	meanwhile()
	after, report, enough := c.tallies(), []string{}, true
	for _, port := range append([]string{"client"}, servers...) {
		hits, misses := after[port].Hits-before[port].Hits, after[port].Misses-before[port].Misses
		enough = enough && float64(hits) > share*float64(hits+misses)
		report = append(report, fmt.Sprintf("%s has %d hits and %d misses", port, hits, misses))
	}
	if !enough {
		return fmt.Errorf("want over %g%% hits, but %s", 100*share, strings.Join(report, ", "))
	}
	c.Log(strings.Join(report, ", "))
	return nil
}

// connections opens TCP to both servers. What it returns makes round trips on each.
func (c cloud) connections() (flows []*flow, exchange func(rounds int)) {
	c.Helper()
	flows = []*flow{c.open("tcp", "near"), c.open("tcp", "far")}
	return flows, func(rounds int) {
		c.Helper()
		for _, f := range flows {
			c.Must(f.exchange(rounds))
		}
	}
}

// mapMemory returns the bytes that the kernel has charged for a node's pinned maps.
func (c cloud) mapMemory(member *lab.Member) (sum uint64) {
	c.Helper()
	pins, err := os.ReadDir(member.Path(model.DefaultPinPath))
	c.Must(err)
	for _, pin := range slices.DeleteFunc(pins, os.DirEntry.IsDir) {
		charged, _ := c.pinnedMap(member, pin.Name()).Memlock()
		sum += charged
	}
	return sum
}

func (c cloud) manyFlows(count int) {
	// An agent's heap comes and goes by a few MiB, whatever it does.
	const agentSlack = 8 << 20
	flows, exchange := c.connections()
	// These cross the noise while it is on its way, and fail if they lose a datagram.
	amid := []*flow{c.open("udp", "near"), c.open("udp", "far")}
	flows = append(flows, amid...)
	c.wantFast(flows...)
	crossings := func() (sum uint64) {
		for _, f := range flows {
			sum += uint64(f.messages.Load()) * f.nodes
		}
		return sum
	}
	type state struct{ agent, maps, full uint64 }
	look := func(member *lab.Member) state {
		agent, err := member.L2.Process.AnonymousMemory()
		c.Must(err)
		return state{agent, c.mapMemory(member), c.Status(member).FastPath.CacheFull}
	}
	var before []state
	for _, member := range c.Members {
		before = append(before, look(member))
	}

	// No flow of the noise has a second packet, so every hit is a neighbour's. The ports' tallies leave out the tunnel.
	hits, packets, start := c.hits(), crossings(), time.Now()
	c.Must(c.hitsOver(0.9, func() {
		c.during(amid, func() { c.noise("other", "far", 2*count).deliver(count, func() { exchange(1) }) })
	}))
	if hits, packets = c.hits()-hits, crossings()-packets; hits <= packets*9/10 {
		c.Errorf("%d hits for %d packets", hits, packets)
	}
	c.Logf("%d flows in %s", count, time.Since(start).Round(time.Second))

	for i, member := range c.Members {
		was, now := before[i], look(member)
		c.Logf("%s went from %+v to %+v", member.Name, was, now)
		if now.full == was.full {
			c.Errorf("the noise has not filled the cache of %s", member.Name)
		}
		if now.agent > was.agent+agentSlack || now.maps > was.maps {
			c.Errorf("%s has grown", member.Name)
		}
	}
	_, exchange = c.connections()
	exchange(1)
}

// cacheHeld has the noise renew more flows than the cache holds, so that no entry ever comes free.
func (c cloud) cacheHeld() {
	n := c.noise("other", "far", 4*smallCache)
	n.deliver(n.period, func() {})
	_, exchange := c.connections()
	c.Await(func() error {
		return c.hitsOver(0.9, func() { n.deliver(smallCache, func() { exchange(1) }) })
	})
}

// changingRules would see 2.5% of misses if each change cost the others only their leases.
func (c cloud) changingRules() {
	const changes, rounds = 30, 40
	node := c.Member("node1")
	c.Edit(func(f *topology.File) {
		f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "changing"})
		f.Port("other").SecurityGroups = []string{"changing", "barrier"}
	})
	flows, exchange := c.connections()
	c.wantFast(flows...)
	var allowed uint16
	start, pace := time.Now(), time.Tick(100*time.Millisecond)
	c.Must(c.hitsOver(0.99, func() {
		for i := range changes {
			allowed = c.FreshPort()
			rule := topology.Rule{Direction: model.Ingress, Protocol: topology.UDP, Ports: topology.PortRange{Min: allowed, Max: allowed}}
			if i%2 == 0 {
				rule.RemoteGroup = "servers"
			}
			c.Topology.SecurityGroup("changing").Rules = []topology.Rule{rule}
			c.announce(node)
			exchange(rounds)
			<-pace
		}
	}))
	c.Logf("%.1f changes a second", changes/time.Since(start).Seconds())

	c.Must(c.Apply(c.Deadline(), c.Topology))
	w := c.wire("bare", "other")
	w.wantPassed(frames{"what the last rule allows": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), allowed)})
	w.wantDropped(frames{"what the one before it allowed": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), allowed-1)})
}

// announce returns once the L2 agent has taken the topology up, without waiting for it to be in force.
func (c cloud) announce(member *lab.Member) {
	c.Helper()
	text, err := c.Topology.Marshal()
	c.Must(err)
	before := c.Status(member).Sync.Revision
	c.Must(member.WriteFile(lab.TopologyPath, string(text)))
	c.Must(member.L2.Process.Signal(syscall.SIGHUP))
	c.Await(func() error {
		if c.Status(member).Sync.Revision == before {
			return fmt.Errorf("%s is still at revision %d", member.Name, before)
		}
		return nil
	})
}

func TestConnectionLimit(t *testing.T) {
	const limit = 5 * noiseBurst
	c := newStressCloud(t, lab.Options{Config: fmt.Sprintf("[shunt]\nmax_network_connections = %d", limit)})
	node := c.Member("node1")
	// The limits are not in OVSDB.
	c.Must(node.RestartVSwitchd(c.Deadline()))
	c.Await(func() error {
		if limits := c.Command(node.Namespace, "ovs-appctl", "dpctl/ct-get-limits", "zone=1"); !strings.Contains(limits, fmt.Sprint("limit=", limit)) {
			return fmt.Errorf("OVS has the limits %q", limits)
		}
		return nil
	})
	c.Must(c.Sync(c.Deadline()))
	if c.Datapath == model.UserspaceDatapath { // The kernel's table is the whole machine's.
		c.Command(node.Namespace, "ovs-appctl", "dpctl/ct-set-maxconns", fmt.Sprint(2*limit))
	}
	open := c.open("tcp", "near")
	c.Must(open.exchange(1))

	n := c.noise("other", "near", 1<<20)
	n.deliver(noiseBurst, func() {})
	for range 4 * limit / noiseBurst {
		n.burst(50 * time.Millisecond)
	}
	c.Must(c.connect("tcp", c.endpoint("red-client", c.FreshPort()), c.endpoint("red-near", c.FreshPort())).exchange(batch))
	c.Must(open.exchange(batch))
	table := c.Command(node.Namespace, "ovs-appctl", "dpctl/dump-conntrack")
	if count := strings.Count(table, fmt.Sprintf("dst=%s,", c.pairAddress(c.VM("near")))); count > limit {
		c.Errorf("the noise has %d connections, over the limit of %d", count, limit)
	}
}
