package apply

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/strongswan"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

func (n *Node) strongSwan(id model.RouterID) strongswan.Daemon {
	return strongswan.Daemon{Dir: filepath.Join(n.settings.VPN.ConfigDir, string(id)), Defaults: n.settings.VPN.DefaultsDir}
}

// leaveIPsec removes the router's strongSwan, unless next keeps it in the namespace that it runs in. next may be nil.
// What a dead one has left goes later, once the rules hold back its traffic.
func (d *Diff) leaveIPsec(ctx context.Context, next *plan.Namespace) *namespace.Stage {
	daemon := d.router.node.strongSwan(d.router.id)
	return d.addOutside(func(p *pass) {
		if !daemon.Exists() || next != nil && (daemon.PID() == 0 || p.ipsecRunsIn(next.Name)) {
			return
		}
		p.Change(model.Remove, "daemon", string(strongswan.Service), func() error { return p.removeIPsec(ctx) })
	})
}

// removeIPsec clears both namespaces, since a dead daemon does not say in which it ran.
func (r *Router) removeIPsec(ctx context.Context) error {
	var namespaces []*netns.Namespace
	for _, name := range []string{r.id.Namespace(), r.id.SNATNamespace()} {
		ns, err := netns.Open(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		defer ns.Close()
		namespaces = append(namespaces, ns)
	}
	return r.node.strongSwan(r.id).Remove(ctx, namespaces...)
}

// ipsecRunsIn takes a namespace that cannot be opened for the right one, so that a passing fault ends no tunnel.
func (r *Router) ipsecRunsIn(name string) bool {
	ns, err := netns.Open(name)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer ns.Close()
	return r.node.strongSwan(r.id).RunsIn(ns)
}

func (p *pass) compareIPsec(ctx context.Context) {
	daemon, want := p.node.strongSwan(p.id), p.plan.IPsec
	if len(want) == 0 {
		return
	}
	// If starter has replaced a dead charon, the kernel still sends with keys that nobody looks after.
	if pid := daemon.PID(); !daemon.RunsIn(p.NS) || p.charon != 0 && p.charon != pid {
		p.Change(model.Add, "daemon", string(strongswan.Service), func() error {
			// Without its address, the daemon could not begin to negotiate.
			if slices.ContainsFunc(p.plan.Devices, func(d plan.Device) bool { return d.External && p.Links[d.Name] == nil }) {
				return errors.New("the gateway is not plugged")
			}
			if err := p.removeIPsec(ctx); err != nil {
				return err
			}
			err := daemon.Start(ctx, p.NS, want)
			p.charon = daemon.PID()
			return err
		})
		return
	}
	p.charon = daemon.PID()
	var changes []model.Change
	actions := daemon.Changes(want)
	for _, name := range set.Sorted(actions) {
		changes = append(changes, model.Change{Action: actions[name], Kind: "VPN connection", Text: model.Name(name).String()})
	}
	if daemon.Exposed() {
		changes = append(changes, model.Change{Action: model.Alter, Kind: "file", Text: "ipsec.secrets readable by its owner only"})
	}
	if len(changes) > 0 {
		p.Step(func() error {
			if err := daemon.Update(ctx, p.NS, want); err != nil {
				return fmt.Errorf("update %s: %w", strongswan.Service, err)
			}
			return nil
		}, changes...)
	}
}

// DeadIPsec reports whether strongSwan should run by a plan, and does not.
func (n *Node) DeadIPsec(built *plan.Plan) bool {
	return built.IPsecNamespace() != nil && n.strongSwan(built.Router.ID).PID() == 0
}

// HasVPN reports whether the node holds keys or rules of a VPN of the router's.
func (r *Router) HasVPN(facts plan.Facts) bool {
	return plan.CheckID(r.id) == nil && (r.node.strongSwan(r.id).HasKeys() || facts.HasVPNRules())
}

// RoutersWithKeys lists the routers whose pre-shared keys are on the node. Unlike namespaces, those outlive a reboot.
func (n *Node) RoutersWithKeys() (ids []model.RouterID) {
	folders, _ := os.ReadDir(n.settings.VPN.ConfigDir) // Most nodes have none.
	for _, folder := range folders {
		if id := model.RouterID(folder.Name()); plan.CheckID(id) == nil && n.strongSwan(id).HasKeys() {
			ids = append(ids, id)
		}
	}
	return ids
}

// VPNStates asks strongSwan about each of a plan's connections. It may be called while the router is being changed.
// With an error, no connection counts as up.
func (n *Node) VPNStates(ctx context.Context, built *plan.Plan) ([]model.VPNState, error) {
	tunnels, err := n.tunnels(ctx, built)
	var states []model.VPNState
	for _, c := range built.Router.VPNConnections {
		state := model.VPNState{ID: c.ID, Service: c.Service, Status: model.VPNDown}
		switch tunnel := tunnels[string(c.ID)]; {
		case !c.AdminUp:
		case c.Fault != "":
			state.Status = model.VPNError
		case tunnel.Up:
			state.Status, state.Loaded = model.VPNActive, true
		default:
			state.Loaded = tunnel.Loaded()
		}
		states = append(states, state)
	}
	return states, err
}

func (n *Node) tunnels(ctx context.Context, built *plan.Plan) (map[string]strongswan.Tunnel, error) {
	daemon, place := n.strongSwan(built.Router.ID), built.IPsecNamespace()
	if place == nil || daemon.PID() == 0 {
		return nil, nil
	}
	ns, err := netns.Open(place.Name)
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	status, err := daemon.Status(ctx, ns)
	return status.Tunnels, err
}
