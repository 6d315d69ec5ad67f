package apply

import (
	"net/netip"
	"time"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/namespace"
)

// A Diff is what has to be written to make the node hold a router's plan. Making one writes nothing.
type Diff struct {
	Result
	router *Router
	passes *namespace.Diff
	// translating are the stages that Result.Translating stands for.
	translating []*namespace.Stage
}

// Result says what was done and found. It is valid together with an error too.
type Result struct {
	// Changed is true if anything was written.
	Changed bool
	// Translating is true if the rules and the gateway's addresses are in force, and revoked connections are gone.
	Translating bool
	// Added and Retired are the addresses that the router has gained and lost.
	Added, Retired []netip.Addr
	// Foreign says where a namespace that the fast path would go around holds netfilter rules that are not the
	// agent's, if one does. It is known before Commit.
	Foreign string
	// ForeignInSNAT is the same for the SNAT namespace of a distributed router.
	ForeignInSNAT string
	// Meters are the labels that Shunt's metering agent has in the router's namespace, and MetersInSNAT in the other.
	Meters, MetersInSNAT []model.Meter
	// Due is set if something has been put off. It says when to compile and apply the router again.
	Due time.Time
}

// A pass is over one of a router's namespaces.
type pass struct {
	*namespace.Pass
	*Router
	*Diff
	plan *plan.Namespace
}

// Changes describes what Commit would write.
func (d *Diff) Changes() []model.Change { return d.passes.Changes() }

// Err says what could not be compared. Commit still does all that does not depend on it.
func (d *Diff) Err() error { return d.passes.Err() }

// Commit writes the difference, under the context that the Diff was made with. It may be called once.
func (d *Diff) Commit() (_ Result, err error) {
	d.Changed, err = d.passes.Commit()
	d.Translating = namespace.AllDone(d.translating)
	return d.Result, err
}

func (r *Router) newPass(d *Diff, ns *plan.Namespace) *pass {
	p := &pass{Pass: r.node.NewPass(ns.Name), Router: r, Diff: d, plan: ns}
	if ns.Role == plan.Floating {
		p.Lock = func() func() { return r.node.lockFloating(ns.Name) }
	}
	return p
}

// addPass adds the stages that list adds.
func (d *Diff) addPass(ns *plan.Namespace, list func(*pass)) {
	p := d.router.newPass(d, ns)
	d.passes.Add(p.Pass, func() { list(p) })
}

// addOutside adds a pass of one stage that does not look into the router's namespace.
func (d *Diff) addOutside(compare func(*pass), needs ...*namespace.Stage) *namespace.Stage {
	p := d.router.newPass(d, &plan.Namespace{Name: d.router.id.Namespace()})
	return d.passes.AddOutside(p.Pass, func() { compare(p) }, needs...)
}
