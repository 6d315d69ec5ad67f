//go:build e2e && stock

package neutron

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

var paritySeed = flag.Uint64("parity.seed", 1, "chooses the networks, groups and probes that are compared with the stock agent")

// A prober sends frames from guests and records where they arrive. A switch must not change a frame, so they are
// recognised by their bytes.
type prober struct {
	*parityCloud
	sockets map[*guest]*packet.Conn

	mu       sync.Mutex
	arrivals map[string][]*guest
	// news tells a waiter that arrivals has changed.
	news chan struct{}
}

func newProber(c *parityCloud) *prober {
	c.Helper()
	p := &prober{parityCloud: c, sockets: map[*guest]*packet.Conn{}, arrivals: map[string][]*guest{}, news: make(chan struct{}, 1)}
	for _, g := range c.guests() {
		socket := labtest.Value(g.ListenFrames(lab.GuestNIC))(c)
		c.Cleanup(func() { socket.Close() })
		// No barrier waits for a guest that only gets flooded copies, so it may fall behind.
		c.Must(labtest.Value(socket.SyscallConn())(c).Control(func(fd uintptr) {
			c.Must(unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
		}))
		p.sockets[g] = socket
		go p.record(g, socket)
	}
	return p
}

func (p *prober) record(g *guest, socket *packet.Conn) {
	for buffer := make([]byte, 2048); ; {
		size, _, err := socket.ReadFrom(buffer)
		if err != nil {
			return
		}
		frame := fingerprint(buffer[:size])
		p.mu.Lock()
		p.arrivals[frame] = append(p.arrivals[frame], g)
		p.mu.Unlock()
		select {
		case p.news <- struct{}{}:
		default:
		}
	}
}

func (p *prober) receivers(frame []byte) []*guest {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.arrivals[fingerprint(frame)])
}

func (p *prober) send(from *guest, frame []byte) {
	p.Helper()
	labtest.Value(p.sockets[from].WriteTo(frame, &packet.Addr{HardwareAddr: net.HardwareAddr(frame[:6])}))(p)
}

// A hop is the way from one guest to another.
type hop struct{ from, to *guest }

// greet sends an ARP reply along each hop, which every firewall lets through, and waits for them all.
func (p *prober) greet(hops []hop, broadcast bool, limit time.Duration) error {
	p.Helper()
	frames := make([][]byte, len(hops))
	for i, h := range hops {
		c := p.converse(h.from.own(model.IPv4), h.to.own(model.IPv4))
		if broadcast {
			c.server.mac = everyone[model.IPv4].mac
		}
		c.arpReply()
		frames[i] = c.turns[0].frame
		p.send(h.from, frames[i])
	}
	timeout := time.After(limit)
	for i, h := range hops {
		for !slices.Contains(p.receivers(frames[i]), h.to) {
			select {
			case <-p.news:
			case <-timeout:
				return fmt.Errorf("ARP from %s does not reach %s", h.from, h.to)
			}
		}
	}
	return nil
}

// barrier returns once all that was sent along the hops has arrived or been dropped. OVS reorders the frames of one
// batch, so a greeting may overtake them on each of the two nodes. The third cannot.
func (p *prober) barrier(hops []hop) {
	p.Helper()
	for range 3 {
		p.Must(p.greet(hops, false, patience/4))
	}
}

// awaitPaths waits until every guest reaches its neighbours, by unicast and by flooding.
func (p *prober) awaitPaths() {
	p.Helper()
	for from, to := range p.neighbours {
		for _, broadcast := range []bool{true, false} {
			p.AwaitThat("the networks are whole", func() error { return p.greet([]hop{{from, to}}, broadcast, silence) })
		}
	}
}

// A verdict has a character for each turn of a conversation: '+' if its frame arrived, and '-' if not.
type verdict string

func (v verdict) allowed() bool { return v[0] == '+' }

func (p probe) hop(t turn) hop {
	if t.reply {
		return hop{p.to, p.from}
	}
	return hop{p.from, p.to}
}

