package l2

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/set"
)

// sharedStatus is the part of the agent's state that other goroutines may read, also while a pass is stuck in OVS.
type sharedStatus struct {
	mu    sync.Mutex
	sync  admin.Sync
	ports map[model.PortID]admin.Port
	names model.Names
	// unready says why the agent could not wire a port now.
	unready error
}

func (b *sharedStatus) setUnready(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unready = err
}

func (b *sharedStatus) whyUnready() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.unready
}

func (b *sharedStatus) markBusy() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sync.InSync = false
}

func (b *sharedStatus) setSync(state admin.Sync) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sync = state
}

func (b *sharedStatus) setNames(names model.Names) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.names = names
}

func (b *sharedStatus) setPort(status admin.Port) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ports == nil {
		b.ports = map[model.PortID]admin.Port{}
	}
	if !reflect.DeepEqual(b.ports[status.ID], status) {
		b.ports[status.ID] = status
		b.sync.InSync = false // Until the pass is published, the old verdict must not be read with the new ports.
	}
}

func (b *sharedStatus) removePort(id model.PortID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.ports, id)
	b.sync.InSync = false
}

func (b *sharedStatus) read() (admin.Sync, []admin.Port) {
	b.mu.Lock()
	defer b.mu.Unlock()
	ports := slices.AppendSeq([]admin.Port{}, maps.Values(b.ports))
	slices.SortFunc(ports, func(p, q admin.Port) int { return cmp.Compare(p.ID, q.ID) })
	for i := range ports {
		ports[i].TakeNames(b.names)
	}
	return b.sync, ports
}

// serving is an extension that serves guests. Services may be called from any goroutine.
type serving interface{ Services() []admin.Service }

// Status returns the agent's status. It may be called from any goroutine.
func (a *Agent) Status() admin.SwitchStatus {
	status := admin.SwitchStatus{
		Status:   admin.Status{Host: a.options.Switch.Host, Source: a.source.Status(), Warnings: a.options.Warnings},
		Datapath: a.options.Switch.OVS.Datapath,
	}
	status.Sync, status.Ports = a.status.read()
	status.OVS = admin.OVSDaemons{OVSDBServer: a.node.DB.Err() == nil, VSwitchd: a.node.Switchd.Err() == nil}
	if err := a.Health(); err != nil {
		status.Sync.InSync, status.Sync.Error = false, cmp.Or(status.Sync.Error, err.Error())
	}
	status.Sync.Await(!status.Sync.InSync && status.Sync.Error == "" && status.Sync.WaitingFor == nil, "a change to be written to Open vSwitch")
	for _, extension := range a.options.Extensions {
		if e, ok := extension.(serving); ok {
			status.Services = append(status.Services, e.Services()...)
		}
	}
	status.NetworkLog = a.hub.Status()
	a.guards.Status(&status)
	a.fast.Status(&status)
	return status
}

var errStarting = errors.New("the bridges have not been written yet")

// Alive returns nil unless the agent's loop is stuck. An outage of Open vSwitch or of the source does not count: a
// restart would not mend it. Like Health and Ready, it may be called from any goroutine, and never blocks.
func (a *Agent) Alive() error { return a.watchdog.Err() }

// Health returns nil unless the loop is stuck, or a daemon of Open vSwitch is dead or hung. While it fails, no port
// should be bound to the node.
func (a *Agent) Health() error { return cmp.Or(a.Alive(), a.node.Switchd.Err(), a.node.DB.Err()) }

// Ready returns nil while the agent would wire a new port. One port that fails, or a change that is under way, does
// not count against it.
func (a *Agent) Ready() error {
	return cmp.Or(a.Alive(), a.status.whyUnready(), a.Health(), a.source.Status().Err())
}

// publish shows the outcome of a pass, and logs a failure when it first occurs.
func (a *Agent) publish(took time.Duration, written bool, err error) {
	failed := set.Sorted(a.plan.Failed())
	if a.working || err != nil {
		a.metrics.Reconciled(took, err != nil || len(failed) > 0)
	}
	a.working = false
	a.metrics.SetQueueDepth(a.reports.behind(a.barriers.all()))
	a.requests.logApplied(a.log, err == nil && a.state.Synced, &a.barriers, len(failed))
	switch {
	case !written:
		a.status.setUnready(err)
	case !a.state.Synced:
		a.status.setUnready(errStarting)
	default:
		a.status.setUnready(nil)
	}

	state := admin.Sync{Revision: a.state.Revision}
	if err != nil {
		state.Error = err.Error()
	}
	if state.Error != "" && state.Error != a.lastError {
		a.log.Error("cannot bring Open vSwitch up to date; trying again", "error", err, a.requests.unwritten.Attr())
	}
	a.lastError = state.Error
	if len(failed) > 0 {
		state.Error = cmp.Or(state.Error, fmt.Sprintf("port %s: %v", failed[0], a.plan.Port(failed[0]).Err))
	}
	state.InSync = state.Error == "" && a.state.Synced && !a.state.InheritedForwarding &&
		a.reports.settled() && a.barriers.idle() && a.fast.Idle()
	if !state.InSync {
		a.noteWaiting(&state)
	}
	a.status.setSync(state)
}
