package load

import (
	"context"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

const bulkBurst = 4 * BulkBytes

// tcpSettings take out of TCP what depends on timing or on history, so that it sends the same packets over a fast
// path and a slow one.
var tcpSettings = map[string]string{
	// Windows hold several bursts from the start.
	"net/ipv4/tcp_rmem": "4096 4194304 4194304",
	"net/ipv4/tcp_wmem": "4096 4194304 4194304",
	// CUBIC ends its slow start by delay, and TSO sizes its frames by rate.
	"net/ipv4/tcp_congestion_control":    "reno",
	"net/ipv4/tcp_min_tso_segs":          "64",
	"net/ipv4/tcp_autocorking":           "0",
	"net/ipv4/tcp_slow_start_after_idle": "0",
	// Connections in TIME_WAIT would pile up, use up the ports, and make each measurement dearer than the last.
	"net/ipv4/tcp_max_tw_buckets":  "0",
	"net/ipv4/tcp_no_metrics_save": "1",
}

func (g *Generator) openStream(ctx context.Context) error {
	for key, value := range tcpSettings {
		if err := errors.Join(g.path.Client.Sysctl(key, value), g.path.Server.Sysctl(key, value)); err != nil {
			return err
		}
	}
	if err := g.path.Server.Do(g.listen); err != nil {
		return err
	}
	return g.connectLasting(ctx)
}

// connectLasting opens a connection that is to carry more than one request.
func (g *Generator) connectLasting(ctx context.Context) error {
	if err := g.connect(ctx); err != nil {
		return err
	}
	// Otherwise the end of a burst would wait for an acknowledgement.
	if err := unix.SetsockoptInt(int(g.flow.client), unix.IPPROTO_TCP, unix.TCP_NODELAY, 1); err != nil {
		return err
	}
	return g.exchange(ctx, g.flow)
}

func (g *Generator) listen() (err error) {
	if g.listener, err = newSocket(unix.SOCK_STREAM, g.path.Target); err != nil {
		return err
	}
	if err := g.listener.bind(g.path.Target); err != nil {
		return err
	}
	return unix.Listen(int(g.listener), 1)
}

func (g *Generator) connect(ctx context.Context) (err error) {
	if g.flow.client, err = newSocket(unix.SOCK_STREAM, g.path.Target); err != nil {
		return err
	}
	if err := g.flow.client.connect(g.path.Target); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	return g.poll(ctx, stallTimeout, func() error {
		// A failed accept costs far more than a poll, because it makes a socket first.
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(g.listener), Events: unix.POLLIN}}, 0); ready < 1 {
			return unix.EAGAIN
		}
		fd, _, err := unix.Accept4(int(g.listener), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		g.flow.server = socket(fd)
		return err
	})
}

// send returns once size bytes have been written to one socket and read from the other.
func (g *Generator) send(ctx context.Context, from, to socket, size int) error {
	for sent, received := 0, 0; received < size; {
		if sent < size {
			n, err := from.write(g.buffer[:size-sent])
			if err != nil && !errors.Is(err, unix.EAGAIN) {
				return err
			}
			sent += n
		}
		n, err := g.receive(ctx, to, stallTimeout)
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrUnexpectedEOF
		}
		received += n
	}
	return nil
}

// exchange makes one request on a connection.
func (g *Generator) exchange(ctx context.Context, connection pair) error {
	if err := g.send(ctx, connection.client, connection.server, 1); err != nil {
		return err
	}
	return g.send(ctx, connection.server, connection.client, 1)
}

func (g *Generator) request(ctx context.Context) (int, error) { return 1, g.exchange(ctx, g.flow) }

func (g *Generator) sendBulk(ctx context.Context) (int, error) {
	return bulkBurst / BulkBytes, g.send(ctx, g.flow.client, g.flow.server, bulkBurst)
}

// reconnect closes the open connection, opens the next and makes a request on it.
func (g *Generator) reconnect(ctx context.Context) (int, error) {
	g.flow.client.close()
	size, err := g.receive(ctx, g.flow.server, stallTimeout)
	if err != nil {
		return 0, err
	}
	if size != 0 {
		return 0, fmt.Errorf("%d bytes arrived that were never sent", size)
	}
	g.flow.server.close()
	if err := g.connect(ctx); err != nil {
		return 0, err
	}
	return g.request(ctx)
}
