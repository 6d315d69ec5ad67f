package fastpath

import (
	"context"

	"shunt/agent/fastpath/lifetime"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

// usesUserspaceConntrack reports whether the firewall's connections are in the userspace datapath's own table.
func (s *Switch) usesUserspaceConntrack() bool {
	settings := s.config.Settings
	return settings.HasFirewall() && !s.isHybrid() && settings.OVS.Datapath != model.KernelDatapath
}

// tuneConntrack has the firewall accept segments beyond the window that it has seen. The kernel datapath does so by
// itself.
func (s *Switch) tuneConntrack(ctx context.Context) (err error) {
	switch {
	case s.config.Settings.Firewall == model.HybridFirewall:
		err = conntrack.BeLiberal()
	case s.usesUserspaceConntrack():
		_, err = s.config.Switchd.Call(ctx, "dpctl/ct-disable-tcp-seq-chk", "netdev@ovs-netdev")
	}
	return err
}

// keepConntrack comes before an earlier agent's programs are replaced or removed. Without acceleration, stopKeeper is
// to be called once they are.
func (s *Switch) keepConntrack() {
	if err := conntrack.RestoreTimeouts(func(zone model.Zone) bool { return zone != 0 }); err != nil {
		s.log.Warn("cannot put back conntrack's timeouts, which an earlier release raised", "error", err)
	}
	keeper := lifetime.NewKeeper(lifetime.Zones, s.config.FastPath.PinPath, s.log)
	if !s.config.FastPath.Enabled {
		s.stopKeeper = keeper.Finish
		return
	}
	s.stopKeeper = background(keeper.Run)
}
