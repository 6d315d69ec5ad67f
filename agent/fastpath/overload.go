package fastpath

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/digitalocean/go-openvswitch/ovsnl"
)

const (
	// overloadPoll is well within the 500 ms between two of the rounds in which OVS sheds cached flows.
	overloadPoll = 100 * time.Millisecond
	// overloadLasts is how long OVS counts as overloaded after it has lost an upcall.
	overloadLasts = 30 * time.Second
)

// overload follows the kernel's count of lost upcalls.
type overload struct {
	lost  uint64
	until time.Time
}

// observe takes a reading of the count, and reports whether OVS is overloaded. A new datapath counts from zero.
func (o *overload) observe(lost uint64, now time.Time) bool {
	if lost > o.lost {
		o.until = now.Add(overloadLasts)
	}
	o.lost = lost
	return now.Before(o.until)
}

func lostUpcalls(kernel *ovsnl.Client) (lost uint64, err error) {
	datapaths, err := kernel.Datapath.List()
	for _, datapath := range datapaths {
		lost += datapath.Stats.Lost
	}
	return lost, err
}

// watchOverload keeps the programs told whether OVS is overloaded. It asks the kernel, and outside the agent's loop,
// because an overloaded ovs-vswitchd may keep both waiting.
func (s *Switch) watchOverload() error {
	kernel, err := ovsnl.New()
	if err != nil {
		return fmt.Errorf("reach the kernel's OVS datapath: %w", err)
	}
	lost, err := lostUpcalls(kernel)
	if err := errors.Join(err, s.programs.SetOverloaded(false)); err != nil {
		kernel.Close()
		return fmt.Errorf("count the upcalls that OVS has lost: %w", err)
	}
	programs, state, told := s.programs, overload{lost: lost}, false
	s.stopOverloadWatch = background(func(ctx context.Context) {
		defer kernel.Close()
		for poll := time.Tick(overloadPoll); ; {
			select {
			case <-ctx.Done():
				return
			case <-poll:
			}
			// Without a count it is safe to assume the worst, which only costs speed.
			lost, err := lostUpcalls(kernel)
			overloaded := err != nil || state.observe(lost, time.Now())
			if overloaded == told || programs.SetOverloaded(overloaded) != nil {
				continue
			}
			told = overloaded
			switch {
			case err != nil:
				s.log.Warn("cannot count the upcalls that OVS has lost; leases are renewed more often", "error", err)
			case overloaded:
				s.log.Warn("OVS is losing upcalls; leases are renewed more often, to keep their flows in its cache")
			default:
				s.log.Info("OVS has stopped losing upcalls")
			}
		}
	})
	return nil
}
