package apply

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/namespace"
)

// Router is one router's share of the node. Only one goroutine at a time may use it.
type Router struct {
	node *Node
	id   model.RouterID
	// saved has the iptables rules that were read since Facts was called, by namespace.
	saved map[string]*savedRules
	// revocations has what conntrack is yet to be rid of, by namespace.
	revocations map[string]*revocation
	// announced has the proxied addresses that the external network has been told of, each with its MAC.
	announced map[netip.Addr]model.MAC
	// unlinked says that the router has left a floating namespace, which is yet to be tidied.
	unlinked bool
	watch    *watch
	// charon is the process in which strongSwan was last seen to run.
	charon int
	// meteringWatches and logReaders are by namespace.
	meteringWatches map[string]meteringWatch
	logReaders      map[string]*logReader
}

// Router returns a handle on a router, which need not exist.
func (n *Node) Router(id model.RouterID) *Router {
	return &Router{
		node: n, id: id, revocations: map[string]*revocation{}, meteringWatches: map[string]meteringWatch{}, logReaders: map[string]*logReader{},
	}
}

// Facts finds out what the plan for want depends on. It changes nothing on the node.
func (r *Router) Facts(ctx context.Context, want *model.Router) (plan.Facts, error) {
	facts := plan.Facts{IPv6: r.node.HasIPv6(), IPTables: map[string]plan.Rulesets{}}
	if plan.CheckID(r.id) != nil {
		return facts, nil // The router will be refused, and its ID must not reach a path.
	}
	r.saved = map[string]*savedRules{}
	var errs []error
	for _, name := range []string{r.id.Namespace(), r.id.SNATNamespace()} {
		errs = append(errs, r.read(name, func(p *pass) error {
			facts.IPTables[name] = p.save(ctx).rules // The Diff reports a failure, and then leaves the rules alone.
			return nil
		}))
	}
	err := errors.Join(append(errs, r.linkFacts(want, &facts), r.vrrpFacts(ctx, want, &facts), r.helperFacts(ctx, want, &facts))...)
	return facts, err
}

// read runs look in a namespace, if that exists.
func (r *Router) read(name string, look func(*pass) error) error {
	p := r.newPass(nil, &plan.Namespace{Name: name})
	return p.Enter(func() error {
		if p.NS == nil {
			return nil
		}
		return look(p)
	})
}

func (r *Router) newDiff(ctx context.Context) *Diff {
	return &Diff{router: r, passes: r.node.NewDiff(ctx)}
}

// Diff compares the node with a plan that was compiled from the last Facts. A nil plan removes the router.
func (r *Router) Diff(ctx context.Context, want *plan.Plan) *Diff {
	d := r.newDiff(ctx)
	if want == nil || want.Floating == nil {
		r.announced = nil
	}
	switch {
	case want != nil:
		d.build(ctx, want)
	case plan.CheckID(r.id) == nil: // Otherwise it was never built, and its ID must not reach a path.
		d.remove(ctx)
	}
	return d
}

func (d *Diff) build(ctx context.Context, want *plan.Plan) {
	d.leaveIPsec(ctx, want.IPsecNamespace())
	// A router that changes its kind needs back what keepalived and its SNAT namespace have held.
	cleared := d.leaveVRRP(ctx, want.HA())
	if want.SNAT == nil {
		cleared = d.removeNamespace(ctx, plan.SNAT, cleared)
	}
	// The floating namespace comes last, so that no traffic is drawn to a floating IP before it is translated.
	for _, ns := range want.Namespaces() {
		d.addPass(ns, func(p *pass) { p.addStages(ctx, want, cleared) })
	}
	d.release(ctx, want)
}

