package l2

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// view works out which part of the cache the plugged ports need, what of that is yet to be pulled, and what the agent
// is yet to be told. It does no I/O.
type view struct {
	cache                           *cache.Cache
	host                            string
	node                            model.SwitchSettings
	firewall, qos, trunks, localIPs bool
	dhcp, metadataPath, logs        bool

	plugged map[model.PortID]*pluggedPort
	// answered has every query that is needed, and says whether the server has answered it.
	answered map[cache.Query]bool
	pulls    map[*cache.Kind]*rpc.Backlog[string]
	// trunkReports has the parent ports of the trunks that the server is yet to hear about.
	trunkReports *rpc.Backlog[model.PortID]
	firewalls    firewallState
	// replugged says that plugged has changed since the last update.
	replugged bool
	// requests has those whose changes to a query the agent is yet to get.
	requests map[cache.Query]model.Requests
	// effective has those that have changed what the agent has, and that no update has named yet.
	effective model.Requests

	// groups, sets and names are what the agent has.
	groups map[model.GroupID]*sentGroup
	sets   map[cache.Query][]model.Member
	names  model.Names
}

type pluggedPort struct {
	// sent is what the agent has: nil before the first answer, and for a port that does not belong here.
	sent *model.Port
	// source and parts are what sent was made from.
	source   *cache.Port
	parts    []cache.Query
	revision int64
	// asked makes for an answer even if nothing has changed, and so for a new report of the port's state.
	asked, answered bool
	// doubted makes the next pull of the port set asked.
	doubted  bool
	firewall membership

	// For a trunk's parent: the subports that are not bound here, and the agent's last word on the trunk.
	unboundSubports []cache.Subport
	trunkState      model.TrunkState
}

type sentGroup struct {
	*model.SecurityGroup
	remotes []cache.Query
}

func newView(c *cache.Cache, node model.SwitchSettings) *view {
	v := &view{
		cache: c, host: node.Host, firewall: node.Firewall != model.NoFirewall, qos: node.QoS, trunks: !node.NoTrunks, localIPs: node.LocalIPs,
		dhcp: node.DHCP != nil, metadataPath: node.MetadataPath != nil, logs: node.NetworkLog != nil,
		node: node, firewalls: newFirewalls(),
		trunkReports: rpc.NewBacklog[model.PortID](),
		pulls:        map[*cache.Kind]*rpc.Backlog[string]{},
		plugged:      map[model.PortID]*pluggedPort{},
		answered:     map[cache.Query]bool{},
		requests:     map[cache.Query]model.Requests{},
		groups:       map[model.GroupID]*sentGroup{},
		sets:         map[cache.Query][]model.Member{},
	}
	for _, kind := range cache.Kinds {
		v.pulls[kind] = rpc.NewBacklog[string]()
	}
	return v
}

func (v *view) plug(id model.PortID) {
	if v.plugged[id] == nil {
		v.plugged[id] = new(pluggedPort)
	}
	v.plugged[id].asked, v.replugged = true, true
}

func (v *view) unplug(id model.PortID) {
	delete(v.plugged, id)
	v.replugged = true
}

func (v *view) needs(q cache.Query) bool {
	_, needed := v.answered[q]
	return needed
}

// resync pulls everything again, and then has every port reported again. Meanwhile the agent keeps what it has.
func (v *view) resync() {
	for q := range v.answered {
		v.refetch(q, "")
	}
	for _, pulls := range v.pulls {
		pulls.RetryNow()
	}
	v.trunkReports.RetryNow()
	v.refetchFirewalls(true)
	v.firewalls.fetches.RetryNow()
	v.firewalls.reports.RetryNow()
	for _, p := range v.plugged {
		p.doubted = true
	}
}

// refetch pulls a query again, if it is needed.
func (v *view) refetch(q cache.Query, request model.RequestID) {
	if v.needs(q) {
		v.pulls[q.Kind].Add(q.ID)
		v.noteRequest(q, request)
	}
}

// refetchUnanswered is for a change that may concern the answers which are under way, and be newer than they are.
func (v *view) refetchUnanswered(kind *cache.Kind) {
	for q, answered := range v.answered {
		if q.Kind == kind && !answered {
			v.pulls[kind].Add(q.ID)
		}
	}
}

