package fastpath

import (
	"context"
	"errors"

	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

func isPoliced(iface vswitch.Interface) bool {
	return iface.PolicingRate != 0 || iface.PolicingPacketRate != 0
}

// makeWayForPolicing lets OVS enforce its rate limits. Before Linux 6.6 the hooks need a clsact qdisc, which stays on
// a device when they go, and OVS only logs that it cannot put its policer there. The qdisc may be an earlier agent's,
// so this is done without acceleration too.
func (s *Switch) makeWayForPolicing(ctx context.Context) {
	if !s.policingDue {
		return
	}
	s.policingDue = false
	var policed []maps.Ifindex
	for _, iface := range s.config.DB.Interfaces() {
		if isPoliced(iface) {
			policed = append(policed, maps.Ifindex(iface.Index))
		}
	}
	if len(policed) == 0 {
		return
	}
	freed, err := loader.FreeIngress(policed...)
	if freed || s.policingUnapplied {
		// OVS tries again only when its configuration changes.
		applyErr := s.config.DB.Apply(ctx, new(ovs.Txn))
		s.policingUnapplied, err = applyErr != nil, errors.Join(err, applyErr)
	}
	if err != nil {
		s.log.Error("a rate limit may not be enforced; trying again", "error", err)
	}
}
