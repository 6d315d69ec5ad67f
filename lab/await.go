package lab

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Polling slows down, so that under emulation it does not starve what it waits for.
const (
	firstPoll   = 25 * time.Millisecond
	slowestPoll = 500 * time.Millisecond
)

// ErrExited says that a process has ended. Await does not retry it.
var ErrExited = errors.New("exited")

// Await calls check until it succeeds. If ctx ends first, the error holds check's last complaint.
func Await(ctx context.Context, check func() error) error {
	var last error
	for pause := firstPoll; ; pause = min(pause*5/4, slowestPoll) {
		err := check()
		if err == nil || errors.Is(err, ErrExited) {
			return err
		}
		// A check that ctx cut short says less than the one before it.
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), last)
		case <-time.After(pause):
		}
	}
}
