//go:build e2e && soak && chaos

package neutron

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/lab"
	"shunt/lab/labtest"
)

// A call that the server took with it to its death is repeated only after its time-out, which each outage doubles.
const soakOptions = withL2Population + "[DEFAULT]\nrpc_response_timeout = 15\nrpc_response_max_timeout = 30\n"

// soak is three nodes with a few VMs that stay throughout, among resources that come and go.
type soak struct {
	site
	// gateway has the lasting router. The agents of survivor are never killed, so that a leak adds up in them. Edge has
	// no L3 agent and no lasting VM, so that the tunnels to it come and go.
	gateway, survivor, edge *node
	all                     []*node
	// switches has a lock for each node, which is held while a daemon of its Open vSwitch is dead.
	switches map[*node]*sync.Mutex
	churn    *churn
	// paths have to work whenever the cloud has settled.
	paths []route
	// guarded is in a group that lets nothing in, and is sent datagrams all the time.
	guarded *sink

	random *rand.Rand
	// deck has the faults that are yet to come in this round.
	deck   []fault
	faults int
}

// setting reads an environment variable.
func setting[T any](t *testing.T, name string, fallback T, parse func(string) (T, error)) T {
	text := os.Getenv(name)
	if text == "" {
		return fallback
	}
	value, err := parse(text)
	if err != nil {
		t.Fatalf("%s: %v", name, err)
	}
	return value
}

// SOAK is how long daemons are killed for; each is killed at least once. SOAK_SEED repeats the order of the faults and
// the dice of the churn, but not how the two interleave.
func TestSoakChaos(t *testing.T) {
	length := setting(t, "SOAK", 10*time.Minute, time.ParseDuration)
	seed := setting(t, "SOAK_SEED", rand.Uint64(), func(text string) (uint64, error) { return strconv.ParseUint(text, 10, 64) })
	t.Logf("SOAK=%v SOAK_SEED=%d", length, seed)
	s := newSoak(t, seed)
	delivered := s.guarded.early.Load()

	// Use is compared between two moments at which the cloud holds only what lasts.
	s.churn.round()
	s.churn.clear()
	s.settle()
	before := s.usages()
	s.rage(length*3/4, len(s.everyFault()))
	s.churn.clear()
	s.expectFlat(before)

	s.churn.round()
	s.rage(length/4, 0)
	// A restart or a resync would mend what following changes one by one has got wrong, so changes come last.
	s.awaitAgents()
	s.churn.round()
	s.settle()
	s.note("%d faults; changes made: %v; changes that failed: %d", s.faults, s.churn.made, s.churn.failed)
	soaked := s.states()
	s.run("traffic is forwarded and accelerated", s.expectTraffic)

	s.note("the nodes start afresh")
	s.startAfresh()
	s.settle()
	s.expectSameStates(soaked, s.states())
	if leaked := s.guarded.early.Load() - delivered; leaked != 0 {
		t.Errorf("%d datagrams have reached a VM whose group lets nothing in", leaked)
	}
}

func newSoak(t *testing.T, seed uint64) *soak {
	s := &soak{site: newSite(t), random: rand.New(rand.NewPCG(seed, 0)), switches: map[*node]*sync.Mutex{}}
	s.keepLogs()
	s.gateway = s.addNodeWith(soakOptions, shuntL2, shuntL3)
	s.survivor, s.edge = s.addNodeWith(soakOptions, shuntL2), s.addNodeWith(soakOptions, shuntL2)
	s.all = []*node{s.gateway, s.survivor, s.edge}
	for _, n := range s.all {
		s.switches[n] = new(sync.Mutex)
	}
	first, second := s.addNetwork(false, "10.1.0.0/24"), s.addNetwork(false, "10.2.0.0/24")
	snat := netip.MustParseAddr(s.addRouter(first, second).GatewayInfo.ExternalFixedIPs[0].IPAddress)
	s.start(s.survivor, shuntL3)
	open, closed := s.addOpenGroup(), s.addGroup()
	near, far := s.boot(s.gateway, first, open), s.boot(s.survivor, first, open)
	routed, guarded := s.boot(s.survivor, second, open), s.boot(s.gateway, first, closed)
	floating := s.addFloatingIP(far.id)
	s.awaitAlive(s.survivor, shuntL3)

	s.serve(s.Outside, outsideName)
	for _, ns := range []*lab.Namespace{s.Outside, near.Namespace, far.Namespace, routed.Namespace} {
		s.addSink(ns)
	}
	s.paths = []route{between(near, far), between(routed, near), s.inbound(floating, far), outbound(routed, snat)}
	for _, path := range s.paths {
		s.follow(path)
		s.trickle(path.from, path.to)
	}

	s.guarded = s.addSink(guarded.Namespace)
	revoke := s.allow(closed, rules.CreateOpts{})
	connection := s.talk(far, guarded)
	s.trickle(far.Namespace, guarded.ip)
	s.AwaitThat("datagrams arrive while they are allowed", func() error { return labtest.Equal(s.guarded.early.Load() > 0, true) })
	revoke()
	s.awaitCut(far.Namespace, connection)
	s.awaitSync(s.gateway, shuntL2)

	s.churn = newChurn(s, rand.New(rand.NewPCG(seed, 1)), open, map[*network][]*vm{first: {near, far}, second: {routed}})
	return s
}

// keepLogs saves every daemon's whole log, since a fault may show minutes after its cause. The flag -artifacts keeps it.
func (s *soak) keepLogs() {
	path := filepath.Join(s.ArtifactDir(), "daemons.log")
	s.Cleanup(func() {
		file := labtest.Value(os.Create(path))(s)
		s.WriteLogs(file, math.MaxInt32)
		s.Must(file.Close())
	})
}

