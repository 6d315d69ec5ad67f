package labtest

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/lab"
)

// Serve answers probes on a port, by each of the networks "tcp" and "udp" that is given, until it is stopped or the
// test ends. It greets a TCP client with "NAME:PORT from SOURCE" and then echoes, and answers a datagram with the same
// greeting and the datagram.
func (t T) Serve(at *lab.Namespace, name string, port int, networks ...string) (stop func()) {
	t.Helper()
	greeting := func(client net.Addr) []byte { return fmt.Appendf(nil, "%s:%d from %s\n", name, port, client) }
	var sockets []io.Closer
	stop = func() {
		for _, socket := range sockets {
			socket.Close()
		}
	}
	t.Cleanup(stop)
	for _, network := range networks {
		if network == "tcp" {
			listener := Value(at.Listen(network, fmt.Sprint(":", port)))(t)
			sockets = append(sockets, listener)
			go echoStreams(t.Context(), listener, greeting)
		} else {
			conn := Value(at.ListenPacket(network, fmt.Sprint(":", port)))(t)
			sockets = append(sockets, conn)
			go echoDatagrams(conn, greeting)
		}
	}
	return stop
}

func echoStreams(ctx context.Context, listener net.Listener, greeting func(net.Addr) []byte) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			// The client notices a failure.
			_, _ = conn.Write(greeting(conn.RemoteAddr()))
			_, _ = io.Copy(conn, conn)
		}()
	}
}

func echoDatagrams(conn net.PacketConn, greeting func(net.Addr) []byte) {
	for buffer := make([]byte, 1<<16); ; {
		n, client, err := conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		_, _ = conn.WriteTo(append(greeting(client), buffer[:n]...), client) // The client notices a failure.
	}
}

// Probe is a connection to a server of Serve.
type Probe struct {
	net.Conn
	// Server is "NAME:PORT", and Source the client's address as that server last saw it.
	Server string
	Source netip.AddrPort

	reader   *bufio.Reader
	sent     int
	patience time.Duration
}

// Probe opens a connection to "ADDRESS:PORT", and returns once the server has answered within limit.
func (t T) Probe(from *lab.Namespace, network, to string, limit time.Duration) (*Probe, error) {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	conn, err := from.Dial(ctx, network, to)
	if err != nil {
		return nil, err
	}
	p := &Probe{Conn: conn, reader: bufio.NewReaderSize(conn, 1<<16), patience: cmp.Or(t.Patience, Patience)}
	if err := p.ExchangeWithin(limit); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	t.Cleanup(func() { conn.Close() })
	return p, nil
}

// Read reads what the server has sent after the last exchange.
func (p *Probe) Read(buffer []byte) (int, error) { return p.reader.Read(buffer) }

// Exchange is ExchangeWithin the test's patience.
func (p *Probe) Exchange() error { return p.ExchangeWithin(p.patience) }

// ExchangeWithin sends a new request, and waits for it to come back.
func (p *Probe) ExchangeWithin(limit time.Duration) error {
	p.sent++
	return p.RoundTrip(fmt.Sprintf("request %d\n", p.sent), limit)
}

// RoundTrip sends one line, and waits for it to come back.
func (p *Probe) RoundTrip(request string, limit time.Duration) error {
	if err := p.SetDeadline(time.Now().Add(limit)); err != nil {
		return err
	}
	if _, err := io.WriteString(p, request); err != nil {
		return err
	}
	for {
		line, err := p.reader.ReadString('\n')
		if err != nil || line == request {
			return err
		}
		if server, source, ok := strings.Cut(strings.TrimSpace(line), " from "); ok {
			p.Server, p.Source = server, netip.MustParseAddrPort(source)
		}
	}
}

// Echo sends random bytes, and checks that the same come back.
func (p *Probe) Echo(size int) error {
	sent, got := make([]byte, size), make([]byte, size)
	for i := range sent {
		sent[i] = byte(rand.Uint32())
	}
	if err := p.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		return err
	}
	var writer errgroup.Group
	writer.Go(func() error { _, err := p.Write(sent); return err })
	if _, err := io.ReadFull(p, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("%d bytes came back changed from %s", size, p.Server)
	}
	return writer.Wait()
}
