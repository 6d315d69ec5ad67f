package ovs

import (
	"context"
	"fmt"

	"shunt/agent/model"
)

// LimitZones limits the connections in the zone of every local VLAN. OVS's default limit would not do instead: it
// covers other programs' zones too, and the userspace datapath of OVS 3.1 counts all of them together.
func (s *Switchd) LimitZones(ctx context.Context, datapath model.Datapath, limit int) error {
	args := []string{fmt.Sprintf("%s@ovs-%[1]s", datapath)}
	for zone := model.MinLocalVLAN; zone <= model.MaxLocalVLAN; zone++ {
		args = append(args, fmt.Sprintf("zone=%d,limit=%d", zone, limit))
	}
	_, err := s.Call(ctx, "dpctl/ct-set-limits", args...)
	return err
}
