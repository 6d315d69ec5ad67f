package apply

import (
	"context"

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

func (p *pass) compareDaemons(ctx context.Context, daemons ...model.Daemon) {
	for _, d := range daemons {
		p.compareDaemon(d, func() error { return p.node.daemons.Apply(ctx, p.ns, d) })
	}
}

func (p *pass) stopDaemons(ctx context.Context, daemons ...model.Daemon) {
	for _, d := range daemons {
		d.Config = ""
		p.compareDaemons(ctx, d)
	}
}

// compareDaemon adds a step that calls apply, and reports true, unless the daemon is wanted and runs as it should.
func (p *pass) compareDaemon(d model.Daemon, apply func() error) (differs bool) {
	switch running, wanted := daemon.PID(d) != 0, d.Config != ""; {
	case !wanted && !running:
		p.step(apply) // It may have left files.
	case !wanted:
		p.change(model.Remove, "daemon", string(d.Service), apply)
	case !running:
		p.change(model.Add, "daemon", string(d.Service), apply)
	case !daemon.Current(d):
		p.change(model.Alter, "daemon", string(d.Service), apply)
	case daemon.Exposed(d):
		p.change(model.Alter, "file", d.ConfigFile+" readable by its owner only", apply)
	default:
		return false
	}
	return true
}
