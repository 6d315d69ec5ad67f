package apply

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// dnsmasq is what its files do not say of a server.
type dnsmasq struct {
	// adopted says that this agent has started or reloaded it, and loaded that it has done so since the files last
	// changed. Whoever wrote them before may have ended without telling it.
	adopted, loaded bool
}

// addDnsmasqStages returns the last. The files are written even if the device is not ready.
func (p *pass) addDnsmasqStages(ctx context.Context, server *plan.Server, configured *namespace.Stage) *namespace.Stage {
	if p.dnsmasqs[server.Path] == nil {
		p.dnsmasqs[server.Path] = new(dnsmasq)
	}
	state := p.dnsmasqs[server.Path]
	written := p.Stage(func() error { p.compareFiles(ctx, server, state); return nil })
	running := p.Stage(func() error { p.compareProcess(ctx, server, state); return nil }, written, configured)
	// Only now can the lease of a port that is gone no longer be renewed.
	return p.Stage(func() error { p.compareLeases(ctx, server, state); return nil }, running)
}

func (p *pass) compareFiles(ctx context.Context, server *plan.Server, state *dnsmasq) {
	for _, name := range set.Sorted(server.Files) {
		path := filepath.Join(server.Path, name)
		have, err := os.ReadFile(path)
		if err == nil && plan.SameLines(string(have), server.Files[name]) {
			continue
		}
		p.Change(model.Alter, "file", path, func() error {
			state.loaded = false
			var reassigned []netip.Addr
			if name == plan.HostsFile {
				reassigned = server.Reassigned(string(have))
			}
			// Stopping it first leaves no files that a later agent could wrongly take for read. Once the new hosts are
			// written, nothing would show that a lease is an earlier port's.
			if !p.node.mayReload(server) || len(reassigned) > 0 {
				if err := p.stop(ctx, server, reassigned); err != nil {
					return err
				}
			}
			return files.Replace(path, server.Files[name], 0o644)
		})
	}
}

func (p *pass) compareProcess(ctx context.Context, server *plan.Server, state *dnsmasq) {
	start := func() error { return p.start(ctx, server, state) }
	switch pid := daemon.PID(server.Dnsmasq); {
	case pid == 0:
		p.Change(model.Add, "daemon", string(plan.Service), start)
	case !server.SameArguments(arguments(pid)), !state.adopted && isNewer(p.node.settings.ConfigFile, server.Dnsmasq.PIDFile):
		p.Change(model.Alter, "daemon", string(plan.Service), start)
	case state.loaded:
	case !p.node.mayReload(server):
		// It would have been stopped for a change, so it has the files as the last agent has left them.
		p.Step(func() error { state.adopted, state.loaded = true, true; return nil })
	default:
		p.Step(func() error { return p.reload(ctx, server, state, pid) })
	}
}

func arguments(pid int) []string {
	return strings.Split(read(fmt.Sprint("/proc/", pid), "cmdline"), "\x00")[1:]
}

// isNewer reports whether both files exist, and the first was written after the second.
func isNewer(first, second string) bool {
	a, errA := os.Stat(first)
	b, errB := os.Stat(second)
	return errA == nil && errB == nil && a.ModTime().After(b.ModTime())
}

// stop leaves the leases that dnsmasq is to start with, which are none for the IPv6 addresses given.
func (p *pass) stop(ctx context.Context, server *plan.Server, reassigned []netip.Addr) error {
	if err := p.node.Daemons.Stop(ctx, server.Dnsmasq); err != nil {
		return err
	}
	return files.Replace(filepath.Join(server.Path, plan.LeasesFile), server.InitialLeases(readLeases(server), reassigned), 0o644)
}

// start also stops one that runs.
func (p *pass) start(ctx context.Context, server *plan.Server, state *dnsmasq) error {
	err := p.stop(ctx, server, nil)
	if server.LogDir != "" {
		err = errors.Join(err, os.MkdirAll(server.LogDir, 0o755))
	}
	if err != nil {
		return err
	}
	if err := daemon.Launch(ctx, p.NS, server.Dnsmasq); err != nil {
		return err
	}
	*state = dnsmasq{adopted: true, loaded: true}
	return nil
}
