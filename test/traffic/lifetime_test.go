//go:build e2e

package traffic_test

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

var lifetimeSeed = flag.Uint64("lifetime.seed", 1, "the first seed of the connections' lives")

// Connections live the same lives on two nodes, of which one is accelerated. The same must arrive on both, and each
// conntrack entry must end at about the same time.
func TestLifetimes(t *testing.T) {
	w := newTwins(t)
	t.Run("the same with and without acceleration", func(t *testing.T) { w.compareLives(t, *lifetimeSeed) })
	t.Run("idle connections outlast the programs", w.outlastPrograms)
	t.Run("raised timeouts are put back", w.restoreTimeouts)
}

// A life is a script as it is played on one node.
type life struct {
	*scriptedConn
	script script
	err    error
}

// play has all lives take a step at once, and lasts a unit at least.
func (w *twins) play(lives []*life, step func(script) act) {
	var group sync.WaitGroup
	group.Go(func() { time.Sleep(w.unit) })
	for _, l := range lives {
		if a := step(l.script); a.run != nil && l.err == nil {
			group.Go(func() {
				if err := a.run(l.scriptedConn); err != nil {
					l.err = fmt.Errorf("%s: %w", a.name, err)
				}
			})
		}
	}
	group.Wait()
}

func (w *twins) compareLives(t *testing.T, seed uint64) {
	kernelDatapath := w.Datapath == model.KernelDatapath
	author := newPlaywright(seed, kernelDatapath)
	t.Logf("-lifetime.seed %d: %+v", seed, author.timeline)
	scripts := author.known()
	for range 24 {
		scripts = append(scripts, author.random())
	}
	// Each accelerated life is followed by its plain one.
	var lives []*life
	for _, s := range scripts {
		port := w.port()
		if s.shut {
			port += 10000
		}
		for _, node := range []*twin{w.fast, w.plain} {
			lives = append(lives, &life{scriptedConn: node.prepare(t.Context(), s.way, port), script: s})
		}
	}
	w.awaitAcceleration(t)
	for step := range lifetimeSteps {
		switch step {
		case author.off:
			w.fast.shunt(t, "fastpath", "off")
		case author.dead:
			w.fast.killAgents()
		}
		w.play(lives, func(s script) act { return s.acts[step] })
		switch step {
		case author.off:
			w.fast.shunt(t, "fastpath", "on")
		case author.dead:
			w.fast.startAgents(t)
		}
	}
	time.Sleep(w.lossTimeout())

	fastTables, plainTables := w.fast.tables(t), w.plain.tables(t)
	w.play(lives, func(s script) act { return s.last })
	for i := 0; i < len(lives); i += 2 {
		fast, plain := lives[i], lives[i+1]
		errs := []error{fast.err}
		if fast.script.straysAhead() {
			errs = append(errs, fast.lasting(fastTables))
		} else {
			errs = append(errs, w.sameEnds(fast.port, fastTables, plainTables))
			if plain.err != nil {
				errs = append(errs, fmt.Errorf("without acceleration: %w", plain.err))
			}
		}
		if err := errors.Join(errs...); err != nil {
			t.Errorf("port %d, %s:\n%v", fast.port, fast.script, err)
		}
	}
	// Two empty tables would agree.
	labtest.Must(t, lives[1].lasting(plainTables))
}

// sameEnds allows for a lease, and for the time between the two nodes' packets and dumps.
func (w *twins) sameEnds(port uint16, fast, plain map[string]lifetimes) error {
	for name := range plain {
		for nth := range max(len(fast[name][port]), len(plain[name][port])) {
			if (fast[name].at(port, nth) - plain[name].at(port, nth)).Abs() > 2*time.Second+5*w.unit {
				return fmt.Errorf("the entries in the %s end in %v, and without acceleration in %v", name, fast[name][port], plain[name][port])
			}
		}
	}
	return nil
}

// awaitAcceleration returns a connection on each way that has been accelerated, and whose entries wait for an ACK that
// has gone around them. It also resolves the neighbours on both nodes.
func (w *twins) awaitAcceleration(t *testing.T) (conns []*scriptedConn) {
	t.Helper()
	labtest.Must(t, w.Sync(t.Context()))
	for _, way := range []way{withinNetwork, throughSNAT, toFloatingIP} {
		labtest.Must(t, w.plain.prepare(t.Context(), way, w.port()).openTCP())
		labtest.For(t).Await(func() error {
			c := w.fast.prepare(t.Context(), way, w.port())
			switched, routed := w.fast.hits(t)
			labtest.Must(t, opens.then(sends(serverSide, 100)).then(talks).run(c))
			if nowSwitched, nowRouted := w.fast.hits(t); nowSwitched == switched || way != withinNetwork && nowRouted == routed {
				return fmt.Errorf("nothing %s is accelerated", way)
			}
			conns = append(conns, c)
			return nil
		})
	}
	return conns
}

