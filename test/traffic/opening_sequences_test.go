//go:build e2e && guest && soak

package traffic_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sync/errgroup"

	"shunt/agent/source/topology"
)

// A move is one packet of a sequence, such as "SYN". Its numbers follow from the earlier ones.
type move struct {
	from side
	kind string
}

const (
	// The servers' rules are gone during the second of a sequence's phases.
	sequencePhases = 3
	// pause is a move that lets the agent hand the connection over.
	pause = "pause"
)

// A sequence is what two ends send on one pair of ports.
type sequence struct {
	server string
	udp    bool
	// unruly says that it may have stray segments or lose its rules during a handshake, or open simultaneously on ports that
	// have been used. Conntrack and the fast path then differ in which segments they take for valid.
	unruly bool
	moves  []move
	// starts has the first move of each phase, and then their number.
	starts [sequencePhases + 1]int
}

// story reads moves such as ">SYN <SYN+ACK", of which the first is the client's.
func story(text string) (moves []move) {
	for word := range strings.FieldsSeq(text) {
		moves = append(moves, move{side(strings.IndexByte("><", word[0])), word[1:]})
	}
	return moves
}

var (
	handshakes   = []string{">SYN <SYN+ACK >ACK", ">SYN >SYN <SYN+ACK <SYN+ACK >ACK", ">SYN <SYN+ACK >SYN <SYN+ACK >ACK", ">SYN <RST+ACK >SYN <SYN+ACK >ACK"}
	simultaneous = []string{">SYN <SYN >SYN+ACK <SYN+ACK >ACK", ">SYN <SYN <SYN+ACK >SYN+ACK <ACK >ACK"}
	talk         = []string{">data <data >ACK", "<data >ACK", ""}
	endings      = []string{">FIN+ACK <FIN+ACK >ACK", "<FIN+ACK >ACK >data <ACK >FIN+ACK <ACK", ">RST", "<RST+ACK"}
)

func newSequence(random *rand.Rand) sequence {
	s := sequence{server: servers[random.IntN(len(servers))], udp: random.IntN(4) == 0}
	add := func(texts ...string) { s.moves = append(s.moves, story(texts[random.IntN(len(texts))])...) }
	// Strays and changes of the rules come from the move settled on.
	settled := 0
	insert := func(count int, kinds ...string) {
		for range count {
			s.moves = slices.Insert(s.moves, settled+random.IntN(len(s.moves)+1-settled), move{side(random.IntN(2)), kinds[random.IntN(len(kinds))]})
		}
	}
	if s.udp {
		for range 6 {
			add(">data", "<data", ">fragments", "<fragments")
		}
	} else {
		s.unruly = random.IntN(4) == 0
		for i := range 1 + random.IntN(2) {
			if i == 0 || s.unruly {
				add(slices.Concat(handshakes, simultaneous)...)
			} else {
				add(handshakes...)
			}
			if !s.unruly {
				settled = len(s.moves)
			}
			add(talk...)
			add(endings...)
		}
		insert(random.IntN(3), "SYN", "SYN+ACK", "ACK", "FIN+ACK", "FIN", "RST", "SYN+FIN")
	}
	insert(random.IntN(3), "ICMP", pause)
	for phase := 1; phase <= sequencePhases; phase++ {
		s.starts[phase] = len(s.moves)
	}
	if random.IntN(3) == 0 {
		s.starts[1] = settled + random.IntN(len(s.moves)-settled)
		s.starts[2] = min(s.starts[1]+2, len(s.moves))
	}
	return s
}

// keepsTheRules reports whether nothing has arrived from the server before something from the client, and nothing but
// ICMP errors while the rules were gone.
func (s sequence) keepsTheRules(arrived []bool) bool {
	for i := s.starts[1]; i < s.starts[2]; i++ {
		if arrived[i] && s.moves[i].kind != "ICMP" {
			return false
		}
	}
	first := slices.Index(arrived, true)
	return first < 0 || s.moves[first].from == clientSide
}

