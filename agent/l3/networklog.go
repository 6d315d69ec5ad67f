package l3

import (
	"context"

	"shunt/agent/admin"
)

func (a *Agent) runNetworkLog(ctx context.Context) error {
	if log := a.config.NetworkLog; log != nil {
		log.Run(ctx)
	}
	return nil
}

// networkLogStatus is nil unless an extension logs, or a topology has had something logged.
func (a *Agent) networkLogStatus(routers []admin.Router) *admin.NetworkLog {
	if a.config.NetworkLog == nil {
		return nil
	}
	status := a.config.NetworkLog.Status()
	for _, router := range routers {
		status.Ports += router.LoggedPorts
		if router.SNATLogged {
			status.Ports++
		}
	}
	if status == (admin.NetworkLog{}) && !a.config.Settings.Extensions.Logs() {
		return nil
	}
	return &status
}
