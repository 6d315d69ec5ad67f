//go:build e2e

package neutron

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/net/ipv4"

	"shunt/lab"
	"shunt/lab/labtest"
)

// talker is a port or a router in top's JSON, spelt out here so that a renamed field fails the test.
type talker struct {
	ID, Name    string
	Bytes       float64            `json:"bytes_per_second"`
	Packets     float64            `json:"packets_per_second"`
	New         float64            `json:"new_connections_per_second"`
	Drops       float64            `json:"drops_per_second"`
	DropReasons map[string]float64 `json:"drop_reasons"`
	Connections []struct {
		Protocol            string
		Source, Destination netip.Addr
		Packets             float64 `json:"packets_per_second"`
		Accelerated         bool
	}
}

type ranking struct {
	Ports, Routers []talker
	Warnings       []string
}

// rank runs top while send is repeated at a steady pace, until check accepts what it says. check is given the rate at
// which send has been called.
func (w onCall) rank(pace time.Duration, send func() error, check func(r ranking, rate float64) error, args ...string) {
	w.Helper()
	var sent atomic.Int64
	defer w.Background(func(ctx context.Context) {
		for ticks := time.Tick(pace); ctx.Err() == nil; <-ticks {
			if send() == nil {
				sent.Add(1)
			}
		}
	})()
	w.Await(func() error {
		var r ranking
		began, before := time.Now(), sent.Load()
		w.Must(json.Unmarshal([]byte(labtest.Value(w.shunt(append([]string{"top", "--json"}, args...)...))(w)), &r))
		rate := float64(sent.Load()-before) / time.Since(began).Seconds()
		if err := errors.Join(labtest.Equal(len(r.Warnings), 0), labtest.Equal(rate > 0, true), check(r, rate)); err != nil {
			return fmt.Errorf("%w in %+v", err, r)
		}
		return nil
	})
}

// about allows for top's second being only a part of the time over which the rate is known. A packet that is counted
// twice, or in only one direction, is beyond it.
func about(what string, got, want float64) error {
	if got < 0.75*want || got > 1.3*want {
		return fmt.Errorf("%s: got %.1f a second, want about %.1f", what, got, want)
	}
	return nil
}

func (t talker) expectBusiest(protocol string, between netip.Addr, packets float64, accelerated bool) error {
	if len(t.Connections) == 0 {
		return errors.New("no connection")
	}
	c := t.Connections[0]
	return errors.Join(labtest.Equal(c.Protocol, protocol), labtest.Equal(c.Source == between || c.Destination == between, true),
		about("the connection's packets", c.Packets, packets), labtest.Equal(c.Accelerated, accelerated))
}

func (w onCall) testTop() {
	w.step("a ping flood", onCall.rankPingFlood)
	w.step("a router's traffic", onCall.rankRouted)
	w.step("new connections", onCall.rankConnections)
	w.step("drops", onCall.rankDrops)
}

func (w onCall) rankPingFlood() {
	const size, headers = 1000, 14 + 20
	conn := labtest.Value(w.client.ListenPacket("ip4:icmp", ""))(w)
	defer conn.Close()
	request := [size]byte{8, 0, 0xf7, 0xfe, 0, 1}
	ping := func() error {
		_, err := conn.WriteTo(request[:], &net.IPAddr{IP: w.server.ip.AsSlice()})
		return err
	}
	w.rank(5*time.Millisecond, ping, func(r ranking, rate float64) (err error) {
		w.Must(labtest.Equal(len(r.Ports), 3))
		names := map[string]string{w.client.id: "client", w.server.id: string(unruly)}
		for _, p := range r.Ports[:2] {
			err = errors.Join(err, labtest.Equal(p.Name, names[p.ID]), about("packets", p.Packets, 2*rate), about("bytes", p.Bytes, 2*rate*(size+headers)),
				p.expectBusiest("icmp", w.server.ip, 2*rate, w.l2.accelerate))
		}
		return errors.Join(err, labtest.Equal(r.Ports[2].ID, w.closed.id), labtest.Equal(r.Routers[0].Packets < rate/4, true))
	})
	w.Must(labtest.Contains(labtest.Value(w.shunt("top", "--port", unruly.String()))(w), unruly.String()+") "+w.server.ip.String()))
}

func (w onCall) rankRouted() {
	w.addSink(w.server.Namespace)
	datagrams := w.openFlow(w.Outside, w.floating)
	const size, headers = 1000, 14 + 20 + 8
	w.Must(datagrams.SetDeadline(time.Time{}))
	send := func() error {
		_, err := datagrams.Write(make([]byte, size))
		return err
	}
	w.rank(5*time.Millisecond, send, func(r ranking, rate float64) error {
		router := r.Routers[0]
		return errors.Join(labtest.Equal(r.Ports[0].ID, w.server.id), labtest.Equal(router.Name, string(unruly)),
			about("packets", router.Packets, 2*rate), about("bytes", router.Bytes, rate*(size+2*headers)), labtest.Equal(router.New, 0),
			router.expectBusiest("udp", lab.OutsideAddress.Addr(), rate, w.l2.accelerate),
			r.Ports[0].expectBusiest("udp", w.server.ip, 2*rate, w.l2.accelerate))
	})
}

func (w onCall) rankConnections() {
	connect := func() error {
		probe, err := w.dial(w.Outside, probeAddress(w.floating))
		if err != nil {
			return err
		}
		return probe.Close()
	}
	w.rank(25*time.Millisecond, connect, func(r ranking, rate float64) error {
		return errors.Join(labtest.Equal(r.Ports[0].ID, w.server.id), about("the port's", r.Ports[0].New, rate),
			about("the router's", r.Routers[0].New, rate), labtest.Equal(r.Ports[1].New, 0))
	}, "--sort", "connections")
}

func (w onCall) rankDrops() {
	denied := labtest.Value(w.client.Dial(w.Context(), "udp4", probeAddress(w.closed.ip).String()))(w)
	defer denied.Close()
	expiring := labtest.Value(w.client.ListenPacket("udp4", ""))(w)
	defer expiring.Close()
	w.Must(ipv4.NewPacketConn(expiring).SetTTL(1))
	send := func() error {
		_, deniedErr := denied.Write([]byte(early))
		_, expiringErr := expiring.WriteTo([]byte(early), net.UDPAddrFromAddrPort(probeAddress(lab.OutsideAddress.Addr())))
		return errors.Join(deniedErr, expiringErr)
	}
	w.rank(10*time.Millisecond, send, func(r ranking, rate float64) error {
		p := r.Ports[0]
		return errors.Join(labtest.Equal(p.ID, w.closed.id), about("the port's", p.Drops, rate), labtest.Equal(p.DropReasons["no_rule"], p.Drops),
			about("the router's", r.Routers[0].Drops, rate))
	}, "--sort", "drops")
}
