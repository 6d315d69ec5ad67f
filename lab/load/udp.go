package load

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// datagramBytes makes the smallest Ethernet frame.
	datagramBytes = 18
	// datagramBurst fits into every queue on the way.
	datagramBurst = 32
	// lossTimeout is how long a datagram may take before it counts as lost.
	lossTimeout = 100 * time.Millisecond
)

// openDatagrams has the server answer once. Without an answer conntrack would treat every datagram as a new
// connection, which costs OVS more than a flow does.
func (g *Generator) openDatagrams(ctx context.Context) (err error) {
	if err := g.path.Server.Do(func() (err error) {
		if g.server, err = newSocket(unix.SOCK_DGRAM, g.path.Target); err != nil {
			return err
		}
		return g.server.bind(g.path.Target)
	}); err != nil {
		return err
	}
	if g.client, err = newSocket(unix.SOCK_DGRAM, g.path.Target); err != nil {
		return err
	}
	if err := g.client.connect(g.path.Target); err != nil {
		return err
	}
	for range stallTimeout / lossTimeout {
		if err = g.echo(ctx); !errors.Is(err, errTimeout) {
			break
		}
	}
	return err
}

func (g *Generator) echo(ctx context.Context) error {
	if _, err := g.client.write(g.buffer[:datagramBytes]); err != nil {
		return err
	}
	if err := g.poll(ctx, lossTimeout, func() error { return g.server.answer(g.buffer) }); err != nil {
		return err
	}
	_, err := g.receive(ctx, g.client, lossTimeout)
	return err
}

func (g *Generator) sendDatagrams(ctx context.Context) (int, error) {
	for range datagramBurst {
		if _, err := g.client.write(g.buffer[:datagramBytes]); err != nil && !errors.Is(err, unix.EAGAIN) {
			return 0, err
		}
	}
	return g.receiveBurst(ctx, g.server)
}

func (g *Generator) receiveBurst(ctx context.Context, server socket) (delivered int, err error) {
	for ; delivered < datagramBurst; delivered++ {
		if _, err := g.receive(ctx, server, lossTimeout); errors.Is(err, errTimeout) {
			break
		} else if err != nil {
			return 0, err
		}
	}
	return delivered, nil
}
