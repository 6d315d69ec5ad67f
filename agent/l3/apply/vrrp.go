package apply

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/namespace"
)

func (r *Router) vrrpFacts(ctx context.Context, want *model.Router, facts *plan.Facts) error {
	if want.VRRP == nil {
		return nil
	}
	device := want.VRRP.Device()
	return r.read(plan.VRRPNamespace(want), func(p *pass) (err error) {
		link := p.Links[device]
		if link == nil {
			return nil
		}
		keepalived := plan.FilesOfVRRP(r.id, r.node.settings).Keepalived
		if facts.Running = daemon.PID(keepalived) != 0; facts.Running {
			config, _ := os.ReadFile(keepalived.ConfigFile) // A file that cannot be read names no route.
			facts.UnmarkedRoutes = plan.HasUnmarkedRoutes(string(config))
			facts.Primary, err = hasAddress(p.NS, plan.VirtualAddress(want.VRRP).Addr())
			return err
		}
		// Without Open vSwitch the port counts as not wired, and the Diff will say why.
		if r.node.DB.Connect(ctx) == nil {
			iface, _ := r.node.DB.Interface(namespace.BridgePort(link))
			facts.Connected = namespace.OnNetwork(iface)
		}
		return nil
	})
}

// keepalivedRuns reports whether the namespace's addresses and routes are keepalived's to change.
func (p *pass) keepalivedRuns() bool { return p.plan.VRRP != nil && p.plan.VRRP.Adopted }

// leaveVRRP stops what is left of VRRP that next does not carry on. next is nil if the router is not to be HA.
func (d *Diff) leaveVRRP(ctx context.Context, next *plan.VRRP) *namespace.Stage {
	left := plan.FilesOfVRRP(d.router.id, d.router.node.settings)
	stopped := d.addOutside(func(p *pass) {
		if next == nil || !next.Adopted {
			p.StopDaemons(ctx, left.Monitor, left.Keepalived, left.Child, left.Conntrackd)
		}
	})
	if next != nil {
		return stopped
	}
	return d.addOutside(func(p *pass) {
		p.Step(func() error { p.stopWatching(); return nil })
		// Only a folder that either agent has made holds this file.
		if _, err := os.Stat(left.StateFile); err == nil {
			p.Change(model.Remove, "file", left.Dir, func() error { return os.RemoveAll(left.Dir) })
		}
	}, stopped)
}

func (p *pass) compareVRRP(ctx context.Context) error {
	v := p.plan.VRRP
	p.StopDaemons(ctx, v.Monitor) // Two watchers would both write the state file.
	p.Step(func() error { return p.startWatching(ctx) })
	running, _ := os.ReadFile(v.Keepalived.ConfigFile) // A file that cannot be read names no device.
	if slices.ContainsFunc(p.Plugged, func(device string) bool { return slices.Contains(strings.Fields(string(running)), device) }) {
		// keepalived does not give a new device the addresses of the one that it replaces. Let a whole node take over.
		p.StopDaemons(ctx, v.Keepalived, v.Child, v.Conntrackd)
		p.Step(func() error { p.Due = time.Now(); return nil })
		return nil
	}
	// The state file records that conntrackd has been told.
	p.compareConntrackd(ctx, v, !namespace.Holds(v.StateFile, string(v.State)))
	p.CompareFile(v.StateFile, string(v.State), 0o644)
	// keepalived gives up on a configuration that names a missing device.
	if slices.ContainsFunc(p.plan.Devices, func(d plan.Device) bool { return p.Links[d.Name] == nil }) {
		return nil
	}
	if v.HealthCheck != "" {
		p.CompareFile(v.HealthCheckFile, v.HealthCheck, 0o555)
	}
	p.CompareDaemon(v.Keepalived, func() error { return p.applyKeepalived(ctx, v) })
	return nil
}

func (p *pass) applyKeepalived(ctx context.Context, v *plan.VRRP) error {
	// A reload restarts the timer of the next advertisement. In a storm of them the primary would fall silent.
	if info, err := os.Stat(v.Keepalived.ConfigFile); err == nil && v.Adopted && !daemon.Current(v.Keepalived) {
		pause := p.node.settings.HA.AdvertInterval * 3 / 2
		if wait := time.Until(info.ModTime().Add(pause)); wait > 0 && wait <= pause {
			p.Due = time.Now().Add(wait)
			return nil
		}
	}
	if v.Adopted && daemon.PID(v.Keepalived) == 0 {
		p.Due = time.Now() // It has just died, and the next pass removes the addresses that it may have left.
		return nil
	}
	if !namespace.Holds(v.HealthCheckFile, v.HealthCheck) {
		return errors.New("its health check is not written")
	}
	err := p.node.Daemons.Apply(ctx, p.NS, v.Keepalived)
	scripts, _ := fs.Glob(os.DirFS(v.Dir), plan.HealthCheckFiles) // The pattern is well formed.
	for _, name := range scripts {
		if script := filepath.Join(v.Dir, name); err == nil && script != v.HealthCheckFile {
			err = files.Remove(script)
		}
	}
	return err
}