// note logs with the time of day, as the daemons do.
func (s *soak) note(format string, args ...any) {
	s.Helper()
	s.Logf("%s %s", time.Now().Format(time.TimeOnly), fmt.Sprintf(format, args...))
}

// trickle sends ten datagrams a second to a sink, answered or not, until the returned function is called.
func (s site) trickle(from *lab.Namespace, to netip.Addr) (stop func()) {
	s.Helper()
	conn := labtest.Value(from.Dial(s.Context(), "udp4", probeAddress(to).String()))(s)
	return s.Background(func(ctx context.Context) {
		context.AfterFunc(ctx, func() { conn.Close() })
		pace := time.NewTicker(100 * time.Millisecond)
		defer pace.Stop()
		for ; ctx.Err() == nil; <-pace.C {
			_, _ = conn.Write([]byte(early)) // ICMP errors are to be expected.
		}
	})
}

func (s *soak) expectTraffic(sub site) {
	sub.awaitHits(s.survivor, sub.follow(s.paths[0]).Exchange)
	for _, path := range s.paths[1:] {
		sub.awaitHits(s.gateway, sub.follow(path).Exchange)
	}
}

// fault kills a daemon, and starts it again after stayDead has returned.
type fault struct {
	victim string
	strike func(stayDead func())
}

func (s *soak) everyFault() []fault {
	faults := []fault{
		{"RabbitMQ", s.killBroker}, {"neutron-server", s.killServer},
		s.agentFault(s.gateway, shuntL2), s.agentFault(s.gateway, shuntL3), s.agentFault(s.edge, shuntL2),
	}
	for _, n := range s.all {
		faults = append(faults,
			s.switchFault(n, &n.VSwitchd, n.StartVSwitchd), s.switchFault(n, &n.OVSDB, n.StartOVSDB))
	}
	return faults
}

// rage kills daemons during churn, until both the time and the number of faults are reached.
func (s *soak) rage(length time.Duration, least int) {
	stop := s.Background(s.churn.run)
	defer stop()
	for end := time.Now().Add(length); time.Now().Before(end) || least > 0; least-- {
		if len(s.deck) == 0 {
			s.deck = s.everyFault()
			s.random.Shuffle(len(s.deck), func(i, j int) { s.deck[i], s.deck[j] = s.deck[j], s.deck[i] })
		}
		f := s.deck[0]
		s.deck = s.deck[1:]
		// Nothing waits for the agents, so a fault often meets the recovery from the last one.
		due := s.churn.count.Load() + 1 + s.random.Int64N(4)
		s.AwaitThat("the API takes changes", func() error { return labtest.Equal(s.churn.count.Load() >= due, true) })
		time.Sleep(s.upTo(time.Second))
		s.note("killing %s", f.victim)
		f.strike(func() { time.Sleep(s.upTo(3 * time.Second)) })
		s.faults++
	}
}

func (s *soak) upTo(limit time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(limit)))
}

// patiently gives a slow step a deadline.
func (s *soak) patiently(step func(context.Context) error) {
	s.Helper()
	ctx, cancel := context.WithTimeout(s.Context(), 2*patience)
	defer cancel()
	s.Must(step(ctx))
}

func (s *soak) agentFault(n *node, p program) fault {
	return fault{string(p.shunt) + " on " + n.Name, func(stayDead func()) {
		s.Must(n.running[p].Exited())
		n.running[p].Kill()
		stayDead()
		s.start(n, p)
	}}
}

func (s *soak) switchFault(n *node, daemon **lab.Process, start func(context.Context) error) fault {
	return fault{(*daemon).String(), func(stayDead func()) {
		s.switches[n].Lock()
		defer s.switches[n].Unlock()
		s.Must((*daemon).Exited())
		(*daemon).Kill()
		stayDead()
		s.patiently(start)
	}}
}

func (s *soak) killBroker(stayDead func()) {
	s.controller.Broker.KillGroup()
	stayDead()
	s.patiently(s.controller.StartBroker)
}

// killServer keeps the server dead until the agents have missed it. It may have died between storing a change and
// announcing it, and nothing else tells an agent to look.
func (s *soak) killServer(stayDead func()) {
	s.controller.KillServer()
	s.eachAgent(func(n *node, p program) {
		s.AwaitThat("the server is missed", func() error {
			status, err := n.status(s.Context(), p)
			return errors.Join(err, labtest.Equal(status.Source.Connected, false))
		})
	})
	stayDead()
	s.patiently(s.controller.StartServer)
}

func (s *soak) eachAgent(visit func(*node, program)) {
	for _, n := range s.all {
		for _, p := range []program{shuntL2, shuntL3} {
			if n.running[p] != nil {
				visit(n, p)
			}
		}
	}
}

func (s *soak) awaitAgents() { s.eachAgent(s.awaitSync) }

// settle waits until the agents are in sync and have stopped calling the server. Being in sync is not enough: it says
// nothing of a resync that is yet to begin, or of a call that is under way.
func (s *soak) settle() {
	s.Helper()
	// This is longer than a call's time-out, and than the delay of a retry or a resync.
	const quiet = 35 * time.Second
	s.awaitAgents()
	var last float64
	var since time.Time
	s.patiently(func(ctx context.Context) error {
		return lab.Await(ctx, func() error {
			time.Sleep(time.Second)
			if calls := s.calls(); calls != last {
				last, since = calls, time.Now()
			}
			if time.Since(since) < quiet {
				return errors.New("the agents go on calling the server")
			}
			return nil
		})
	})
	s.awaitAgents()
	s.note("the cloud has settled")
}
