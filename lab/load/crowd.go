package load

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// crowdClients is the number of the client's ports. Each has a flow to each of the server's, which needs far fewer
// sockets than there are flows.
const crowdClients = 512

// A crowd takes its flows in bursts, each of which goes to one port of the server.
type crowd struct {
	clients, servers []socket
	bursts           []burst
	// next is the flow whose turn it is.
	next int
}

type burst struct {
	clients []socket
	server  socket
	target  netip.AddrPort
}

func (c *crowd) close() {
	for _, s := range slices.Concat(c.clients, c.servers) {
		s.close()
	}
	*c = crowd{}
}

func (g *Generator) openCrowd(ctx context.Context) error {
	if flows := g.path.Flows; flows <= 0 || flows%crowdClients != 0 {
		return fmt.Errorf("a crowd has a multiple of %d flows, not %d", crowdClients, flows)
	}
	c := &g.crowd
	for range crowdClients {
		client, err := newSocket(unix.SOCK_DGRAM, g.path.Target)
		if err != nil {
			return err
		}
		c.clients = append(c.clients, client)
	}
	if err := g.path.Server.Do(g.bindCrowd); err != nil {
		return err
	}
	// Flows that began together, or in the order in which they send, would also renew their leases together.
	start := time.Now()
	for i, chosen := range rand.New(rand.NewPCG(1, 1)).Perm(len(c.bursts)) {
		time.Sleep(time.Until(start.Add(g.path.Spread * time.Duration(i) / time.Duration(len(c.bursts)))))
		if err := g.echoBurst(ctx, c.bursts[chosen]); err != nil {
			return err
		}
	}
	return nil
}

func (g *Generator) bindCrowd() error {
	c := &g.crowd
	for i := range uint16(g.path.Flows / crowdClients) {
		target := netip.AddrPortFrom(g.path.Target.Addr(), g.path.Target.Port()+i)
		server, err := newSocket(unix.SOCK_DGRAM, target)
		if err != nil {
			return err
		}
		c.servers = append(c.servers, server)
		if err := server.bind(target); err != nil {
			return err
		}
		for clients := range slices.Chunk(c.clients, datagramBurst) {
			c.bursts = append(c.bursts, burst{clients, server, target})
		}
	}
	return nil
}

// echoBurst returns once each of the burst's flows has had an answer.
func (g *Generator) echoBurst(ctx context.Context, b burst) (err error) {
	b.clients = slices.Clone(b.clients)
	for range stallTimeout / lossTimeout {
		if err := b.send(g.buffer[:datagramBytes]); err != nil {
			return err
		}
		err = g.poll(ctx, lossTimeout, func() error {
			var err error
			for err == nil {
				err = b.server.answer(g.buffer)
			}
			b.clients = slices.DeleteFunc(b.clients, func(client socket) bool {
				_, err := client.read(g.buffer)
				return err == nil
			})
			if len(b.clients) == 0 {
				return nil
			}
			return err
		})
		if !errors.Is(err, errTimeout) {
			break
		}
	}
	return err
}

func (b burst) send(datagram []byte) error {
	for _, client := range b.clients {
		if err := client.writeTo(datagram, b.target); err != nil && !errors.Is(err, unix.EAGAIN) {
			return err
		}
	}
	return nil
}

func (g *Generator) sendCrowd(ctx context.Context) (int, error) {
	return g.sendInTurn(ctx, datagramBurst)
}

// sendInTurn sends a datagram in each of the next flows, up to the limit or the end of their burst. It returns how many
// arrived.
func (g *Generator) sendInTurn(ctx context.Context, limit int) (int, error) {
	c := &g.crowd
	b := c.bursts[c.next/datagramBurst]
	b.clients = b.clients[c.next%datagramBurst:]
	b.clients = b.clients[:min(limit, len(b.clients))]
	c.next = (c.next + len(b.clients)) % g.path.Flows
	if err := b.send(g.buffer[:datagramBytes]); err != nil {
		return 0, err
	}
	return g.receiveBurst(ctx, b.server, len(b.clients))
}
