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
	if err := g.bindServer(&g.flow.server); err != nil {
		return err
	}
	if err := g.dial(&g.flow.client); err != nil {
		return err
	}
	for range stallTimeout / lossTimeout {
		if err = g.echo(ctx); !errors.Is(err, errTimeout) {
			break
		}
	}
	return err
}

// bindServer opens a UDP socket at the target. The caller closes it, also after an error.
func (g *Generator) bindServer(server *socket) error {
	return g.path.Server.Do(func() (err error) {
		if *server, err = newSocket(unix.SOCK_DGRAM, g.path.Target); err != nil {
			return err
		}
		return server.bind(g.path.Target)
	})
}

// dial opens a UDP socket that is connected to the target. The caller closes it, also after an error.
func (g *Generator) dial(client *socket) (err error) {
	if *client, err = newSocket(unix.SOCK_DGRAM, g.path.Target); err != nil {
		return err
	}
	return client.connect(g.path.Target)
}

func (g *Generator) echo(ctx context.Context) error {
	if _, err := g.flow.client.write(g.buffer[:datagramBytes]); err != nil {
		return err
	}
	if err := g.poll(ctx, lossTimeout, func() error { return g.flow.server.answer(g.buffer) }); err != nil {
		return err
	}
	_, err := g.receive(ctx, g.flow.client, lossTimeout)
	return err
}

func (g *Generator) sendDatagrams(ctx context.Context) (int, error) {
	for range datagramBurst {
		if _, err := g.flow.client.write(g.buffer[:datagramBytes]); err != nil && !errors.Is(err, unix.EAGAIN) {
			return 0, err
		}
	}
	return g.receiveBurst(ctx, g.flow.server, datagramBurst)
}

func (g *Generator) receiveBurst(ctx context.Context, server socket, size int) (delivered int, err error) {
	for ; delivered < size; delivered++ {
		if _, err := g.receive(ctx, server, lossTimeout); errors.Is(err, errTimeout) {
			break
		} else if err != nil {
			return 0, err
		}
	}
	return delivered, nil
}
