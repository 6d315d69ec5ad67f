//go:build e2e

package traffic_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/gopacket/gopacket/layers"
)

// lifetimeSteps is the length of a script. All scripts take each step together.
const lifetimeSteps = 7

// A timeline says in which step the accelerated node has its fast path off, and in which its agents are dead.
type timeline struct{ off, dead int }

// An act is what a connection does in one step. The zero act is to stay idle.
type act struct {
	name  string
	run   func(*scriptedConn) error
	ahead bool
}

// A script is the life of one connection.
type script struct {
	way  way
	acts [lifetimeSteps]act
	// last is the message that must arrive after the long silence at the end, if the connection is alive then.
	last act
	// shut says that the server's rules do not allow the port.
	shut bool
}

// straysAhead reports whether the script has a stray beyond the window. Without acceleration, routers and the kernel
// datapath believe those.
func (s script) straysAhead() bool {
	return slices.ContainsFunc(s.acts[:], func(a act) bool { return a.ahead })
}

func (s script) String() string {
	var names []string
	for _, a := range append(s.acts[:], s.last) {
		names = append(names, a.name)
	}
	return fmt.Sprintf("%s [%s]", s.way, strings.Join(names, " | "))
}

func bySide(name string, s side, run func(*scriptedConn, side) error) act {
	return act{name: fmt.Sprint(s, " ", name), run: func(c *scriptedConn) error { return run(c, s) }}
}

func sends(s side, size int) act {
	return bySide(fmt.Sprint("sends ", size), s, func(c *scriptedConn, s side) error { return c.carry(s, size) })
}

func strays(s side, name string, segment layers.TCP, offset int32) act {
	a := bySide(fmt.Sprintf("strays %s %+d", name, offset), s, func(c *scriptedConn, s side) error { return c.stray(s, segment, offset) })
	a.ahead = offset > 0
	return a
}

func resets(s side) act   { return bySide("resets", s, (*scriptedConn).reset) }
func vanishes(s side) act { return bySide("vanishes", s, (*scriptedConn).vanish) }

// then joins acts into one, which ends at the first that fails.
func (a act) then(next act) act {
	return act{name: a.name + ", " + next.name, run: func(c *scriptedConn) error {
		if err := a.run(c); err != nil {
			return err
		}
		return next.run(c)
	}}
}

func talksFor(duration time.Duration) act {
	return act{name: fmt.Sprint("talk for ", duration), run: func(c *scriptedConn) (err error) {
		for end := time.Now().Add(duration); err == nil && time.Now().Before(end); {
			err = c.talk(1)
		}
		return errors.Join(err, c.talk(1))
	}}
}

var (
	opens    = act{name: "open", run: (*scriptedConn).openTCP}
	opensUDP = act{name: "open UDP", run: (*scriptedConn).openUDP}
	talks    = act{name: "talk", run: func(c *scriptedConn) error { return c.talk(4) }}
	reopens  = bySide("closes", serverSide, (*scriptedConn).finish).then(opens).then(talks)

	strayRST = layers.TCP{RST: true}
	strayFIN = layers.TCP{FIN: true, ACK: true, Ack: 12345}
)

// A playwright writes the scripts of one run.
type playwright struct {
	*rand.Rand
	timeline
	// kernelDatapath tells the two datapaths' limits apart.
	kernelDatapath bool
}

func newPlaywright(seed uint64, kernelDatapath bool) playwright {
	p := playwright{Rand: rand.New(rand.NewPCG(seed, 0)), kernelDatapath: kernelDatapath}
	p.off, p.dead = 2+p.IntN(2), 4+p.IntN(lifetimeSteps-4)
	if p.IntN(2) == 0 {
		p.off, p.dead = p.dead, p.off
	}
	return p
}

func (p playwright) side() side { return side(p.IntN(2)) }
func (p playwright) way() way   { return []way{withinNetwork, throughSNAT, toFloatingIP}[p.IntN(3)] }

