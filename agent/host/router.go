package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/router"
)

// Router is one router's share of the node. Only one goroutine at a time may use it.
type Router struct {
	node *Node
	id   model.RouterID
	// revocations has what conntrack is yet to be rid of, by namespace.
	revocations map[string]*revocation
	// announced has the proxied addresses that the external network has been told of, each with its MAC.
	announced map[netip.Addr]model.MAC
	// unlinked says that the router has left a floating namespace, which is yet to be tidied.
	unlinked bool
	watch    *watch
}

// Router returns a handle on a router, which need not exist.
func (n *Node) Router(id model.RouterID) *Router {
	return &Router{node: n, id: id, revocations: map[string]*revocation{}}
}

// Facts finds out what the plan for want depends on. It changes nothing on the node.
func (r *Router) Facts(ctx context.Context, want *model.Router) (router.Facts, error) {
	facts := router.Facts{IPv6: r.node.ipv6}
	if router.CheckID(r.id) != nil {
		return facts, nil // The router will be refused, and its ID must not reach a path.
	}
	err := errors.Join(r.linkFacts(want, &facts), r.electionFacts(ctx, want, &facts))
	return facts, err
}

// Result says what Apply did and found. It is valid together with an error too.
type Result struct {
	// Changed is true if anything was written.
	Changed bool
	// Translating is true if the rules and the gateway's addresses are in force, and revoked connections are gone.
	Translating bool
	// Added and Retired are the addresses that the router has gained and lost.
	Added, Retired []netip.Addr
	// Foreign says where a namespace that the fast path would go around holds netfilter rules that are not the
	// agent's, if one does.
	Foreign string
	// Untuned says why conntrack could not be prepared for acceleration. It is nil with acceleration off.
	Untuned error
	// Due is set if something has been put off. It says when to compile and apply the router again.
	Due time.Time
}

// A pass is the work on one namespace.
type pass struct {
	*Router
	*Result
	ns   *netns.Namespace
	plan *router.Namespace
	// links holds the namespace's devices by name.
	links map[string]netlink.Link
	// plugged names the devices that this pass has made, and translating says that it has come as far as
	// Result.Translating needs.
	plugged     []string
	translating bool
}

// Apply makes the router what plan says. A part that fails holds up only the parts that depend on it.
func (r *Router) Apply(ctx context.Context, plan *router.Plan) (Result, error) {
	var result Result
	// A router that changes its kind needs back what keepalived and its central part have held.
	err := r.leaveElection(ctx, plan.HA())
	if err == nil && plan.Central == nil {
		err = r.removeNamespace(ctx, r.id.SNATNamespace())
	}
	if err != nil {
		return result, err
	}
	var errs []error
	if plan.Floating != nil {
		errs = append(errs, r.link(ctx, plan, &result))
	} else {
		r.announced = nil
	}
	result.Translating = true
	// The floating namespace comes last, so that no traffic is drawn to a floating IP before it is translated.
	for _, ns := range plan.Namespaces() {
		p := &pass{Router: r, Result: &result, plan: ns}
		if err := p.run(ctx, p.apply); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", ns.Name, err))
		}
		result.Translating = result.Translating && p.translating
	}
	if err := errors.Join(errs...); err != nil {
		return result, err
	}
	return result, r.release(ctx, plan.Floating != nil)
}

// run opens the pass's namespace for work, and makes it if need be.
func (p *pass) run(ctx context.Context, work func(context.Context) error) error {
	if p.plan.Part == model.PartFloating {
		defer p.node.lockFloating(p.plan.Name)()
	}
	if err := p.open(ctx); err != nil {
		return err
	}
	defer p.ns.Close()
	if err := p.readLinks(); err != nil {
		return err
	}
	return work(ctx)
}

