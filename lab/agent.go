package lab

import (
	"cmp"
	"context"
	"fmt"
	"syscall"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// Agent is one of Shunt's agents on a member of a cluster.
type Agent struct {
	// Process is nil before Start, and after Stop or Kill.
	Process *Process
	// Binary and Accelerate are read by Start.
	Binary     string
	Accelerate bool

	kind admin.Agent
	host *Host
	// revision is the least that the agent reports once it has read the last topology written.
	revision uint64
}

// Start starts the agent and waits until its status socket answers. Member.Sync waits for the rest.
func (a *Agent) Start(ctx context.Context) (err error) {
	if a.Process != nil {
		return fmt.Errorf("%s has been started already", a.Process)
	}
	argv := []string{a.Binary, string(a.kind), "--config-file", ConfigPath, "--topology", TopologyPath}
	if a.Accelerate {
		argv = append(argv, "--accelerate")
	}
	if a.Process, err = a.host.Start(string(a.kind), argv...); err != nil {
		return err
	}
	a.revision = 1
	return a.await(ctx, func() error {
		_, err := a.status(ctx)
		return err
	})
}

// Stop ends the agent with SIGTERM. It fails if the agent does not exit with status 0.
func (a *Agent) Stop(ctx context.Context) error {
	process := a.Process
	if process == nil {
		return nil
	}
	if err := process.Stop(ctx); err != nil {
		return err
	}
	a.Process = nil
	if !process.cmd.ProcessState.Success() {
		return process.Exited()
	}
	return nil
}

// Kill ends the agent with SIGKILL.
func (a *Agent) Kill() {
	if a.Process != nil {
		a.Process.Kill()
		a.Process = nil
	}
}

func (a *Agent) status(ctx context.Context) (admin.Status, error) {
	return admin.Query[admin.Status](ctx, a.host.Path(model.DefaultRunDir), a.kind)
}

func (a *Agent) reload(ctx context.Context) error {
	if a.Process == nil {
		return nil
	}
	// The agent may be ahead of our count, if someone else has sent it SIGHUP.
	status, err := a.status(ctx)
	if err != nil {
		return cmp.Or(a.Process.Exited(), err)
	}
	a.revision = max(a.revision, status.Sync.Revision) + 1
	return a.Process.Signal(syscall.SIGHUP)
}

func (a *Agent) await(ctx context.Context, check func() error) error {
	if err := Await(ctx, func() error {
		if err := a.Process.Exited(); err != nil {
			return err
		}
		return check()
	}); err != nil {
		return fmt.Errorf("wait for %s: %w", a.Process, err)
	}
	return nil
}

func (a *Agent) awaitSync(ctx context.Context) error {
	if a.Process == nil {
		return nil
	}
	return a.await(ctx, func() error {
		status, err := a.status(ctx)
		if err != nil {
			return err
		}
		return a.inSync(status)
	})
}

func (a *Agent) inSync(status admin.Status) error {
	if !status.Sync.InSync || status.Sync.Revision < a.revision {
		return fmt.Errorf("not in sync with revision %d: sync %+v, source %+v", a.revision, status.Sync, status.Source)
	}
	return nil
}
