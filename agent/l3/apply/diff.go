package apply

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// A Diff is what has to be written to make the node hold a router's plan. Making one writes nothing.
//
// It is a list of passes, each over one namespace. A pass is a list of stages, each of which compares one kind of
// thing with the plan. A stage lists the steps that remove the difference.
type Diff struct {
	Result
	router *Router
	passes []*pass
	// translating are the stages that Result.Translating stands for.
	translating []*stage
	// connect reaches Open vSwitch, or fails, once for the whole Diff.
	connect func() error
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
	// Untuned says why conntrack could not be prepared for acceleration. It is nil with acceleration off.
	Untuned error
	// Due is set if something has been put off. It says when to compile and apply the router again.
	Due time.Time
}

type pass struct {
	*Router
	*Diff
	plan *plan.Namespace
	// outside says that the stages have no use for the namespace itself.
	outside bool
	stages  []*stage
	// err says why the namespace could not be opened, and existed whether there was one.
	err     error
	existed bool

	// ns is nil if the namespace does not exist. links holds its devices by name. Commit opens it anew, so a step
	// must not keep a copy of ns.
	ns    *netns.Namespace
	links map[string]netlink.Link
	// comparing is the stage that steps are added to.
	comparing *stage
	// plugged names the devices that this pass has made.
	plugged []string
}

type stage struct {
	// compare only reads. If the namespace or a device is yet to be made, it lists all that the plan has for that.
	compare func() error
	// needs must all be done before the steps are taken. A step that fails does not hold up those beside it.
	needs []*stage
	steps []step
	err   error
	done  bool
}

type step struct {
	// changes say what write does. Housekeeping, such as an announcement, has none.
	changes []model.Change
	write   func() error
}

// Changes describes what Commit would write.
func (d *Diff) Changes() (changes []model.Change) {
	for _, p := range d.passes {
		changes = append(changes, p.changes()...)
	}
	return changes
}

// Err says what could not be compared. Commit still does all that does not depend on it.
func (d *Diff) Err() error {
	var errs []error
	for _, p := range d.passes {
		errs = append(errs, p.explain(p.err))
		for _, s := range p.stages {
			errs = append(errs, p.explain(s.err))
		}
	}
	return errors.Join(errs...)
}

// Commit writes the difference, under the context that the Diff was made with. It may be called once.
func (d *Diff) Commit() (Result, error) {
	var errs []error
	for _, p := range d.passes {
		if p.err == nil {
			p.err = p.enter(p.commit)
		}
		errs = append(errs, p.explain(p.err))
	}
	d.Translating = allDone(d.translating)
	return d.Result, errors.Join(errs...)
}

func (p *pass) commit() error {
	// Other routers write to a floating namespace too.
	outdated := p.existed != (p.ns != nil) || (p.plan.Role == plan.Floating && len(p.changes()) > 0)
	var errs []error
	for _, s := range p.stages {
		if !allDone(s.needs) {
			continue
		}
		// A write does more than it says: a new device gets an index, and an address takes its routes along.
		if outdated || p.Changed {
			p.compare(s)
		}
		err := s.err
		for _, step := range s.steps {
			p.Changed = p.Changed || len(step.changes) > 0
			err = errors.Join(err, step.write())
		}
		s.done, errs = err == nil, append(errs, err)
	}
	return errors.Join(errs...)
}

func allDone(stages []*stage) bool {
	return !slices.ContainsFunc(stages, func(s *stage) bool { return !s.done })
}

func (p *pass) changes() (changes []model.Change) {
	for _, s := range p.stages {
		for _, step := range s.steps {
			changes = append(changes, step.changes...)
		}
	}
	return changes
}

func (p *pass) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", p.plan.Name, err)
}

func (d *Diff) newPass(ns *plan.Namespace) *pass { return &pass{Router: d.router, Diff: d, plan: ns} }

// addPass adds the stages that list adds.
func (d *Diff) addPass(ns *plan.Namespace, list func(*pass)) {
	p := d.newPass(ns)
	d.passes = append(d.passes, p)
	p.err = p.enter(func() error {
		p.existed = p.ns != nil
		list(p)
		return nil
	})
	if p.err != nil {
		list(p) // Later stages need these, which will never be done.
	}
}

// addOutside adds a pass of one stage that does not look into the router's namespace.
func (d *Diff) addOutside(compare func(*pass), needs ...*stage) *stage {
	p := d.newPass(&plan.Namespace{Name: d.router.id.Namespace()})
	p.outside, d.passes = true, append(d.passes, p)
	return p.stage(func() error { compare(p); return nil }, needs...)
}

// enter runs work with the namespace open, if that exists.
func (p *pass) enter(work func() error) error {
	if p.outside {
		return work()
	}
	if p.plan.Role == plan.Floating {
		defer p.node.lockFloating(p.plan.Name)()
	}
	defer func() {
		if p.ns != nil {
			p.ns.Close()
		}
		p.ns, p.links = nil, nil
	}()
	if err := p.open(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return work()
}

func (p *pass) open() (err error) {
	if p.ns, err = netns.Open(p.plan.Name); err != nil {
		return err
	}
	return p.readLinks()
}

// stage adds a stage, and has it compare.
func (p *pass) stage(compare func() error, needs ...*stage) *stage {
	s := &stage{compare: compare, needs: needs}
	p.stages = append(p.stages, s)
	if p.err == nil {
		p.compare(s)
	}
	return s
}

func (p *pass) compare(s *stage) {
	p.comparing, s.steps = s, nil
	if s.err = s.compare(); s.err != nil {
		s.steps = nil
	}
}

// step adds a step to the stage that is comparing.
func (p *pass) step(write func() error, changes ...model.Change) {
	for i := range changes {
		changes[i].Place = p.plan.Name
	}
	p.comparing.steps = append(p.comparing.steps, step{changes, write})
}

// change adds a step that makes one change, and names that in its error.
func (p *pass) change(action model.Action, kind, text string, write func() error) {
	p.step(func() error {
		if err := write(); err != nil {
			return fmt.Errorf("%s %s %s: %w", action, kind, text, err)
		}
		return nil
	}, model.Change{Action: action, Kind: kind, Text: text})
}

// unless returns nil in place of an error which says that a thing is gone already.
func unless(gone unix.Errno, err error) error {
	if errors.Is(err, gone) {
		return nil
	}
	return err
}
