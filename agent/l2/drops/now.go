package drops

import (
	"context"
	"time"
)

// ReadNow is Read for a rate: it waits for a new reading however fresh the last one is, and however long that takes.
func (c *Counter) ReadNow(ctx context.Context) (Totals, error) {
	c.mu.Lock()
	c.freshUntil = time.Time{}
	c.mu.Unlock()
	if read, _ := c.ask(); read != nil {
		select {
		case <-read:
		case <-ctx.Done():
			return Totals{}, ctx.Err()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.totals, nil
}