func (w *twins) awaitLasting(t *testing.T, conns []*scriptedConn) {
	t.Helper()
	labtest.For(t).Await(func() (err error) {
		tables := w.fast.tables(t)
		for _, c := range conns {
			err = errors.Join(err, c.lasting(tables))
		}
		return err
	})
}

// outlastPrograms takes the programs away before the connections have been silent for long enough to be looked at.
func (w *twins) outlastPrograms(t *testing.T) {
	w.fast.setTimeouts(t, map[string]time.Duration{"tcp_timeout_unacknowledged": 300 * time.Second, "tcp_timeout_max_retrans": 300 * time.Second})
	conns := w.awaitAcceleration(t)
	w.fast.shunt(t, "fastpath", "detach")
	w.awaitLasting(t, conns)
	for _, c := range conns {
		labtest.Must(t, c.talk(1))
	}
	w.awaitLasting(t, conns)
	labtest.Must(t, conns[2].reset(clientSide))
	labtest.For(t).Await(func() error {
		if left := w.fast.tables(t)["router"].at(conns[2].port, 0); left > 300*time.Second {
			return fmt.Errorf("the entry of a connection that was reset ends in %s", left)
		}
		return nil
	})
	w.fast.shunt(t, "fastpath", "on")

	conns = w.awaitAcceleration(t)
	w.fast.killAgents()
	w.fast.L2.Accelerate, w.fast.L3.Accelerate = false, false
	// The L3 agent comes first, since the L2 agent removes what the programs have seen.
	labtest.Must(t, w.fast.L3.Start(t.Context()))
	w.awaitRouter(t)
	labtest.Must(t, w.fast.L2.Start(t.Context()))
	w.awaitLasting(t, conns)
}

func (w *twins) awaitRouter(t *testing.T) {
	t.Helper()
	labtest.For(t).Await(func() error {
		status, err := w.fast.RoutingStatus(t.Context())
		if err == nil && !status.Sync.InSync {
			return errors.New("the L3 agent is not in sync")
		}
		return err
	})
}

// restoreTimeouts begins with the settings that the first release left behind.
func (w *twins) restoreTimeouts(t *testing.T) {
	labtest.Must(t, w.Sync(t.Context()))
	w.fast.killAgents()
	w.fast.setTimeouts(t, map[string]time.Duration{"tcp_timeout_unacknowledged": establishedTimeout, "tcp_timeout_max_retrans": establishedTimeout})
	const settings = "net/netfilter/nf_conntrack_tcp_"
	places := []*lab.Namespace{w.fast.Namespace, w.fast.router}
	for _, ns := range places {
		labtest.Must(t, ns.Sysctl(settings+"ignore_invalid_rst", "1"))
	}
	idle, dead := w.fast.prepare(t.Context(), throughSNAT, w.port()), w.fast.prepare(t.Context(), toFloatingIP, w.port()+10000)
	labtest.Must(t, errors.Join(opens.then(talks).run(idle), dead.strayACK()))
	deadEnds := func() time.Duration { return w.fast.tables(t)["router"].at(dead.port, 0) }
	labtest.For(t).Await(func() error {
		if left := deadEnds(); left < establishedTimeout/2 {
			return fmt.Errorf("the stray ACK's entry ends in %s", left)
		}
		return nil
	})

	w.fast.startAgents(t)
	labtest.Must(t, w.Sync(t.Context()))
	for _, ns := range places {
		const path = "/proc/sys/" + settings
		values, err := ns.Run(t.Context(), "cat", path+"timeout_unacknowledged", path+"timeout_max_retrans", path+"ignore_invalid_rst")
		if got := strings.Join(strings.Fields(values), " "); got != "300 300 0" {
			t.Errorf("the settings are %s (%v), want 300 300 0", got, err)
		}
	}
	if left := deadEnds(); left > 300*time.Second {
		t.Errorf("the stray ACK's entry ends in %s", left)
	}
	labtest.Must(t, errors.Join(idle.lasting(w.fast.tables(t)), idle.carry(serverSide, 100)))
}
