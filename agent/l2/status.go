package l2

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"sync"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// statusBoard is the part of the agent's state that other goroutines may read, also while a pass is stuck in OVS.
type statusBoard struct {
	mu    sync.Mutex
	sync  admin.Sync
	ports map[model.PortID]admin.Port
	// unready says why the agent could not wire a port now.
	unready error
}

func (b *statusBoard) setObstacle(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unready = err
}

func (b *statusBoard) obstacle() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.unready
}

func (b *statusBoard) markBusy() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sync.InSync = false
}

func (b *statusBoard) setSync(state admin.Sync) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sync = state
}

func (b *statusBoard) setPort(status admin.Port) {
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

func (b *statusBoard) removePort(id model.PortID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.ports, id)
	b.sync.InSync = false
}

func (b *statusBoard) read() (admin.Sync, []admin.Port) {
	b.mu.Lock()
	defer b.mu.Unlock()
	ports := slices.AppendSeq([]admin.Port{}, maps.Values(b.ports))
	slices.SortFunc(ports, func(p, q admin.Port) int { return cmp.Compare(p.ID, q.ID) })
	return b.sync, ports
}

// Status returns the agent's status. It may be called from any goroutine.
func (a *Agent) Status() admin.SwitchStatus {
	status := admin.SwitchStatus{
		Status:   admin.Status{Host: a.settings.Host, Source: a.source.Status(), Warnings: a.options.Warnings},
		Datapath: a.settings.OVS.Datapath,
	}
	status.Sync, status.Ports = a.board.read()
	status.OVS = admin.OVSDaemons{OVSDBServer: a.db.Err() == nil, VSwitchd: a.switchd.Err() == nil}
	if err := a.Health(); err != nil {
		status.Sync.InSync, status.Sync.Error = false, cmp.Or(status.Sync.Error, err.Error())
	}
	a.guards.Status(&status)
	a.fast.Status(&status)
	return status
}