// mayStray leaves out the steps in which nothing can keep a stray from an entry. With the fast path off that goes for
// the userspace datapath's. An emulated agent takes longer to return than an RST leaves an entry on older kernels.
func (p playwright) mayStray(step int) bool {
	if p.kernelDatapath {
		return step != p.dead
	}
	return step != p.off
}

// known returns the lives in which acceleration is most apt to differ.
func (p playwright) known() (scripts []script) {
	with := func(way way, step int, a act, last act) {
		s := script{way: way, last: last}
		s.acts[0], s.acts[step] = opens.then(talks), a
		scripts = append(scripts, s)
	}
	serverSpeaks := sends(serverSide, 100)
	with(throughSNAT, 1, strays(serverSide, "RST", strayRST, -1<<30), serverSpeaks)
	with(throughSNAT, 1, strays(serverSide, "RST", strayRST, 1<<30), serverSpeaks)
	with(throughSNAT, 1, strays(serverSide, "FIN", strayFIN, 1<<30), serverSpeaks)
	with(withinNetwork, 1, talks.then(reopens), serverSpeaks)
	with(toFloatingIP, 1, vanishes(clientSide), act{})
	for _, step := range []int{p.off, p.dead, lifetimeSteps - 1} {
		with(toFloatingIP, step, resets(clientSide), act{})
	}
	return append(scripts,
		script{way: toFloatingIP, acts: [lifetimeSteps]act{opens.then(serverSpeaks)}, last: serverSpeaks},
		script{way: toFloatingIP, acts: [lifetimeSteps]act{{name: "stray ACK", run: (*scriptedConn).strayACK}}, shut: true},
		script{way: throughSNAT, acts: [lifetimeSteps]act{opensUDP.then(talksFor(2600 * time.Millisecond))}, last: serverSpeaks},
		script{way: throughSNAT, acts: [lifetimeSteps]act{1: opensUDP.then(talksFor(2300 * time.Millisecond))}, last: serverSpeaks},
	)
}

func (p playwright) random() script {
	s := script{way: p.way(), last: sends(p.side(), 100)}
	if p.IntN(6) == 0 {
		s.acts[0] = opensUDP.then(talksFor(time.Duration(2300+p.IntN(500)) * time.Millisecond))
		return s
	}
	first := p.IntN(3)
	s.acts[first] = []act{opens, opens.then(talks), opens.then(sends(p.side(), 100))}[p.IntN(3)]
	end := lifetimeSteps
	if p.IntN(2) == 0 {
		end = first + 1 + p.IntN(lifetimeSteps-first-1)
		s.acts[end], s.last = p.ending(), act{}
	}
	for step := first + 1; step < end; step++ {
		acts := []act{{}, {}, {}, talks, sends(p.side(), 1+p.IntN(50000)), bySide("loses", p.side(), (*scriptedConn).lose)}
		if p.mayStray(step) {
			acts = append(acts, strays(p.side(), "RST", strayRST, -2-p.Int32N(50)), strays(p.side(), "RST", strayRST, -1<<24-p.Int32N(1<<30)))
		}
		if p.mayStray(step) && end == lifetimeSteps {
			far := 1<<24 + p.Int32N(1<<30)
			acts = append(acts, strays(p.side(), "RST", strayRST, far), strays(p.side(), "FIN", strayFIN, far))
		}
		if !s.straysAhead() {
			acts = append(acts, reopens)
		}
		s.acts[step] = acts[p.IntN(len(acts))]
	}
	return s
}

func (p playwright) ending() act {
	s := p.side()
	endings := []act{
		resets(s), sends(s, 1000).then(resets(s)), vanishes(s), bySide("closes", s, (*scriptedConn).finish),
		bySide("half-closes", s, (*scriptedConn).halfClose).then(sends(s.other(), 20000)),
	}
	return endings[p.IntN(len(endings))]
}
