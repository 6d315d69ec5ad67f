package load

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"
)

// The sizes of a DNS query for a short name, and of an answer with a few addresses.
const (
	queryBytes  = 40
	answerBytes = 100
)

func (g *Generator) openQueries(ctx context.Context) error {
	if err := g.bindServer(&g.resolver); err != nil {
		return err
	}
	_, err := g.query(ctx)
	return err
}

// query asks until it has an answer, each time from a new socket.
func (g *Generator) query(ctx context.Context) (_ int, err error) {
	for range stallTimeout / lossTimeout {
		if err = g.ask(ctx); !errors.Is(err, errTimeout) {
			break
		}
	}
	return 1, err
}

func (g *Generator) ask(ctx context.Context) error {
	client := closed
	defer client.close()
	if err := g.dial(&client); err != nil {
		return err
	}
	if _, err := client.write(g.buffer[:queryBytes]); err != nil {
		return err
	}
	if err := g.poll(ctx, lossTimeout, func() error {
		_, from, err := unix.Recvfrom(int(g.resolver), g.buffer, 0)
		if err != nil {
			return err
		}
		return unix.Sendto(int(g.resolver), g.buffer[:answerBytes], 0, from)
	}); err != nil {
		return err
	}
	_, err := g.receive(ctx, client, lossTimeout)
	return err
}
