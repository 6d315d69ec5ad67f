package l3

import (
	"reflect"
	"slices"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/agent/source/neutron/fwaas"
)

// commitTime is how long a cast counts as newer than a listing that begins after it. The plugin casts before it commits.
const commitTime = 5 * time.Second

// firewallTable has the cloud's firewall groups, and works out the status of those on the node's routers. It does no I/O.
type firewallTable struct {
	mu     sync.Mutex
	groups map[model.FirewallGroupID]*firewallEntry
	ports  map[model.PortID]*model.FirewallGroup
	// routerOf has every interface that a router has been fetched with. One too many costs a needless fetch.
	routerOf map[model.PortID]model.RouterID
	routers  map[model.RouterID]*firewalledRouter
}

type firewallEntry struct {
	group *model.FirewallGroup
	ports []model.PortID
	// left has the interfaces that have left the group since its last report.
	left set.Of[model.PortID]
	// recorded is the status that the plugin has, as far as is known.
	recorded model.FirewallStatus
	// failedHere says that this node's last report was an error.
	failedHere bool
	// heard is when the last cast came, and listed says that a listing has been taken since.
	heard  time.Time
	listed bool
	// version grows with each word from the plugin that asks for a report.
	version int
}

type firewalledRouter struct {
	interfaces []model.PortID
	// inForce has the group of each interface, or nil, as last applied.
	inForce              map[model.PortID]*model.FirewallGroup
	failed, backup, gone bool
}

func newFirewallTable() *firewallTable {
	return &firewallTable{
		groups: map[model.FirewallGroupID]*firewallEntry{}, ports: map[model.PortID]*model.FirewallGroup{},
		routerOf: map[model.PortID]model.RouterID{}, routers: map[model.RouterID]*firewalledRouter{},
	}
}

func isPending(status model.FirewallStatus) bool {
	return status == fwaas.PendingCreate || status == fwaas.PendingUpdate || status == fwaas.PendingDelete
}

// hear takes a cast, and returns the routers that it changes.
func (t *firewallTable) hear(g fwaas.Group, now time.Time) []model.RouterID {
	t.mu.Lock()
	defer t.mu.Unlock()
	var changed set.Of[model.RouterID]
	e := t.put(g, &changed)
	e.heard, e.listed, e.recorded = now, false, g.Recorded
	if e.version++; !isPending(e.recorded) {
		e.recorded = fwaas.PendingUpdate
	}
	return set.Sorted(changed)
}

// replace takes a listing that was asked for at asked, and returns the routers that it changes.
func (t *firewallTable) replace(all []fwaas.Group, asked time.Time) []model.RouterID {
	t.mu.Lock()
	defer t.mu.Unlock()
	var changed set.Of[model.RouterID]
	var present set.Of[model.FirewallGroupID]
	overtaken := func(id model.FirewallGroupID) bool {
		return t.groups[id] != nil && t.groups[id].heard.After(asked.Add(-commitTime))
	}
	for _, g := range all {
		if present.Add(g.ID); overtaken(g.ID) {
			continue
		}
		moved := func(port model.PortID) bool { return t.ports[port] != nil && overtaken(t.ports[port].ID) }
		g.Ports, g.Added = slices.DeleteFunc(slices.Concat(g.Ports, g.Added), moved), nil
		first := t.groups[g.ID] == nil
		e := t.put(g, &changed)
		// An error that another node has reported since is that node's to take back.
		if e.listed = true; first || g.Recorded != model.FirewallError {
			e.recorded = g.Recorded
			e.version++
		}
	}
	for id, e := range t.groups {
		if !present.Has(id) && !overtaken(id) {
			t.put(fwaas.Group{FirewallGroup: e.group}, &changed)
			delete(t.groups, id)
		}
	}
	return set.Sorted(changed)
}

// put keeps the old value of a group that has not changed, so that its routers are left alone.
func (t *firewallTable) put(g fwaas.Group, changed *set.Of[model.RouterID]) *firewallEntry {
	e := t.groups[g.ID]
	if e == nil {
		e = new(firewallEntry)
		t.groups[g.ID] = e
	}
	if !reflect.DeepEqual(e.group, g.FirewallGroup) {
		e.group = g.FirewallGroup
	}
	var ports []model.PortID
	if g.Recorded != fwaas.PendingDelete {
		ports = set.Without(slices.Compact(slices.Sorted(slices.Values(slices.Concat(g.Ports, g.Added)))), g.Removed)
	}
	assign := func(port model.PortID, group *model.FirewallGroup) {
		if router := t.routerOf[port]; router != "" && t.ports[port] != group {
			changed.Add(router)
		}
		set.Store(t.ports, port, group, group != nil)
	}
	for _, port := range slices.Concat(set.Without(e.ports, ports), g.Removed) {
		e.left.Put(port, t.routerOf[port] != "")
		if had := t.ports[port]; had != nil && had.ID == g.ID {
			assign(port, nil)
		}
	}
	for _, port := range ports {
		assign(port, e.group)
	}
	e.ports = ports
	return e
}

