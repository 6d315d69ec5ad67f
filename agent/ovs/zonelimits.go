package ovs

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"shunt/agent/model"
)

var (
	zoneLimit       = regexp.MustCompile(`zone=(\d+),limit=(\d+)`)
	leadingNumber   = regexp.MustCompile(`^(\d+)`)
	connectionTotal = regexp.MustCompile(`Total: (\d+)`)
)

// Limits returns the zones that have a limit of their own.
func (c Conntrack) Limits(ctx context.Context) (map[model.Zone]int, error) {
	reply, err := c.switchd.Call(ctx, "dpctl/ct-get-limits", c.datapath)
	if err != nil {
		return nil, err
	}
	limits := map[model.Zone]int{}
	for _, match := range zoneLimit.FindAllStringSubmatch(reply, -1) {
		// The pattern admits only digits, and OVS prints no number that is too large for its field.
		zone, _ := strconv.ParseUint(match[1], 10, 16)
		limits[model.Zone(zone)], _ = strconv.Atoi(match[2])
	}
	return limits, nil
}

// SetLimits has OVS refuse a zone's new connections while it has so many. Only those count that were opened since the
// zone got a limit. OVS stores no limit, though the kernel datapath's outlive ovs-vswitchd.
func (c Conntrack) SetLimits(ctx context.Context, limits map[model.Zone]int) error {
	args := []string{c.datapath}
	for _, zone := range slices.Sorted(maps.Keys(limits)) {
		args = append(args, fmt.Sprintf("zone=%d,limit=%d", zone, limits[zone]))
	}
	_, err := c.switchd.Call(ctx, "dpctl/ct-set-limits", args...)
	return err
}

// DeleteLimit leaves a zone without a limit of its own.
func (c Conntrack) DeleteLimit(ctx context.Context, zone model.Zone) error {
	_, err := c.switchd.Call(ctx, "dpctl/ct-del-limits", c.datapath, fmt.Sprint("zone=", zone))
	return err
}

// Usage returns how many connections the userspace datapath has, and how many it can have.
func (c Conntrack) Usage(ctx context.Context) (count, capacity int, err error) {
	if count, err = c.number(ctx, leadingNumber, "dpctl/ct-get-nconns"); err == nil {
		capacity, err = c.number(ctx, leadingNumber, "dpctl/ct-get-maxconns")
	}
	return count, capacity, err
}

// Count returns the number of a zone's connections. The daemon goes through the whole table for it.
func (c Conntrack) Count(ctx context.Context, zone model.LocalVLAN) (int, error) {
	return c.number(ctx, connectionTotal, "dpctl/ct-stats-show", zoneArgument(zone))
}

func (c Conntrack) number(ctx context.Context, pattern *regexp.Regexp, command string, args ...string) (int, error) {
	reply, err := c.switchd.Call(ctx, command, append([]string{c.datapath}, args...)...)
	if err != nil {
		return 0, err
	}
	match := pattern.FindStringSubmatch(reply)
	if match == nil {
		return 0, fmt.Errorf("ovs-vswitchd: %s: unexpected reply %q", command, reply)
	}
	return strconv.Atoi(match[1])
}
