package zones

import (
	"context"
	"errors"
	"fmt"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// maxAllowance is small, because the kernel walks a limited zone's new connections each time it adds one. It is no round
// number, so that an operator's limit is not mistaken for one that an earlier agent has left.
const maxAllowance = 1021

// limiter keeps the limits of OVS's zones. A nil limiter does nothing.
type limiter struct {
	switchd  *ovs.Switchd
	datapath ovs.Conntrack
	// configured is the limit that every local VLAN's zone always has, or zero.
	configured int

	// start is the start of ovs-vswitchd that limited is true of.
	start uint64
	// limited has the zones that are held to their allowance, each with the limit that it had before, or zero.
	limited map[model.Zone]int
}

func isLocalVLAN(zone model.Zone) bool {
	return model.Zone(model.MinLocalVLAN) <= zone && zone <= model.Zone(model.MaxLocalVLAN)
}

// apply lets each greedy zone have only a few more connections than it has, and lifts the limits of the others.
func (l *limiter) apply(ctx context.Context, greedy map[model.Zone]int, capacity int) error {
	if l == nil {
		return nil
	}
	allowance := max(1, min(capacity/100, maxAllowance))
	if start := l.switchd.Starts(); start != l.start {
		if err := l.reset(ctx, allowance); err != nil {
			return err
		}
		l.start = start
	}
	added := map[model.Zone]int{}
	for zone := range greedy {
		if _, limited := l.limited[zone]; !limited && isLocalVLAN(zone) {
			added[zone] = allowance
		}
	}
	if len(added) > 0 {
		before, err := l.datapath.Limits(ctx)
		if err == nil {
			err = l.datapath.SetLimits(ctx, added)
		}
		if err != nil {
			return err
		}
		for zone := range added {
			l.limited[zone] = before[zone]
			if before[zone] == allowance {
				l.limited[zone] = l.configured // An attempt that seemed to fail has set it.
			}
		}
	}
	return l.lift(ctx, greedy)
}

// reset gives a new ovs-vswitchd the configured limits, or takes over what an earlier agent has left. OVS's default limit
// would not do for the configured ones: it covers other programs' zones too, and the userspace datapath of OVS 3.1 counts
// all of them together.
func (l *limiter) reset(ctx context.Context, allowance int) error {
	l.limited = map[model.Zone]int{}
	if l.configured != 0 {
		limits := map[model.Zone]int{}
		for vlan := model.MinLocalVLAN; vlan <= model.MaxLocalVLAN; vlan++ {
			limits[model.Zone(vlan)] = l.configured
		}
		if err := l.datapath.SetLimits(ctx, limits); err != nil {
			return fmt.Errorf("[shunt] max_network_connections is not in force: %w", err)
		}
		return nil
	}
	found, err := l.datapath.Limits(ctx)
	for zone, limit := range found {
		if limit == allowance && isLocalVLAN(zone) {
			l.limited[zone] = 0
		}
	}
	return err
}

// lift gives each limited zone that is not greedy the limit that it had before.
func (l *limiter) lift(ctx context.Context, greedy map[model.Zone]int) (errs error) {
	if l == nil {
		return nil
	}
	for zone, before := range l.limited {
		if _, stays := greedy[zone]; stays {
			continue
		}
		var err error
		if before == 0 {
			err = l.datapath.DeleteLimit(ctx, zone)
		} else {
			err = l.datapath.SetLimits(ctx, map[model.Zone]int{zone: before})
		}
		if errs = errors.Join(errs, err); err == nil {
			delete(l.limited, zone)
		}
	}
	return errs
}