// describe shows the moves, with those that were lost in brackets.
func (s sequence) describe(arrived []bool) string {
	var words []string
	for i, m := range s.moves {
		word := "><"[m.from:m.from+1] + m.kind
		if !arrived[i] && m.kind != pause {
			word = "[" + word + "]"
		}
		if i == s.starts[1] || i == s.starts[2] {
			word = "| " + word
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func padding(size int) gopacket.Payload { return make([]byte, size) }

// framesOf returns the frames of each move. No two are equal. They use the address pairs, for which no kernel answers.
func (c cloud) framesOf(s sequence) (all [][][]byte) {
	var ends [2]identity
	for end, name := range []string{"client", s.server} {
		ends[end] = identity{c.VM(name).MAC, c.pairAddress(c.VM(name))}
	}
	port := c.FreshPort()
	ports, next := [2]uint16{port + 20000, port}, [2]uint32{1 << 20, 1 << 30}
	first := next
	packet := func(i int, m move) []byte {
		from, to := m.from, m.from.other()
		if s.udp {
			udp := &layers.UDP{SrcPort: layers.UDPPort(ports[from]), DstPort: layers.UDPPort(ports[to])}
			return c.ipFrame(ends[from], ends[to], layers.IPProtocolUDP, udp, padding(100+i))
		}
		has := func(flag string) bool { return strings.Contains(m.kind, flag) }
		tcp := &layers.TCP{
			SrcPort: layers.TCPPort(ports[from]), DstPort: layers.TCPPort(ports[to]), Window: uint16(10000 + i), Seq: next[from],
			SYN: has("SYN"), FIN: has("FIN"), RST: has("RST"), ACK: has("ACK") || has("data"),
		}
		if tcp.ACK {
			tcp.Ack = next[to]
		}
		var payload gopacket.Payload
		switch {
		case tcp.SYN:
			tcp.Seq, next[from] = first[from], max(next[from], first[from]+1)
		case has("data"):
			payload = padding(100)
			next[from] += 100
		case tcp.FIN && tcp.ACK:
			next[from]++
		}
		return c.ipFrame(ends[from], ends[to], layers.IPProtocolTCP, tcp, payload)
	}
	const ethernetSize, ipSize = 14, 20
	for i, m := range s.moves {
		from, to := ends[m.from], ends[m.from.other()]
		var frames [][]byte
		switch m.kind {
		case pause:
		case "ICMP":
			icmp := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeDestinationUnreachable, layers.ICMPv4CodePort)}
			quoted := packet(i, move{m.from.other(), "ACK"})[ethernetSize:][:2*ipSize]
			frames = append(frames, c.ipFrame(from, to, layers.IPProtocolICMPv4, icmp, gopacket.Payload(quoted)))
		case "fragments":
			const cut = 80
			datagram := packet(i, m)[ethernetSize+ipSize:]
			ethernet := &layers.Ethernet{SrcMAC: from.mac[:], DstMAC: to.mac[:], EthernetType: layers.EthernetTypeIPv4}
			ip := &layers.IPv4{
				Version: 4, TTL: 64, Protocol: layers.IPProtocolUDP, SrcIP: from.ip.AsSlice(), DstIP: to.ip.AsSlice(),
				Id: port<<4 + uint16(i), Flags: layers.IPv4MoreFragments,
			}
			frames = append(frames, c.serialize(ethernet, ip, gopacket.Payload(datagram[:cut])))
			ip.Flags, ip.FragOffset = 0, cut/8
			frames = append(frames, c.serialize(ethernet, ip, gopacket.Payload(datagram[cut:])))
		default:
			if m.kind == "SYN" && m.from == clientSide && i > 0 && s.ended(i) {
				first = [2]uint32{next[0] + 1<<16, next[1] + 1<<16}
			}
			frames = append(frames, packet(i, m))
		}
		all = append(all, frames)
	}
	return all
}

// ended reports whether a FIN or an RST has come since the client's last SYN before a move.
func (s sequence) ended(before int) bool {
	for _, m := range slices.Backward(s.moves[:before]) {
		if m.kind == "FIN+ACK" || strings.Contains(m.kind, "RST") {
			return true
		}
		if m == (move{clientSide, "SYN"}) {
			break
		}
	}
	return false
}

// fates plays the sequences on fresh ports, and returns which of their moves have arrived.
func (c cloud) fates(sequences []sequence) (arrived [][]bool) {
	wires := map[string][2]*wire{}
	for _, server := range servers {
		wires[server] = [2]*wire{c.wire("client", server), c.wire(server, "client")}
		defer wires[server][clientSide].close()
		defer wires[server][serverSide].close()
	}
	frames := make([][][][]byte, len(sequences))
	for i, s := range sequences {
		frames[i] = c.framesOf(s)
	}
	hasArrived := func(i, step int) bool {
		s, sent := sequences[i], frames[i][step]
		return len(sent) > 0 && wires[s.server][s.moves[step].from].copies(sent[0]) > 0
	}
	play := func(phase int) {
		var group errgroup.Group
		group.SetLimit(24)
		for i, s := range sequences {
			group.Go(func() error {
				for step := s.starts[phase]; step < s.starts[phase+1]; step++ {
					for _, frame := range frames[i][step] {
						wires[s.server][s.moves[step].from].send(frame)
					}
					for end := time.Now().Add(1200 * time.Millisecond); !hasArrived(i, step) && time.Now().Before(end); {
						time.Sleep(40 * time.Millisecond)
					}
				}
				return nil
			})
		}
		c.Must(group.Wait())
	}
	c.amidBarriers(func() {
		play(0)
		undo := c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
		play(1)
		undo()
		play(2)
	})
	for i, s := range sequences {
		arrived = append(arrived, make([]bool, len(s.moves)))
		for step := range s.moves {
			arrived[i][step] = hasArrived(i, step)
		}
	}
	return arrived
}

func (c cloud) sameFates(seed uint64) {
	random, sequences := rand.New(rand.NewPCG(seed, 0)), make([]sequence, 100)
	for i := range sequences {
		sequences[i] = newSequence(random)
	}
	c.lengthenTimeouts()
	for _, server := range servers {
		c.openedFlow(c.routesTo(server)[0])
	}
	before := c.opened()
	fast := c.fates(sequences)
	if opened := c.opened() - before; opened < uint64(len(sequences))/2 {
		c.Errorf("only %d connections have opened in the fast path", opened)
	}
	c.FastPath("off")
	defer c.FastPath("on")
	for i, plain := range c.fates(sequences) {
		if s := sequences[i]; !s.keepsTheRules(fast[i]) || !s.unruly && !slices.Equal(fast[i], plain) {
			c.Errorf("-opening.seed %d, to %s:\n  on: %s\n off: %s", seed, s.server, s.describe(fast[i]), s.describe(plain))
		}
	}
}
