package apply

import (
	"context"
	"errors"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
)

// conntrackdCommands are those with which conntrackd follows a change of state.
var conntrackdCommands = map[model.HAState][][]string{
	// Take charge of the connections that the kernel has from the last primary, and tell the other nodes of them.
	model.HAPrimary: {{"-R"}, {"-B"}},
	// Disown them, or their timing out here would delete them on the primary. Then ask it for what is new.
	model.HABackup: {{"-f", "internal"}, {"-n"}},
}

func (p *pass) compareConntrackd(ctx context.Context, v *plan.VRRP, stateChanged bool) {
	d := v.Conntrackd
	if d.Config == "" {
		p.StopDaemons(ctx, d)
		return
	}
	// follow tells conntrackd the state, unless err says that it does not run.
	follow := func(err error) error {
		for _, command := range conntrackdCommands[v.State] {
			if err == nil {
				err = p.NS.Detach(ctx, nil, string(d.Service), append([]string{"-C", d.ConfigFile}, command...)...)
			}
		}
		if err != nil {
			// It may not know the state. The one that the next pass starts will.
			return errors.Join(err, p.node.Daemons.Stop(ctx, d))
		}
		return nil
	}
	starts := p.CompareDaemon(d, func() error { return follow(p.startConntrackd(ctx, v)) })
	if stateChanged && !starts {
		p.Step(func() error { return follow(nil) })
	}
}

func (p *pass) startConntrackd(ctx context.Context, v *plan.VRRP) error {
	d := v.Conntrackd
	// An agent may have ended between starting one and finding it.
	if err := daemon.RecordPID(p.NS, d); err != nil {
		return err
	}
	if err := p.node.Daemons.Stop(ctx, d); err != nil {
		return err
	}
	if err := errors.Join(files.Remove(v.ConntrackdLock), files.Remove(v.ConntrackdSocket)); err != nil {
		return err
	}
	if err := daemon.Start(ctx, p.NS, d); err != nil {
		return err
	}
	if err := daemon.RecordPID(p.NS, d); err != nil || daemon.PID(d) != 0 {
		return err
	}
	return errors.New("it was started, but does not run; see the system log")
}
