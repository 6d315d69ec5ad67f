package lab

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Poll is Await at a steady pace, for callers that time what they wait for.
func Poll(ctx context.Context, pause, limit time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		err := check()
		if err == nil || errors.Is(err, ErrExited) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		case <-time.After(pause):
		}
	}
}
