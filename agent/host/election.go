package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/router"
)

func (r *Router) electionFacts(ctx context.Context, want *model.Router, facts *router.Facts) error {
	if want.VRRP == nil {
		return nil
	}
	device := want.VRRP.Device()
	return r.visit(router.ElectionNamespace(want), func(p *pass) (err error) {
		link := p.links[device]
		if link == nil {
			return nil
		}
		if facts.Electing = daemon.PID(router.FilesOfElection(r.id, r.node.settings).Keepalived) != 0; facts.Electing {
			facts.Primary, err = hasAddress(p.ns, router.VirtualAddress(want.VRRP).Addr())
			return err
		}
		// Without Open vSwitch the port counts as not wired, and the pass will say why.
		if r.node.db.Connect(ctx) == nil {
			iface, _ := r.node.db.Interface(bridgePort(link))
			facts.Connected = onNetwork(iface)
		}
		return nil
	})
}

// keepalivedRuns reports whether the namespace's addresses and routes are keepalived's to change.
func (p *pass) keepalivedRuns() bool { return p.plan.Election != nil && p.plan.Election.Adopted }

// leaveElection stops what is left of an election that next does not carry on. next is nil if there is to be none.
func (r *Router) leaveElection(ctx context.Context, next *router.Election) error {
	if next != nil && next.Adopted {
		return nil
	}
	left := router.FilesOfElection(r.id, r.node.settings)
	if err := r.node.daemons.Stop(ctx, left.Monitor, left.Keepalived, left.VRRP, left.Conntrackd); err != nil || next != nil {
		return err
	}
	r.stopWatching()
	// Only a folder that either agent has made holds this file.
	if _, err := os.Stat(left.StateFile); err == nil {
		return os.RemoveAll(left.Dir)
	}
	return nil
}

func (p *pass) applyElection(ctx context.Context) error {
	e := p.plan.Election
	if e == nil {
		return nil
	}
	// Two watchers would both write the state file.
	errs := []error{p.node.daemons.Stop(ctx, e.Monitor), p.startWatching(ctx)}
	running, _ := os.ReadFile(e.Keepalived.ConfigFile) // A file that cannot be read names no device.
	if slices.ContainsFunc(p.plugged, func(device string) bool { return slices.Contains(strings.Fields(string(running)), device) }) {
		// keepalived does not give a new device the addresses of the one that it replaces. Let a whole node take over.
		p.Due = time.Now()
		return errors.Join(append(errs, p.node.daemons.Stop(ctx, e.Keepalived, e.VRRP, e.Conntrackd))...)
	}
	errs = append(errs, p.applyState(ctx, e))
	// keepalived gives up on a configuration that names a missing device.
	if !slices.ContainsFunc(p.plan.Devices, func(d router.Device) bool { return p.links[d.Name] == nil }) {
		errs = append(errs, p.applyKeepalived(ctx, e))
	}
	return errors.Join(errs...)
}

// applyState brings conntrackd, and then the state file, into line with the node's state.
func (p *pass) applyState(ctx context.Context, e *router.Election) error {
	recorded, _ := os.ReadFile(e.StateFile) // A file that cannot be read differs, and is written anew.
	turned := string(recorded) != string(e.State)
	err := p.applyConntrackd(ctx, e, turned)
	if err != nil {
		// It may not have followed the turn. The one that the next pass starts will.
		err = errors.Join(err, p.node.daemons.Stop(ctx, e.Conntrackd))
	}
	if turned {
		if writeErr := files.Replace(e.StateFile, string(e.State), 0o644); writeErr != nil {
			err = errors.Join(err, fmt.Errorf("record the HA state: %w", writeErr))
		}
	}
	return err
}

func (p *pass) applyKeepalived(ctx context.Context, e *router.Election) error {
	if script, _ := os.ReadFile(e.HealthCheckFile); e.HealthCheck != "" && string(script) != e.HealthCheck {
		if err := files.Replace(e.HealthCheckFile, e.HealthCheck, 0o555); err != nil {
			return fmt.Errorf("write the health check: %w", err)
		}
	}
	// A reload restarts the timer of the next advertisement. In a storm of them the primary would fall silent.
	if info, err := os.Stat(e.Keepalived.ConfigFile); err == nil && e.Adopted && !daemon.Current(e.Keepalived) {
		pause := p.node.settings.HA.AdvertInterval * 3 / 2
		if wait := time.Until(info.ModTime().Add(pause)); wait > 0 && wait <= pause {
			p.Due = time.Now().Add(wait)
			return nil
		}
	}
	if e.Adopted && daemon.PID(e.Keepalived) == 0 {
		p.Due = time.Now() // It has just died, and the next pass removes the addresses that it may have left.
		return nil
	}
	return p.applyDaemon(ctx, e.Keepalived)
}
