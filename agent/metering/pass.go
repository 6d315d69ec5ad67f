package metering

import (
	"context"
	"errors"
	"io/fs"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/metering/ledger"
	"shunt/agent/metering/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// maxWorkers is how many namespaces are read or written at a time.
const maxWorkers = 8

var errUnbuilt = errors.New("it has none of the L3 agent's rules")

// A visit is one namespace's part in a pass.
type visit struct {
	*namespace
	filter  ruleset.Table
	counted map[string]model.Traffic
	script  string
	// inherited is what the stock agent's rules had counted for the counters that replace them.
	inherited map[model.CounterID]model.Traffic
	err       error
}

func (v *visit) read(ctx context.Context) {
	if v.open == nil {
		if v.open, v.err = netns.Open(v.name); errors.Is(v.err, fs.ErrNotExist) {
			v.err = nil // Only its name is there, which has no rules.
		}
		if v.open == nil {
			return
		}
	}
	v.filter, v.counted, v.err = iptables.SaveCounted(ctx, v.open)
}

func (v *visit) write(ctx context.Context) {
	if v.err == nil {
		v.err = iptables.Restore(ctx, v.open, model.IPv4, v.script)
	}
}

// pass reads the namespaces that are due, or all with counters if it is measuring. If it is writing, it also makes their
// rules those that are wanted.
func (a *Agent) pass(ctx context.Context, measuring, writing bool) {
	now := time.Now()
	var metered set.Of[string]
	for _, counter := range a.ledger.Counters {
		metered.Add(counter.Namespace)
	}
	live := map[string]*visit{}
	var visits []*visit
	for name, ns := range a.node.namespaces {
		if measuring && metered.Has(name) || writing && ns.due && ns.Ready(now) {
			live[name] = &visit{namespace: ns}
			visits = append(visits, live[name])
		}
	}
	for _, ns := range a.node.gone {
		visits = append(visits, &visit{namespace: ns})
		defer ns.close()
	}
	if a.node.gone = nil; len(visits) == 0 && (!measuring || len(metered) == 0) {
		return
	}
	a.each(visits, func(v *visit) { v.read(ctx) })
	a.account(visits, live, now)
	if writing {
		for _, v := range live {
			a.compile(v)
		}
	}
	// The ledger knows a counter before it counts.
	a.save()
	a.keepFast()
	a.each(visits, func(v *visit) { v.write(ctx) })
	if ctx.Err() != nil {
		return
	}
	for _, v := range live {
		a.conclude(v, writing)
	}
	a.metrics.Reconciled(time.Since(now), slices.ContainsFunc(visits, func(v *visit) bool { return v.err != nil }))
}

func (a *Agent) each(visits []*visit, do func(*visit)) {
	var group errgroup.Group
	group.SetLimit(maxWorkers)
	for _, v := range visits {
		a.watchdog.Feed()
		group.Go(func() error { do(v); return nil })
	}
	_ = group.Wait() // Each visit has its own error.
}

// account enters the readings, and forgets the counters that no namespace has any more.
func (a *Agent) account(visits []*visit, live map[string]*visit, now time.Time) {
	byName := map[string][]*visit{}
	for _, v := range visits {
		byName[v.name] = append(byName[v.name], v)
	}
	for id, counter := range a.ledger.Counters {
		key := plan.KeyOf(counter.Label)
		for _, v := range byName[counter.Namespace] {
			if plan.CounterOf(v.filter, key) == id {
				a.enter(counter, counter.Slow.Read(v.counted[key.CounterChain()]), now)
			}
		}
		v := live[counter.Namespace]
		lost := v != nil && v.err == nil && plan.CounterOf(v.filter, key) != id || a.node.namespaces[counter.Namespace] == nil && a.node.unlisted == nil
		if lost || v != nil {
			a.readFast(id, counter, now)
		}
		if lost {
			delete(a.ledger.Counters, id)
		}
	}
}

func (a *Agent) enter(counter *ledger.Counter, gained model.Traffic, now time.Time) {
	a.ledger.Add(counter, gained, a.config.Settings.Granular, now)
	a.metrics.Counted(gained)
}

// compile works out what to write, and enters new counters into the ledger.
func (a *Agent) compile(v *visit) {
	want := a.node.wanted[v.name]
	if v.err == nil && want.router != nil && !plan.Built(v.filter) {
		v.err = errUnbuilt
	}
	if v.err != nil {
		return
	}
	v.inherited = map[model.CounterID]model.Traffic{}
	v.script, _ = want.plan(func(label model.MeteringLabel) model.CounterID {
		key := plan.KeyOf(label.ID)
		id := plan.CounterOf(v.filter, key)
		// A counter of Shunt's that the ledger lacks is replaced too: nobody knows how much of it has been reported.
		if counter := a.ledger.Counters[id]; counter == nil || counter.Label != label.ID {
			fresh := model.CounterID(rand.Uint64() | 1)
			if id == 0 {
				v.inherited[fresh] = v.counted[key.CounterChain()]
			}
			id = fresh
			a.ledger.Counters[id] = &ledger.Counter{Namespace: v.name, Router: want.router.ID, Label: label.ID}
		}
		counter := a.ledger.Counters[id]
		counter.Project, counter.LabelName, counter.LabelShared = want.router.Project, label.Name, label.Shared
		return id
	}).Diff(v.filter)
}

func (t target) plan(counterOf func(model.MeteringLabel) model.CounterID) plan.Namespace {
	want := plan.Namespace{Device: t.device, Meters: map[plan.Key]model.Meter{}}
	if t.router != nil {
		for _, label := range t.router.Labels {
			want.Meters[plan.KeyOf(label.ID)] = model.Meter{Counter: counterOf(label), Rules: plan.Ordered(label.Rules)}
		}
	}
	return want
}

// conclude notes how a visit has ended.
func (a *Agent) conclude(v *visit, writing bool) {
	log := a.log.With("namespace", v.name)
	switch {
	case errors.Is(v.err, errUnbuilt):
	case v.err != nil:
		log.Error("cannot meter a router, and will try again", "error", v.err)
	case v.script != "" && v.due:
		log.Info("the metering rules are updated")
	case v.script != "":
		log.Warn("the metering rules had been disturbed, and are repaired")
	}
	v.Record(v.err, time.Now())
	if v.due = v.err != nil || v.due && !writing; v.due {
		return
	}
	for id, traffic := range v.inherited {
		counter := a.ledger.Counters[id]
		counter.Slow.Total = traffic
		a.enter(counter, traffic, time.Now())
	}
	if writing && a.node.wanted[v.name].router == nil {
		v.close()
	}
}