func (p *pass) open(ctx context.Context) (err error) {
	name := p.plan.Name
	if p.ns, err = netns.Open(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Daemons that still run are in a namespace that someone has deleted. They keep it and its devices alive.
	if err := p.node.daemons.Stop(ctx, p.plan.Daemons...); err != nil {
		return err
	}
	p.Changed = true
	if err := netns.Create(name); err != nil {
		return fmt.Errorf("create namespace %s: %w", name, err)
	}
	p.ns, err = netns.Open(name)
	return err
}

// apply works in an order in which no packet meets a device without its rules, or an address without its limits.
func (p *pass) apply(ctx context.Context) error {
	if err := errors.Join(p.setUp(p.links["lo"]), p.setSysctls(p.plan.Sysctls)); err != nil {
		return err
	}
	stale := p.staleLinks()
	if err := p.noteHeldAddresses(stale); err != nil {
		return err
	}
	if err := p.setDown(stale); err != nil {
		return err
	}
	if err := p.applyRules(ctx); err != nil {
		return err
	}
	p.tuneConntrack()
	// Retired addresses go only after their connections, so that a pass which fails here leaves the next its work.
	if err := p.revokeConnections(); err != nil {
		return err
	}

	var errs []error
	for _, link := range stale {
		errs = append(errs, p.unplug(ctx, link))
	}
	p.translating = true
	for i := range p.plan.Devices {
		errs = append(errs, p.applyDevice(ctx, &p.plan.Devices[i]))
	}
	routingErr := p.applyRouting()
	if p.plan.Part == model.PartFloating {
		if p.translating = p.translating && cmp.Or(errors.Join(errs...), routingErr) == nil; p.translating {
			p.announceProxied(ctx)
		}
	}
	errs = append(errs, routingErr, p.applyElection(ctx))
	for _, daemon := range p.plan.Daemons {
		errs = append(errs, p.applyDaemon(ctx, daemon))
	}
	return errors.Join(errs...)
}

// tuneConntrack prepares a namespace for the segments that go around it.
func (p *pass) tuneConntrack() {
	if p.plan.Part == model.PartFloating || p.plan.Part == model.PartCentral {
		return
	}
	restore := func() error { return conntrack.RestoreTimeouts(func(model.Zone) bool { return true }) }
	if err := p.ns.Do(restore); err != nil {
		p.node.log.Warn("cannot put back conntrack's timeouts, which an earlier release raised", "namespace", p.plan.Name, "error", err)
	}
	if p.bypassed() {
		p.Untuned = p.ns.Do(conntrack.BeLiberal)
	}
}

// bypassed reports whether most of the namespace's traffic is to go around it.
func (p *pass) bypassed() bool { return p.node.accelerated && p.plan.Part != model.PartCentral }

func (p *pass) applyDevice(ctx context.Context, device *router.Device) error {
	err := p.ensurePlugged(ctx, device)
	configured := false
	if link := p.links[device.Name]; link != nil {
		err = errors.Join(err, p.applyLimits(link, device))
		configureErr := p.configure(link, device)
		if configureErr == nil {
			configureErr = errors.Join(p.applyAddresses(ctx, link, device), p.applyNeighbours(link, device.Neighbours))
		}
		err, configured = errors.Join(err, configureErr), configureErr == nil
	}
	if device.External {
		p.translating = configured
	}
	if err != nil {
		return fmt.Errorf("%s: %w", device.Name, err)
	}
	return nil
}

// Remove takes the router off the node, if it is there.
func (r *Router) Remove(ctx context.Context) error {
	if router.CheckID(r.id) != nil {
		return nil // It was never built, and its ID must not reach a path.
	}
	r.announced = nil
	// A namespace is the only record of what is left to do, so it stays for as long as a daemon does.
	daemonsErr := errors.Join(r.leaveElection(ctx, nil), r.node.daemons.Stop(ctx, router.StoppedDaemons(r.id, r.node.settings)...))
	remove := r.removeNamespace
	if daemonsErr != nil {
		remove = r.emptyNamespace
	}
	if err := errors.Join(daemonsErr, remove(ctx, r.id.SNATNamespace()), remove(ctx, r.id.Namespace())); err != nil {
		return err
	}
	r.node.allotments.want(r.id, nil)
	return r.release(ctx, false)
}

func (r *Router) removeNamespace(ctx context.Context, name string) error {
	if err := r.emptyNamespace(ctx, name); err != nil {
		return err
	}
	delete(r.revocations, name)
	return netns.Delete(name)
}

// emptyNamespace unplugs a namespace's devices, if it exists.
func (r *Router) emptyNamespace(ctx context.Context, name string) error {
	return r.visit(name, func(p *pass) error { return p.unplugAll(ctx) })
}

// visit runs work on a pass that wants nothing of the namespace, if that exists.
func (r *Router) visit(name string, work func(*pass) error) error {
	ns, err := netns.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer ns.Close()
	p := &pass{Router: r, Result: &Result{}, ns: ns, plan: &router.Namespace{Name: name}}
	if err := p.readLinks(); err != nil {
		return err
	}
	return work(p)
}

func (p *pass) unplugAll(ctx context.Context) error {
	// The namespace stops forwarding here, even if Open vSwitch is away.
	errs := []error{p.setDown(p.staleLinks())}
	for _, link := range p.staleLinks() {
		errs = append(errs, p.unplug(ctx, link))
	}
	return errors.Join(errs...)
}
