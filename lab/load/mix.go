package load

import (
	"context"
	"errors"
)

// What one operation of a Mix holds, besides its short connection and its bulk.
const (
	mixQueries   = 2
	mixRequests  = 10
	mixDatagrams = 20
)

func (g *Generator) openMix(ctx context.Context) error {
	if g.path.Crowd == nil {
		return errors.New("a mix needs a crowd")
	}
	if err := g.openStream(ctx); err != nil {
		return err
	}
	g.bulk, g.flow = g.flow, closedPair
	for range mixRequests {
		if err := g.connectLasting(ctx); err != nil {
			return err
		}
		g.pool, g.flow = append(g.pool, g.flow), closedPair
	}
	// Each operation begins by closing the short connection of the one before.
	if err := g.connect(ctx); err != nil {
		return err
	}
	return g.openQueries(ctx)
}

func (g *Generator) sendMix(ctx context.Context) (int, error) {
	if _, err := g.reconnect(ctx); err != nil {
		return 0, err
	}
	for range mixQueries {
		if _, err := g.query(ctx); err != nil {
			return 0, err
		}
	}
	for _, connection := range g.pool {
		if err := g.exchange(ctx, connection); err != nil {
			return 0, err
		}
	}
	if err := g.path.Crowd.deliver(ctx, mixDatagrams); err != nil {
		return 0, err
	}
	return 1, g.send(ctx, g.bulk.client, g.bulk.server, BulkBytes)
}

// deliver sends in a crowd's flows until so many datagrams have arrived.
func (g *Generator) deliver(ctx context.Context, count int) error {
	for range stallTimeout / lossTimeout {
		arrived, err := g.sendInTurn(ctx, count)
		if count -= arrived; err != nil || count == 0 {
			return err
		}
	}
	return errTimeout
}