// run plays the probes, a batch at a time. A batch fits into every queue on its way.
func (p *prober) run(probes []probe) []verdict {
	p.Helper()
	const batchSize = 60
	for batch := range slices.Chunk(probes, batchSize) {
		for turn := 0; ; turn++ {
			var hops []hop
			for _, probe := range batch {
				if turn >= len(probe.turns) {
					continue
				}
				h := probe.hop(probe.turns[turn])
				p.send(h.from, probe.turns[turn].frame)
				if !slices.Contains(hops, h) {
					hops = append(hops, h)
				}
			}
			if len(hops) == 0 {
				break
			}
			p.barrier(hops)
		}
	}
	verdicts := make([]verdict, len(probes))
	for i, probe := range probes {
		verdicts[i] = p.verdictOn(probe)
	}
	return verdicts
}

func (p *prober) verdictOn(probe probe) (v verdict) {
	p.Helper()
	for _, t := range probe.turns {
		receivers := p.receivers(t.frame)
		if i := slices.IndexFunc(receivers, func(g *guest) bool { return g.tenant != probe.from.tenant }); i >= 0 {
			p.Errorf("%s leaked to %s, on another network", probe, receivers[i])
		}
		if slices.Contains(receivers, probe.hop(t).to) {
			v += "+"
		} else {
			v += "-"
		}
	}
	return v
}

// reset forgets what has arrived, and has the nodes forget every connection.
func (p *prober) reset() {
	p.Helper()
	for _, n := range p.nodes {
		labtest.Value(n.Run(p.Context(), "sh", "-ec", "ovs-appctl "+lab.EmptyCache+"; ovs-appctl dpctl/flush-conntrack"))(p)
		p.Must(n.Netlink.ConntrackTableFlush(netlink.ConntrackTable))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.arrivals)
}

// awaitStockAtRest waits until the stock agents have made a pass in which they found nothing to do.
func (c *parityCloud) awaitStockAtRest() {
	c.Helper()
	for _, n := range c.nodes {
		agent := n.running[stockL2]
		old := len(agent.Log())
		c.AwaitThat("the stock agent is at rest", func() error {
			return labtest.Contains(agent.Log()[old:], "{'regular': {'added': 0, 'updated': 0, 'removed': 0}}")
		})
	}
}

// wipeFirewall leaves nothing of the stock agent's work that could give a verdict in Shunt's name.
const wipeFirewall = `ovs-ofctl del-flows ` + lab.IntegrationBridge + `
for tool in iptables ip6tables; do for table in filter raw; do $tool -t $table -F; $tool -t $table -X; done; done
ipset flush`

func (c *parityCloud) replaceAgents(from, to program) {
	c.Helper()
	for _, n := range c.nodes {
		n.running[from].Kill()
		if from == stockL2 {
			labtest.Value(n.Run(c.Context(), "sh", "-ec", wipeFirewall))(c)
		}
		c.start(n, to)
	}
	for _, n := range c.nodes {
		c.awaitSync(n, to)
	}
}

func (c *parityCloud) hits() (sum uint64) {
	c.Helper()
	for _, n := range c.nodes {
		sum += labtest.Value(n.SwitchStatus(c.Context()))(c).FastPath.Hits
	}
	return sum
}

func TestSameVerdictsAsStock(t *testing.T) {
	// Without the ARP responder, which answers requests in the place of their receivers.
	forwarding := map[model.Firewall]string{model.OVSFirewall: "[agent]\nl2_population = true\n"}
	for firewall, options := range firewalls {
		t.Run(string(firewall), func(t *testing.T) {
			c := &parityCloud{site: newSite(t), dice: dice{rand.New(rand.NewPCG(*paritySeed, 0))}, firewall: firewall}
			for range 2 {
				n := c.addNodeWith(options + forwarding[firewall])
				c.start(n, stockL2)
				c.nodes = append(c.nodes, n)
			}
			c.generate()
			compareWithStock(newProber(c))
		})
	}
}

