package fastpath

import (
	"context"
	"errors"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

func isPoliced(iface vswitch.Interface) bool {
	return iface.PolicingRate != 0 || iface.PolicingPacketRate != 0
}

// keepsHooks reports whether a device has hooks or may be about to get them.
func (s *Switch) keepsHooks(device maps.Ifindex) bool {
	if s.written == nil {
		return s.programs != nil
	}
	_, wanted := s.written.hooks.role(device)
	return wanted && s.written.hooks.refused[device] == ""
}

// makeWayForPolicing lets OVS enforce the rate limits of devices without hooks. Before Linux 6.6 the hooks need a clsact
// qdisc, which stays on a device when they go, and OVS only logs that it cannot put its policer there. The qdisc may be
// an earlier agent's, so this is done without acceleration too.
func (s *Switch) makeWayForPolicing(ctx context.Context) {
	if !s.policingDue {
		return
	}
	s.policingDue = false
	var freed bool
	var err error
	var policed []maps.Ifindex
	configured := map[maps.Ifindex]model.Policer{}
	for _, iface := range s.config.DB.Interfaces() {
		if device := maps.Ifindex(iface.Index); isPoliced(iface) {
			policed, configured[device] = append(policed, device), standInFor(policerOf(iface))
		}
	}
	if !loader.HasTCX() {
		freed, err = loader.ReturnPolicers(s.config.FastPath.PinPath, configured, s.keepsHooks)
	}
	if len(policed) > 0 {
		emptied, freeErr := loader.FreeIngress(policed...)
		freed, err = freed || emptied, errors.Join(err, freeErr)
	}
	if freed || s.policingUnapplied {
		// OVS tries again only when its configuration changes.
		applyErr := s.config.DB.Apply(ctx, new(ovs.Txn))
		s.policingUnapplied, err = applyErr != nil, errors.Join(err, applyErr)
	}
	if err != nil {
		s.log.Error("a rate limit may not be enforced; trying again", "error", err)
	}
}
