package ovs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"shunt/agent/model"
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

// Connections are flushed through a bridge, which picks its own datapath. dpctl/flush-conntrack would have to be told
// which, and in OVS 3.1.0 it cannot be.

// FlushZone deletes the connections of a conntrack zone.
func (s *Switchd) FlushZone(ctx context.Context, bridge string, zone model.LocalVLAN) error {
	if _, err := s.ofctl(ctx, nil, "ct-flush-zone", s.socket(bridge), strconv.Itoa(int(zone))); err != nil {
		return fmt.Errorf("flush conntrack zone %d: %w", zone, err)
	}
	return nil
}

// FlushAddress deletes a zone's connections from and to addr. It needs OVS 3.1.
func (s *Switchd) FlushAddress(ctx context.Context, bridge string, zone model.LocalVLAN, addr netip.Addr) error {
	field := "ct_nw"
	if addr.Is6() {
		field = "ct_ipv6"
	}
	for _, end := range []string{"src", "dst"} {
		tuple := fmt.Sprintf("%s_%s=%s", field, end, addr)
		if _, err := s.ofctl(ctx, nil, "ct-flush", s.socket(bridge), fmt.Sprintf("zone=%d", zone), tuple); err != nil {
			return fmt.Errorf("flush the connections of %s in zone %d: %w", addr, zone, err)
		}
	}
	return nil
}
