package ovs

import (
	"context"
	"errors"
	"time"
)

// ErrRefused matches the error of a command that a daemon received and turned down.
var ErrRefused = errors.New("refused")

// revalidationBound is twice the longest that OVS lets a round of revalidation take before it sheds cached flows,
// and a second to spare.
const revalidationBound = 5 * time.Second

// AwaitRevalidation returns once the datapath's cached flows reflect every change that was made before the call.
func (s *Switchd) AwaitRevalidation(ctx context.Context) error {
	// The first round to end may have begun before the change.
	for range 2 {
		_, err := s.Call(ctx, "revalidator/wait")
		if errors.Is(err, ErrRefused) {
			// OVS cannot wait while bridges of two datapath types exist. Purging the cache instead would turn every
			// flow on the node into an upcall.
			select {
			case <-time.After(revalidationBound):
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
