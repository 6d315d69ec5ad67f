package namespace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// A Diff is what has to be written to make the node hold a plan. Making one writes nothing.
//
// It is a list of passes, each over one namespace. A pass is a list of stages, each of which compares one kind of
// thing with the plan. A stage lists the steps that remove the difference.
type Diff struct {
	passes  []*Pass
	changed bool
	// connect reaches Open vSwitch, or fails, once for the whole Diff.
	connect func() error
}

// A Pass is over one namespace. Its Compare methods only read, and add steps to the stage that calls them.
type Pass struct {
	Name string
	// Lock is set if other Diffs write to the namespace too. It is held while the namespace is open.
	Lock func() (unlock func())
	// NS is nil if the namespace does not exist. Links holds its devices by name. Commit opens it anew, so a step
	// must not keep a copy of NS.
	NS    *netns.Namespace
	Links map[string]netlink.Link
	// Plugged names the devices that this pass has made.
	Plugged []string
	Stages  []*Stage

	node *Node
	diff *Diff
	// outside says that the stages have no use for the namespace itself.
	outside bool
	// err says why the namespace could not be opened, and existed whether there was one.
	err     error
	existed bool
	// comparing is the stage that steps are added to.
	comparing *Stage
}

// A Stage compares one kind of thing.
type Stage struct {
	// compare only reads. If the namespace or a device is yet to be made, it lists all that the plan has for that.
	compare func() error
	// needs must all be done before the steps are taken. A step that fails does not hold up those beside it.
	needs []*Stage
	steps []step
	err   error
	done  bool
}

type step struct {
	// changes say what write does. Housekeeping, such as an announcement, has none.
	changes []model.Change
	write   func() error
}

// NewDiff returns a Diff without passes.
func (n *Node) NewDiff(ctx context.Context) *Diff {
	return &Diff{connect: sync.OnceValue(func() error { return n.DB.Connect(ctx) })}
}

// NewPass returns a pass over a namespace, which need not exist. Until it is added to a Diff it can only be entered.
func (n *Node) NewPass(name string) *Pass { return &Pass{Name: name, node: n} }

// Add adds p, with the stages that list gives it.
func (d *Diff) Add(p *Pass, list func()) {
	p.diff, d.passes = d, append(d.passes, p)
	p.err = p.Enter(func() error {
		p.existed = p.NS != nil
		list()
		return nil
	})
	if p.err != nil {
		list() // Later stages need these, which will never be done.
	}
}

// AddOutside adds p as a pass of one stage that does not look into its namespace.
func (d *Diff) AddOutside(p *Pass, compare func(), needs ...*Stage) *Stage {
	p.diff, p.outside, d.passes = d, true, append(d.passes, p)
	return p.Stage(func() error { compare(); return nil }, needs...)
}

// Stages returns those of all passes so far.
func (d *Diff) Stages() (all []*Stage) {
	for _, p := range d.passes {
		all = append(all, p.Stages...)
	}
	return all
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
		errs = append(errs, p.Explain(p.err))
		for _, s := range p.Stages {
			errs = append(errs, p.Explain(s.err))
		}
	}
	return errors.Join(errs...)
}

// Commit writes the difference, and reports whether there was any, also with an error. It may be called once.
func (d *Diff) Commit() (changed bool, err error) {
	var errs []error
	for _, p := range d.passes {
		if p.err == nil {
			p.err = p.Enter(p.commit)
		}
		errs = append(errs, p.Explain(p.err))
	}
	return d.changed, errors.Join(errs...)
}

func (p *Pass) commit() error {
	outdated := p.existed != (p.NS != nil) || (p.Lock != nil && len(p.changes()) > 0)
	var errs []error
	for _, s := range p.Stages {
		if !AllDone(s.needs) {
			continue
		}
		// A write does more than it says: a new device gets an index, and an address takes its routes along.
		if outdated || p.diff.changed {
			p.compare(s)
		}
		err := s.err
		for _, step := range s.steps {
			p.diff.changed = p.diff.changed || len(step.changes) > 0
			err = errors.Join(err, step.write())
		}
		s.done, errs = err == nil, append(errs, err)
	}
	return errors.Join(errs...)
}

// AllDone reports whether Commit has taken every step of the stages without an error.
func AllDone(stages []*Stage) bool {
	return !slices.ContainsFunc(stages, func(s *Stage) bool { return !s.done })
}

func (p *Pass) changes() (changes []model.Change) {
	for _, s := range p.Stages {
		for _, step := range s.steps {
			changes = append(changes, step.changes...)
		}
	}
	return changes
}

// Explain names the namespace in an error. It returns nil for nil.
func (p *Pass) Explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", p.Name, err)
}

// Enter runs work with the namespace open, if that exists.
func (p *Pass) Enter(work func() error) error {
	if p.outside {
		return work()
	}
	if p.Lock != nil {
		defer p.Lock()()
	}
	defer func() {
		if p.NS != nil {
			p.NS.Close()
		}
		p.NS, p.Links = nil, nil
	}()
	if err := p.open(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return work()
}

func (p *Pass) open() (err error) {
	if p.NS, err = netns.Open(p.Name); err != nil {
		return err
	}
	return p.readLinks()
}

// Create makes the namespace, and opens it. It first stops those of its daemons that still run: they are in a
// namespace that someone has deleted, and keep that and its devices alive.
func (p *Pass) Create(ctx context.Context, daemons ...model.Daemon) error {
	if err := p.node.Daemons.Stop(ctx, daemons...); err != nil {
		return err
	}
	if err := netns.Create(p.Name); err != nil {
		return err
	}
	return p.open()
}

// Remove adds the step that removes the namespace.
func (p *Pass) Remove() {
	remove := func() error { return netns.Delete(p.Name) }
	if p.NS != nil {
		p.Change(model.Remove, "namespace", p.Name, remove)
	} else {
		p.Step(remove) // A name may be left on which nothing is mounted.
	}
}

// Stage adds a stage, and has it compare.
func (p *Pass) Stage(compare func() error, needs ...*Stage) *Stage {
	s := &Stage{compare: compare, needs: needs}
	p.Stages = append(p.Stages, s)
	if p.err == nil {
		p.compare(s)
	}
	return s
}

func (p *Pass) compare(s *Stage) {
	p.comparing, s.steps = s, nil
	if s.err = s.compare(); s.err != nil {
		s.steps = nil
	}
}

// Step adds a step to the stage that is comparing.
func (p *Pass) Step(write func() error, changes ...model.Change) {
	for i := range changes {
		changes[i].Place = p.Name
	}
	p.comparing.steps = append(p.comparing.steps, step{changes, write})
}

// Change adds a step that makes one change, and names that in its error.
func (p *Pass) Change(action model.Action, kind, text string, write func() error) {
	p.Step(func() error {
		if err := write(); err != nil {
			return fmt.Errorf("%s %s %s: %w", action, kind, text, err)
		}
		return nil
	}, model.Change{Action: action, Kind: kind, Text: text})
}

// Unless returns nil in place of an error which says that a thing is gone already.
func Unless(gone unix.Errno, err error) error {
	if errors.Is(err, gone) {
		return nil
	}
	return err
}