// addStages lists an order in which no packet meets a device without its rules, or an address without its limits.
func (p *pass) addStages(ctx context.Context, want *plan.Plan, cleared *namespace.Stage) {
	exists := p.Stage(func() error { return p.compareNamespace(ctx) }, cleared)
	if p.plan.Role == plan.Distributed && want.Floating != nil {
		p.Stage(func() error { return p.compareLink(ctx, want.Floating) }, exists)
	}
	set := p.Stage(func() error {
		p.CompareUp("lo")
		return p.CompareSysctls(p.NS != nil, p.plan.Sysctls, p.plan.Defaults)
	}, exists)
	silenced := p.Stage(p.silenceStale, set)
	p.Stage(func() error { return p.compareLogging(ctx) }, exists)
	filtered := p.Stage(func() error { return p.compareRules(ctx) }, silenced)
	// Retired addresses go only after their connections, so that a pass which fails here leaves the next its work.
	ready := p.Stage(func() error { return p.compareConnections(want) }, filtered)
	p.translating = append(p.translating, ready)

	first := len(p.Stages)
	p.Stage(func() error { return p.compareStale(ctx) }, ready)
	for i := range p.plan.Devices {
		p.addDeviceStages(ctx, &p.plan.Devices[i], ready)
	}
	p.Stage(p.compareRouting, ready)
	if p.plan.Role == plan.Floating {
		p.translating = append(p.translating, p.Stage(func() error { return p.announceProxied(ctx) }, slices.Clone(p.Stages[first:])...))
	}
	for _, device := range p.plan.Devices {
		if facesExternalNetwork(device.Name) {
			p.Stage(func() error { return p.comparePublished(ctx, device.Name, device.Published) }, ready)
		}
	}
	if p.plan.VRRP != nil {
		p.Stage(func() error { return p.compareVRRP(ctx) }, ready)
	}
	p.Stage(func() error { p.CompareDaemons(ctx, p.plan.Daemons...); return nil }, ready)
	p.Stage(func() error { p.compareIPsec(ctx); return nil }, ready)
}

func (p *pass) addDeviceStages(ctx context.Context, device *plan.Device, ready *namespace.Stage) {
	p.Stage(func() error { return p.ComparePlug(ctx, deviceOf(device)) }, ready)
	// A device that is there is configured even while Open vSwitch is away.
	present := p.Stage(func() error {
		if p.Links[device.Name] == nil {
			p.Step(func() error { return fmt.Errorf("%s is not plugged", device.Name) })
		}
		return nil
	}, ready)
	p.Stage(func() error { return p.compareLimits(device) }, present)
	configured := p.Stage(func() error { return p.compareSettings(device) }, present)
	up := p.Stage(func() error { p.CompareUp(device.Name); return nil }, configured)
	addressed := p.Stage(func() error { return p.compareAddresses(ctx, device) }, up)
	resolved := p.Stage(func() error { return p.compareNeighbours(device) }, up)
	if device.External {
		p.translating = append(p.translating, addressed, resolved)
	}
}

func (p *pass) compareNamespace(ctx context.Context) error {
	if p.NS == nil {
		p.Change(model.Add, "namespace", p.plan.Name, func() error { return p.create(ctx) })
	}
	return nil
}

func (p *pass) create(ctx context.Context) error {
	delete(p.saved, p.plan.Name)
	return p.Create(ctx, p.plan.Daemons...)
}

func (d *Diff) remove(ctx context.Context) {
	left := d.addOutside(func(*pass) {}, d.leaveIPsec(ctx, nil), d.leaveVRRP(ctx, nil))
	d.removeNamespace(ctx, plan.SNAT, left)
	d.removeNamespace(ctx, plan.Centralized, left)
	d.release(ctx, nil)
}

// removeNamespace empties one of the router's namespaces in any case. As the only record of what is left to do, the
// namespace stays for as long as a daemon does, and until after is done.
func (d *Diff) removeNamespace(ctx context.Context, role plan.Role, after *namespace.Stage) (removed *namespace.Stage) {
	name := d.router.id.Namespace()
	if role == plan.SNAT {
		name = d.router.id.SNATNamespace()
	}
	d.addPass(&plan.Namespace{Name: name}, func(p *pass) {
		stopped := p.Stage(func() error { p.StopDaemons(ctx, p.node.compiler.Daemons(p.id, role)...); return nil })
		removed = p.Stage(p.compareRemoval, after, stopped, p.Stage(func() error { return p.compareEmpty(ctx) }))
	})
	return removed
}

func (p *pass) compareEmpty(ctx context.Context) error {
	p.Step(p.setStaleDown) // The namespace stops forwarding here, even if Open vSwitch is away.
	return p.compareStale(ctx)
}

func (p *pass) compareRemoval() error {
	p.Step(func() error {
		delete(p.revocations, p.plan.Name)
		p.stopWatchingMetering(p.plan.Name)
		p.stopLogging(p.plan.Name)
		return nil
	})
	p.Remove()
	return nil
}
