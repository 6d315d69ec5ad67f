package loader

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// silenceLimit is how long after an agent's last sign of life its part of the fast path still grants leases.
const silenceLimit = time.Minute

// udpYouth is how long conntrack takes a UDP connection for a single exchange. No setting changes it.
const udpYouth = 2 * time.Second

// monotonic reads the clock that the programs read with bpf_ktime_get_coarse_ns.
func monotonic() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now) // Fails only for an unknown clock.
	return time.Duration(now.Nano())
}

// tickLength returns the length of a jiffy. A coarse clock advances once a jiffy, so that is its resolution.
func tickLength() (time.Duration, error) {
	var tick unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick); err != nil {
		return 0, fmt.Errorf("ask for the kernel's tick length: %w", err)
	}
	return time.Duration(tick.Nano()), nil
}