// networkChanged pulls a network and its plugged ports again.
func (v *view) networkChanged(network model.NetworkID, request model.RequestID) {
	v.refetch(cache.NetworkQuery.For(string(network)), request)
	for id := range v.plugged {
		if p := v.cache.Ports.Get(string(id)); p != nil && p.Network == network {
			v.refetch(cache.PortQuery.For(string(id)), request)
		}
	}
	v.refetchUnanswered(cache.PortQuery)
}

func (v *view) pulled(kind *cache.Kind, ids []string, objects []rpc.Object, asOf cache.Moment) {
	v.cache.Pulled(kind, ids, objects, asOf)
	for _, id := range ids {
		v.pulls[kind].Finish(id, nil)
		if q := (kind.For(id)); v.needs(q) {
			v.answered[q] = true
		}
		if p := v.plugged[model.PortID(id)]; p != nil && kind == cache.PortQuery && p.doubted {
			p.asked, p.doubted = true, false
		}
	}
}

func (v *view) pullFailed(kind *cache.Kind, ids []string, err error) {
	for _, id := range ids {
		if q := (kind.For(id)); v.needs(q) {
			v.pulls[kind].Finish(id, err)
			v.cache.Touched[q] = true
		}
	}
}

// update adds to u what has changed since the last call, and reports whether it had to look. Most pushes are about
// other nodes, and cost nothing here.
func (v *view) update(u *model.SwitchUpdate) bool {
	defer clear(v.cache.Touched)
	relevant := v.replugged
	for q := range v.cache.Touched {
		relevant = relevant || v.needs(q)
	}
	if !relevant {
		return false
	}
	v.replugged = false
	w := walk{view: v, update: u, needed: map[cache.Query]bool{}, ready: map[model.GroupID]bool{}}
	for id, p := range v.plugged {
		w.port(id, p)
	}
	w.gatherNames()
	w.dropUnneeded()
	w.nameRequests()
	return true
}

// walk is one pass from the plugged ports over all that they refer to. Each thing is sent only once all that it
// refers to can be, so that the node passes through no state that the server never had.
type walk struct {
	*view
	update *model.SwitchUpdate
	needed map[cache.Query]bool
	ready  map[model.GroupID]bool
}

// need reports whether q has been answered, and has it pulled if it is new.
func (w *walk) need(q cache.Query) bool {
	w.needed[q] = true
	if !w.needs(q) {
		w.answered[q] = false
		w.pulls[q.Kind].Add(q.ID)
	}
	return w.answered[q]
}

func (w *walk) port(id model.PortID, p *pluggedPort) {
	// Other tools put ports on the bridge too. One with any other id cannot be Neutron's.
	if rpc.CheckIDs(id) != nil || w.need(cache.PortQuery.For(string(id))) {
		w.answer(id, p)
	}
	if p.sent != nil {
		w.allGroups(p.sent.Groups)
	}
	for _, q := range p.parts {
		w.need(q)
	}
}

func (w *walk) answer(id model.PortID, p *pluggedPort) {
	own := cache.PortQuery.For(string(id))
	source := w.cache.Ports.Get(own.ID)
	if source == p.source && !p.asked && !p.firewall.changed && !slices.ContainsFunc(p.parts, func(q cache.Query) bool { return w.cache.Touched[q] }) {
		return
	}
	var (
		answer *model.Port
		parts  []cache.Query
	)
	if c := w.compose(source, p.sent); c != nil {
		if !w.allGroups(c.port.Groups) || c.incomplete && p.sent == nil {
			return
		}
		answer, parts = new(c.port), c.parts
		p.noteBinding(source, w.cache.Ports.Revision(own.ID))
		if !slices.Equal(c.unbound, p.unboundSubports) {
			p.unboundSubports = c.unbound
			w.trunkReports.Add(id)
		}
	}
	changed := !reflect.DeepEqual(answer, p.sent)
	w.settle(own, changed)
	for _, q := range parts {
		// A subport that is plugged settles its own requests.
		if w.cache.Touched[q] && q.Kind != cache.PortQuery {
			w.settle(q, changed)
		}
	}
	if p.asked || changed {
		put(&w.update.Ports, id, answer)
	}
	p.sent, p.source, p.parts, p.asked, p.answered = answer, source, parts, false, true
	p.firewall.changed = false
}

