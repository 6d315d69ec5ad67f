// Package applier keeps the proxy that package metadatapath has planned, and the address of its device. A failure is
// reported and tried again, but keeps no port from being wired.
package applier

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/metadatapath"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/flows"
)

const (
	// patience bounds a start of the proxy, which may wait for a name server while the agent's loop waits for it.
	patience = 10 * time.Second
	// restFactor times the length of a failed start passes before the next.
	restFactor = 10
)

// Extension is the metadata_path extension with its applier.
type Extension struct {
	*metadatapath.Extension
	// err is why the last attempt has failed, and nextAttempt when another may be made.
	err         error
	nextAttempt time.Time
	status      atomic.Pointer[admin.Service]
}

// New returns the extension.
func New(settings *model.MetadataPathSettings) *Extension {
	e := &Extension{Extension: metadatapath.New(settings)}
	e.publish()
	return e
}

// Observe has the device and the proxy looked at again, since both can go without an event.
func (e *Extension) Observe(_ context.Context, _ apply.Switch, again bool) error {
	e.Changed = e.Changed || again
	return nil
}

// Diff comes after the flows, so that no revocation waits for the proxy. Ports are reported up only afterwards.
func (e *Extension) Diff(_ apply.Switch, stage apply.Stage) apply.Diff {
	if stage != apply.AfterFlows || !e.Changed {
		return apply.Diff{}
	}
	proxy := e.Proxy()
	return apply.Diff{
		Optional: true,
		Changes:  func(context.Context) ([]model.Change, error) { return e.changes(proxy), nil },
		Commit: func(ctx context.Context) error {
			if start := time.Now(); start.After(e.nextAttempt) {
				e.err = e.keep(ctx, proxy)
				if e.Changed = e.err != nil; e.Changed {
					e.nextAttempt = time.Now().Add(restFactor * time.Since(start))
				}
			}
			e.publish()
			return e.err
		},
	}
}

func (e *Extension) address() netip.Prefix {
	return netip.PrefixFrom(e.Settings.Proxy().Addr(), e.Settings.Range.Bits())
}

func (e *Extension) changes(proxy model.Daemon) (changes []model.Change) {
	if !netdev.Configured(metadatapath.Device, flows.MetadataProxyMAC, e.address()) {
		changes = append(changes, model.Change{Place: metadatapath.Device, Action: model.Add, Kind: "address", Text: e.address().String()})
	}
	// A dry run need not be made under the agent's account.
	proxy.Optional = []string{"user ", "group "}
	change := model.Change{Place: metadatapath.Device, Kind: "daemon", Text: fmt.Sprintf("%s -f %s", proxy.Service, proxy.ConfigFile)}
	switch runs, wanted := daemon.PID(proxy) != 0, proxy.Config != ""; {
	case wanted && !runs:
		change.Action = model.Add
	case runs && !wanted:
		change.Action = model.Remove
	case runs && !daemon.Current(proxy):
		change.Action = model.Alter
	default:
		return changes
	}
	return append(changes, change)
}

// keep stops a proxy that it cannot bring up to date, since that may take an alias for an instance that no longer has it.
func (e *Extension) keep(ctx context.Context, proxy model.Daemon) error {
	// Once the file is written the process must follow, even if the agent is stopping.
	ctx = context.WithoutCancel(ctx)
	supervisor := daemon.Supervisor{KillScripts: e.Settings.KillScripts}
	err := netdev.Configure(metadatapath.Device, flows.MetadataProxyMAC, e.address())
	if err == nil && proxy.Config != "" {
		err = run(ctx, proxy)
	}
	if err != nil || proxy.Config == "" {
		err = errors.Join(err, supervisor.Stop(ctx, proxy))
	}
	if err != nil {
		return fmt.Errorf("run the metadata proxy: %w", err)
	}
	return nil
}

// run has a new process take over from the one that runs, which finishes the requests that it has.
func run(ctx context.Context, proxy model.Daemon) error {
	pid := daemon.PID(proxy)
	if pid != 0 && daemon.Current(proxy) {
		return nil
	}
	if pid != 0 {
		proxy.Args = append(proxy.Args, "-sf", strconv.Itoa(pid))
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := daemon.Start(ctx, netns.Current, proxy); err != nil {
		return err
	}
	return daemon.Await(ctx, proxy)
}

func (e *Extension) publish() {
	status := admin.Service{Name: "metadata_path", Ports: len(e.Guests)}
	if e.err != nil {
		status.Error = e.err.Error()
	}
	e.status.Store(&status)
}

// Services may be called from any goroutine.
func (e *Extension) Services() []admin.Service { return []admin.Service{*e.status.Load()} }