// attach returns a copy of the router with its groups. Every later change to them names the router.
func (t *firewallTable) attach(router *model.Router) *model.Router {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.routers[router.ID]
	if r == nil || r.gone {
		r = new(firewalledRouter)
		t.routers[router.ID] = r
	}
	if router.Invalid != nil {
		return router
	}
	r.interfaces = nil
	for _, port := range router.Interfaces {
		r.interfaces, t.routerOf[port.ID] = append(r.interfaces, port.ID), router.ID
	}
	complete := *router
	complete.Interfaces, complete.SNATPorts = slices.Clone(router.Interfaces), slices.Clone(router.SNATPorts)
	complete.AttachFirewalls(t.ports)
	return &complete
}

func (t *firewallTable) applied(outcome model.RouterOutcome) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.routers[outcome.ID]
	if r == nil {
		return
	}
	r.failed, r.backup, r.gone = outcome.Failed, outcome.Backup, outcome.Router == nil
	if !r.failed && !r.gone {
		r.inForce = map[model.PortID]*model.FirewallGroup{}
		for _, port := range outcome.Router.Interfaces {
			r.inForce[port.ID] = port.Firewall
		}
	}
}

// forget is for a router that has been deleted.
func (t *firewallTable) forget(id model.RouterID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.routers[id]; r != nil {
		for _, port := range r.interfaces {
			delete(t.routerOf, port)
		}
		delete(t.routers, id)
	}
}

// inUse reports whether one of the node's routers has a group.
func (t *firewallTable) inUse() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, r := range t.routers {
		if !r.gone && slices.ContainsFunc(r.interfaces, func(port model.PortID) bool { return t.ports[port] != nil }) {
			return true
		}
	}
	return false
}

// firewallReport is what the plugin is to be told of a group. The status fwaas.PendingDelete says that it is gone.
type firewallReport struct {
	id      model.FirewallGroupID
	status  model.FirewallStatus
	version int
}

// due returns the reports that the plugin lacks.
func (t *firewallTable) due() (reports []firewallReport) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, e := range t.groups {
		switch status := t.status(e); {
		case status == "":
		case status != e.recorded || status == fwaas.PendingDelete:
			reports = append(reports, firewallReport{id, status, e.version})
		default:
			e.left = nil
		}
	}
	return reports
}

// status returns "" for a group that the node has nothing to say about yet. An HA backup says nothing unless it has
// failed: the plugin takes the first report for all nodes, and the primary may still be forwarding by the old rules.
func (t *firewallTable) status(e *firewallEntry) model.FirewallStatus {
	// A group that has lost its last port while its node was away would otherwise stay pending, and so locked.
	concerned := e.listed && len(e.ports) == 0 && isPending(e.recorded)
	waiting := false
	for _, ports := range [][]model.PortID{e.ports, set.Sorted(e.left)} {
		for _, port := range ports {
			r := t.routers[t.routerOf[port]]
			if r == nil || r.gone || !slices.Contains(r.interfaces, port) {
				continue
			}
			switch group, built := r.inForce[port]; {
			case built && group == t.ports[port]:
				concerned = concerned || !r.backup
			case r.failed:
				return model.FirewallError
			default:
				waiting = true
			}
		}
	}
	switch {
	case waiting, !concerned && (!e.failedHere || e.recorded != model.FirewallError):
		return ""
	case e.recorded == fwaas.PendingDelete:
		return fwaas.PendingDelete
	case len(e.ports) == 0 && e.group.AdminUp:
		return model.FirewallInactive
	default:
		return e.group.Status()
	}
}

// current reports whether the plugin has said nothing of the group since the report was made.
func (t *firewallTable) current(report firewallReport) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.groups[report.id] != nil && t.groups[report.id].version == report.version
}

// reported notes that the plugin has taken a report.
func (t *firewallTable) reported(report firewallReport) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch e := t.groups[report.id]; {
	case e == nil || e.version != report.version:
	case report.status == fwaas.PendingDelete:
		delete(t.groups, report.id)
	default:
		e.recorded, e.failedHere, e.left = report.status, report.status == model.FirewallError, nil
	}
}