// noteBinding sets asked if the server waits for a report on the port. A status that merely follows the agent's last
// report is no news. One that contradicts it in a new revision means that the server has reset the port.
func (p *pluggedPort) noteBinding(source *cache.Port, revision int64) {
	if source.Rebinding {
		return
	}
	reset := revision != p.revision && source.Active != source.AdminUp
	p.asked = p.asked || reset || p.source == nil || p.source.Rebinding || p.source.Host != source.Host
	p.revision = revision
}

func (w *walk) allGroups(ids []model.GroupID) bool {
	all := true
	for _, id := range ids {
		if _, visited := w.ready[id]; !visited {
			w.ready[id] = w.group(id)
		}
		all = all && w.ready[id]
	}
	return all
}

// group reports whether the agent has the group, or gets it with this update.
func (w *walk) group(id model.GroupID) bool {
	if !w.need(cache.GroupQuery.For(string(id))) {
		return false
	}
	sent := w.groups[id]
	next, complete := w.assemble(id, sent != nil)
	if complete {
		changed := sent == nil || !reflect.DeepEqual(next, sent)
		w.settle(cache.GroupQuery.For(string(id)), changed)
		if changed {
			put(&w.update.Groups, id, next.SecurityGroup)
			w.groups[id] = next
		}
		return true
	}
	if sent == nil {
		return false
	}
	for _, remote := range sent.remotes {
		w.set(remote)
	}
	return true
}

// assemble builds a group from its rules. One that is in force does not wait for a new rule whose remote set cannot
// be fetched, because rules that were deleted meanwhile would stay in force with it.
func (w *walk) assemble(id model.GroupID, inForce bool) (g *sentGroup, complete bool) {
	g = &sentGroup{SecurityGroup: &model.SecurityGroup{ID: id}}
	cached := w.cache.Groups.Get(string(id))
	if cached == nil {
		return g, true
	}
	g.Stateless, complete = cached.Stateless, true
	rules := slices.Collect(maps.Values(w.cache.Rules.In(cache.GroupQuery.For(string(id)))))
	slices.SortFunc(rules, func(a, b *cache.Rule) int { return strings.Compare(a.ID, b.ID) })
	for _, r := range rules {
		if r.RemoteSet != "" {
			if !w.set(r.Remote) {
				complete = complete && inForce && w.pulls[r.Remote.Kind].Failing(r.Remote.ID)
				continue
			}
			g.remotes = append(g.remotes, r.Remote)
		}
		g.Rules = append(g.Rules, r.Rule)
	}
	return g, complete
}

// set reports whether the agent has the address set, or gets it with this update.
func (w *walk) set(q cache.Query) bool {
	visited := w.needed[q]
	if !w.need(q) {
		return false
	}
	sent, wasSent := w.sets[q]
	if visited || wasSent && !w.cache.Touched[q] {
		return true
	}
	var members []model.Member
	if q.Kind == cache.MembersQuery {
		for _, member := range w.cache.Ports.In(q) {
			members = append(members, member.Members()...)
		}
	} else if g := w.cache.AddressGroups.Get(q.ID); g != nil {
		for _, prefix := range g.Prefixes {
			members = append(members, model.Member{Prefix: prefix})
		}
	}
	slices.SortFunc(members, model.Member.Compare)
	members = slices.Compact(members)
	changed := !wasSent || !slices.Equal(members, sent)
	w.settle(q, changed)
	if changed {
		put(&w.update.AddressSets, model.AddressSetID(q.ID), members)
		w.sets[q] = members
	}
	return true
}

func (w *walk) dropUnneeded() {
	for q := range w.answered {
		if w.needed[q] {
			continue
		}
		delete(w.answered, q)
		delete(w.requests, q)
		w.pulls[q.Kind].Drop(q.ID)
		if id := model.GroupID(q.ID); q.Kind == cache.GroupQuery && w.groups[id] != nil {
			put(&w.update.Groups, id, nil)
			delete(w.groups, id)
		}
		if _, sent := w.sets[q]; sent {
			put(&w.update.AddressSets, model.AddressSetID(q.ID), nil)
			delete(w.sets, q)
		}
	}
}

// put sets a key of a map that may be nil.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[key] = value
}