func compareWithStock(p *prober) {
	probes, stock := map[model.Family][]probe{}, map[model.Family][]verdict{}
	for _, family := range ipFamilies {
		probes[family] = p.generateProbes(family)
	}
	// The stock firewall's flows depend on the order in which ports came. Like Shunt, it starts with all of them there.
	p.replaceAgents(stockL2, stockL2)
	p.awaitPaths()
	p.awaitStockAtRest()
	p.reset()
	for _, family := range ipFamilies {
		stock[family] = p.run(probes[family])
		p.expectVariety(family, probes[family], stock[family])
		// Stock's Open vSwitch firewall hands a guest's VLAN tag to a filtered port if that happens to be on the same node.
		// The network is not transparent to VLANs, so Shunt must drop the frame wherever the receiver is.
		for i, probe := range probes[family] {
			if p.firewall == model.OVSFirewall && probe.topic == vlanTag && probe.from.node == probe.to.node && probe.to.filtering.secured() {
				stock[family][i] = "-"
			}
			// Stock's hybrid firewall does not filter a frame with a priority tag.
			if p.firewall == model.HybridFirewall && probe.topic == priorityTag && probe.from.filtering.secured() {
				stock[family][i] = "-"
			}
		}
	}

	previous := stockL2
	for _, agent := range []program{shuntL2.unaccelerated(), shuntL2} {
		p.replaceAgents(previous, agent)
		previous = agent
		p.awaitPaths()
		p.reset()
		for _, family := range ipFamilies {
			before := p.hits()
			verdicts := p.run(probes[family])
			hits := p.hits() - before
			round := fmt.Sprintf("IPv%d, accelerate=%t", family, agent.accelerate)
			p.Logf("%s: %d hits", round, hits)
			p.expectSame(round, probes[family], stock[family], verdicts)
			const leastHits = 500
			if agent.accelerate && hits < leastHits {
				p.Errorf("%s: the fast path was hit only %d times", round, hits)
			}
		}
	}
}

// expectVariety fails if the probes are too few, or too alike, for agreement to mean much.
func (c *parityCloud) expectVariety(family model.Family, probes []probe, verdicts []verdict) {
	c.Helper()
	type tally struct{ allowed, denied int }
	tallies, frames := map[string]tally{}, 0
	for i, p := range probes {
		frames += len(p.turns)
		place, claim := "across nodes", "rightful"
		if p.from.node == p.to.node {
			place = "local"
		}
		if p.spoofed {
			claim = "spoofed"
		}
		classes := []string{"all", place, claim, p.topic}
		if p.client.ip == p.from.pod(family) {
			classes = append(classes, "from a pod")
		}
		for _, class := range classes {
			t := tallies[class]
			if verdicts[i].allowed() && (class != fragmentedAnswer || !strings.Contains(string(verdicts[i]), "-")) {
				t.allowed++
			} else {
				t.denied++
			}
			tallies[class] = t
		}
	}
	c.Logf("IPv%d under the stock agent: %d probes of %d frames: %+v", family, len(probes), frames, tallies)
	for _, t := range topics {
		if tallies[t.name] == (tally{}) && c.comparableTopic(t, family) {
			c.Errorf("IPv%d: no probe is of the kind %q", family, t.name)
		}
	}
	for class, least := range map[string]int{"all": 500, "local": 150, "across nodes": 150, "rightful": 300, "spoofed": 10, "from a pod": 10, fragmentedAnswer: 10} {
		if t := tallies[class]; min(t.allowed, t.denied) < least {
			c.Errorf("IPv%d: %s probes are %+v, want at least %d of each", family, class, t, least)
		}
	}
}

func (c *parityCloud) expectSame(round string, probes []probe, stock, shunt []verdict) {
	c.Helper()
	const shownPerTopic = 5
	byTopic, total := map[string]int{}, 0
	var shown strings.Builder
	for i, p := range probes {
		if stock[i] == shunt[i] {
			continue
		}
		total++
		if byTopic[p.topic]++; byTopic[p.topic] <= shownPerTopic {
			fmt.Fprintf(&shown, "\nstock %s, Shunt %s: %s", stock[i], shunt[i], p)
		}
	}
	if total > 0 {
		c.Errorf("%s, seed %d: %d of %d verdicts differ: %v%s", round, *paritySeed, total, len(probes), byTopic, &shown)
	}
}
