package apply

import (
	"shunt/agent/l3/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/model"
)

// DeadDaemons returns the daemons that should run by a plan, and do not.
func DeadDaemons(built *plan.Plan) (dead []model.Service) {
	for _, ns := range built.Namespaces() {
		daemons := ns.Daemons
		if ns.VRRP != nil {
			daemons = append([]model.Daemon{ns.VRRP.Keepalived, ns.VRRP.Conntrackd}, daemons...)
		}
		for _, d := range daemons {
			if d.Config != "" && daemon.PID(d) == 0 {
				dead = append(dead, d.Service)
			}
		}
	}
	return dead
}
