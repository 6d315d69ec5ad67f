package l2

import (
	"context"
	"errors"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// limitConnections gives each new ovs-vswitchd the limits, which OVS does not store. A failure holds up no port.
func (a *Agent) limitConnections(ctx context.Context) {
	if a.settings.MaxConnections == 0 || a.settings.Firewall != model.OVSFirewall || a.limitedIn == a.switchdGone {
		return
	}
	err := a.switchd.LimitZones(ctx, a.settings.OVS.Datapath, a.settings.MaxConnections)
	if err != nil {
		a.log.Warn("[shunt] max_network_connections is not in force", "error", err)
	}
	if err == nil || errors.Is(err, ovs.ErrRefused) {
		a.limitedIn = a.switchdGone
	}
}
