package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
	"shunt/agent/router"
)

// Router is one router's share of the node. Only one goroutine at a time may use it.
type Router struct {
	node *Node
	id   model.RouterID
	// connectionsChecked is true while conntrack is known to hold nothing that the rules have revoked.
	connectionsChecked bool
}

// Router returns a handle on a router, which need not exist.
func (n *Node) Router(id model.RouterID) *Router { return &Router{node: n, id: id} }

// Result says what Apply did and found. It is valid together with an error too.
type Result struct {
	// Changed is true if anything was written.
	Changed bool
	// Translating is true if the rules and the gateway's addresses are in force, and revoked connections are gone.
	Translating bool
	// Added and Retired are the addresses that the router has gained and lost.
	Added, Retired []netip.Addr
	// Foreign says where the namespace holds netfilter rules that are not the agent's, if it does.
	Foreign string
	// Untuned says why conntrack could not be prepared for acceleration. It is nil with acceleration off.
	Untuned error
}

// A pass is one run of Apply.
type pass struct {
	*Router
	Result
	ns   *namespace
	plan *router.Plan
	// links holds the namespace's devices by name.
	links map[string]netlink.Link
}

// Apply makes the router what plan says. A part that fails holds up only the parts that depend on it.
func (r *Router) Apply(ctx context.Context, plan *router.Plan) (Result, error) {
	p := &pass{Router: r, plan: plan}
	if err := p.open(ctx); err != nil {
		return p.Result, err
	}
	defer p.ns.close()
	err := p.apply(ctx)
	return p.Result, err
}

func (p *pass) open(ctx context.Context) (err error) {
	name := p.id.Namespace()
	if p.ns, err = openNamespace(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Daemons that still run are in a namespace that someone has deleted. They keep it and its devices alive.
	if err := p.stopDaemons(ctx); err != nil {
		return err
	}
	p.Changed = true
	if err := createNamespace(name); err != nil {
		return fmt.Errorf("create namespace %s: %w", name, err)
	}
	p.ns, err = openNamespace(name)
	return err
}

// apply works in an order in which no packet meets a device without its rules, or an address without its limits.
func (p *pass) apply(ctx context.Context) error {
	if err := p.readLinks(); err != nil {
		return err
	}
	if err := errors.Join(p.setUp(p.links["lo"]), p.setSysctls(p.plan.Sysctls)); err != nil {
		return err
	}
	stale := p.staleLinks()
	retired, err := p.retiredAddresses(stale)
	if err != nil {
		return err
	}
	if err := p.setDown(stale); err != nil {
		return err
	}
	if err := p.applyRules(ctx); err != nil {
		return err
	}
	if p.node.accelerated {
		p.Untuned = p.ns.do(func() error { return TolerateBypass(true) })
	}
	// Retired addresses go only after their connections, so that a pass which fails here leaves the next its work.
	if err := p.revokeConnections(retired); err != nil {
		return err
	}
	p.Retired = retired

	var errs []error
	for _, link := range stale {
		errs = append(errs, p.unplug(ctx, link))
	}
	p.Translating = true
	for i := range p.plan.Devices {
		errs = append(errs, p.applyDevice(ctx, &p.plan.Devices[i]))
	}
	errs = append(errs, p.applyRoutes())
	for _, daemon := range p.plan.Daemons {
		errs = append(errs, p.applyDaemon(ctx, daemon))
	}
	return errors.Join(errs...)
}

func (p *pass) applyDevice(ctx context.Context, device *router.Device) error {
	err := p.ensurePlugged(ctx, device)
	configured := false
	if link := p.links[device.Name]; link != nil {
		err = errors.Join(err, p.applyLimits(link, device))
		configureErr := p.configure(link, device)
		if configureErr == nil {
			configureErr = p.applyAddresses(ctx, link, device.Addresses)
		}
		err, configured = errors.Join(err, configureErr), configureErr == nil
	}
	if gateway := p.plan.Router.Gateway; gateway != nil && gateway.Device() == device.Name {
		p.Translating = configured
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
	errs := []error{r.stopDaemons(ctx)}
	switch ns, err := openNamespace(r.id.Namespace()); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return err
	default:
		defer ns.close()
		p := &pass{Router: r, ns: ns, plan: &router.Plan{}}
		if err := p.readLinks(); err != nil {
			return err
		}
		// The router stops forwarding here, even if Open vSwitch is away.
		errs = append(errs, p.setDown(p.staleLinks()))
		for _, link := range p.staleLinks() {
			errs = append(errs, p.unplug(ctx, link))
		}
	}
	// The namespace is the only record of what is left to do, so it goes last.
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return deleteNamespace(r.id.Namespace())
}
