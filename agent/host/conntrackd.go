package host

import (
	"context"
	"errors"
	"fmt"

	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/router"
)

// conntrackdTurns are the commands with which conntrackd follows a change of state.
var conntrackdTurns = map[model.HAState][][]string{
	// Take charge of the connections that the kernel has from the last primary, and tell the other nodes of them.
	model.HAPrimary: {{"-R"}, {"-B"}},
	// Disown them, or their timing out here would delete them on the primary. Then ask it for what is new.
	model.HABackup: {{"-f", "internal"}, {"-n"}},
}

func (p *pass) applyConntrackd(ctx context.Context, e *router.Election, turned bool) error {
	d := e.Conntrackd
	if d.Config == "" {
		return p.node.daemons.Stop(ctx, d)
	}
	if daemon.PID(d) == 0 || !daemon.Current(d) {
		if err := p.startConntrackd(ctx, e); err != nil {
			return err
		}
	} else if !turned {
		return nil
	}
	for _, command := range conntrackdTurns[e.State] {
		if err := p.ns.Detach(ctx, string(d.Service), append([]string{"-C", d.ConfigFile}, command...)...); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) startConntrackd(ctx context.Context, e *router.Election) error {
	p.Changed = true
	d := e.Conntrackd
	// An agent may have ended between starting one and finding it.
	if err := daemon.RecordPID(p.ns, d); err != nil {
		return err
	}
	if err := p.node.daemons.Stop(ctx, d); err != nil {
		return err
	}
	if err := errors.Join(files.Remove(e.ConntrackdLock), files.Remove(e.ConntrackdSocket)); err != nil {
		return err
	}
	if err := daemon.Start(ctx, p.ns, d); err != nil {
		return err
	}
	if err := daemon.RecordPID(p.ns, d); err != nil || daemon.PID(d) != 0 {
		return err
	}
	return fmt.Errorf("%s was started, but does not run; see the system log", d.Service)
}
