package neutron

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"shunt/agent/model"
)

// view works out which part of the cache the plugged ports need, what of that is yet to be pulled, and what the agent
// is yet to be told. It does no I/O.
type view struct {
	cache         *cache
	firewall, qos bool

	plugged map[model.PortID]*pluggedPort
	// answered has every query that is needed, and says whether the server has answered it.
	answered map[query]bool
	pulls    [queryKinds]*backlog[string]
	// trunkReports has the parent ports of the trunks that the server is yet to hear about.
	trunkReports *backlog[model.PortID]
	// replugged says that plugged has changed since the last update.
	replugged bool
	// requests has those whose changes to a query the agent is yet to get.
	requests map[query]model.Requests
	// effective has those that have changed what the agent has, and that no update has named yet.
	effective model.Requests

	// groups and sets are what the agent has.
	groups map[model.GroupID]*sentGroup
	sets   map[query][]netip.Prefix
}

type pluggedPort struct {
	// sent is what the agent has: nil before the first answer, and for a port that does not belong here.
	sent *model.Port
	// source and parts are what sent was made from.
	source   *port
	parts    []query
	revision int64
	// asked makes for an answer even if nothing has changed, and so for a new report of the port's state.
	asked, answered bool
	// doubted makes the next pull of the port set asked.
	doubted bool

	// For a trunk's parent: the subports that are not bound here, and the agent's last word on the trunk.
	unboundSubports []wireSubport
	trunkState      model.TrunkState
}

type sentGroup struct {
	*model.SecurityGroup
	remotes []query
}

func newView(c *cache, node model.SwitchSettings) *view {
	v := &view{
		cache: c, firewall: node.Firewall != model.NoFirewall, qos: node.QoS,
		trunkReports: newBacklog[model.PortID](),
		plugged:      map[model.PortID]*pluggedPort{},
		answered:     map[query]bool{},
		requests:     map[query]model.Requests{},
		groups:       map[model.GroupID]*sentGroup{},
		sets:         map[query][]netip.Prefix{},
	}
	for kind := range v.pulls {
		v.pulls[kind] = newBacklog[string]()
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

func (v *view) needs(q query) bool {
	_, needed := v.answered[q]
	return needed
}

// refresh pulls everything again. Until the answers come, the agent keeps what it has.
func (v *view) refresh() {
	for q := range v.answered {
		v.pulls[q.kind].add(q.id)
	}
}

// resync is a refresh after which every port is reported again.
func (v *view) resync() {
	v.refresh()
	for _, pulls := range v.pulls {
		pulls.forgive()
	}
	v.trunkReports.forgive()
	for _, p := range v.plugged {
		p.doubted = true
	}
}

// refetch pulls a query again, if it is needed.
func (v *view) refetch(q query, request model.RequestID) {
	if v.needs(q) {
		v.pulls[q.kind].add(q.id)
		v.noteRequest(q, request)
	}
}

// refetchUnanswered is for a change that may concern the answers which are under way, and be newer than they are.
func (v *view) refetchUnanswered(kind queryKind) {
	for q, answered := range v.answered {
		if q.kind == kind && !answered {
			v.pulls[kind].add(q.id)
		}
	}
}

// networkChanged pulls the plugged ports of a network again.
func (v *view) networkChanged(network model.NetworkID, request model.RequestID) {
	for id := range v.plugged {
		if p := v.cache.ports.get(string(id)); p != nil && p.Network == network {
			v.refetch(query{portQuery, string(id)}, request)
		}
	}
	v.refetchUnanswered(portQuery)
}

func (v *view) pulled(kind queryKind, ids []string, objects []object, asOf moment) {
	v.cache.pulled(kind, ids, objects, asOf)
	for _, id := range ids {
		v.pulls[kind].succeeded(id)
		if q := (query{kind, id}); v.needs(q) {
			v.answered[q] = true
		}
		if p := v.plugged[model.PortID(id)]; p != nil && kind == portQuery && p.doubted {
			p.asked, p.doubted = true, false
		}
	}
}

func (v *view) pullFailed(kind queryKind, ids []string, err error) {
	for _, id := range ids {
		if q := (query{kind, id}); v.needs(q) {
			v.pulls[kind].retry(id, !unreachable(err))
			v.cache.touched[q] = true
		}
	}
}

// update adds to u what has changed since the last call, and reports whether it had to look. Most pushes are about
// other nodes, and cost nothing here.
func (v *view) update(u *model.SwitchUpdate) bool {
	defer clear(v.cache.touched)
	relevant := v.replugged
	for q := range v.cache.touched {
		relevant = relevant || v.needs(q)
	}
	if !relevant {
		return false
	}
	v.replugged = false
	w := walk{view: v, update: u, needed: map[query]bool{}, ready: map[model.GroupID]bool{}}
	for id, p := range v.plugged {
		w.port(id, p)
	}
	w.dropUnneeded()
	w.nameRequests()
	return true
}

// walk is one pass from the plugged ports over all that they refer to. Each thing is sent only once all that it
// refers to can be, so that the node passes through no state that the server never had.
type walk struct {
	*view
	update *model.SwitchUpdate
	needed map[query]bool
	ready  map[model.GroupID]bool
}

// need reports whether q has been answered, and has it pulled if it is new.
func (w *walk) need(q query) bool {
	w.needed[q] = true
	if !w.needs(q) {
		w.answered[q] = false
		w.pulls[q.kind].add(q.id)
	}
	return w.answered[q]
}

func (w *walk) port(id model.PortID, p *pluggedPort) {
	// Other tools put ports on the bridge too. One with any other id cannot be Neutron's.
	if checkIDs(string(id)) != nil || w.need(query{portQuery, string(id)}) {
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
	own := query{portQuery, string(id)}
	source := w.cache.ports.get(own.id)
	if source == p.source && !p.asked && !slices.ContainsFunc(p.parts, func(q query) bool { return w.cache.touched[q] }) {
		return
	}
	var (
		answer *model.Port
		parts  []query
	)
	if c := w.compose(source, p.sent); c != nil {
		if !w.allGroups(c.port.Groups) || c.incomplete && p.sent == nil {
			return
		}
		answer, parts = new(c.port), c.parts
		p.noteBinding(source, w.cache.ports.entries[own.id].revision)
		if !slices.Equal(c.unbound, p.unboundSubports) {
			p.unboundSubports = c.unbound
			w.trunkReports.add(id)
		}
	}
	changed := !reflect.DeepEqual(answer, p.sent)
	w.settle(own, changed)
	for _, q := range parts {
		// A subport that is plugged settles its own requests.
		if w.cache.touched[q] && q.kind != portQuery {
			w.settle(q, changed)
		}
	}
	if p.asked || changed {
		put(&w.update.Ports, id, answer)
	}
	p.sent, p.source, p.parts, p.asked, p.answered = answer, source, parts, false, true
}

// noteBinding sets asked if the server waits for a report on the port. A status that merely follows the agent's last
// report is no news. One that contradicts it in a new revision means that the server has reset the port.
func (p *pluggedPort) noteBinding(source *port, revision int64) {
	if source.rebinding {
		return
	}
	reset := revision != p.revision && source.active != source.AdminUp
	p.asked = p.asked || reset || p.source == nil || p.source.rebinding || p.source.host != source.host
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
	if !w.need(query{groupQuery, string(id)}) {
		return false
	}
	sent := w.groups[id]
	next, complete := w.assemble(id, sent != nil)
	if complete {
		changed := sent == nil || !reflect.DeepEqual(next, sent)
		w.settle(query{groupQuery, string(id)}, changed)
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
	cached := w.cache.groups.get(string(id))
	if cached == nil {
		return g, true
	}
	g.Stateless, complete = cached.stateless, true
	rules := slices.Collect(maps.Values(w.cache.rules.byGroup[string(id)]))
	slices.SortFunc(rules, func(a, b *rule) int { return strings.Compare(a.ID, b.ID) })
	for _, r := range rules {
		if r.RemoteSet != "" {
			if !w.set(r.remote) {
				complete = complete && inForce && w.pulls[r.remote.kind].failed[r.remote.id] != nil
				continue
			}
			g.remotes = append(g.remotes, r.remote)
		}
		g.Rules = append(g.Rules, r.Rule)
	}
	return g, complete
}

// set reports whether the agent has the address set, or gets it with this update.
func (w *walk) set(q query) bool {
	visited := w.needed[q]
	if !w.need(q) {
		return false
	}
	sent, wasSent := w.sets[q]
	if visited || wasSent && !w.cache.touched[q] {
		return true
	}
	var prefixes []netip.Prefix
	if q.kind == membersQuery {
		for _, member := range w.cache.ports.byGroup[q.id] {
			prefixes = append(prefixes, member.MemberPrefixes()...)
		}
	} else if g := w.cache.addressGroups.get(q.id); g != nil {
		prefixes = slices.Clone(g.prefixes)
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	prefixes = slices.Compact(prefixes)
	changed := !wasSent || !slices.Equal(prefixes, sent)
	w.settle(q, changed)
	if changed {
		put(&w.update.AddressSets, model.AddressSetID(q.id), prefixes)
		w.sets[q] = prefixes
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
		w.pulls[q.kind].drop(q.id)
		if id := model.GroupID(q.id); q.kind == groupQuery && w.groups[id] != nil {
			put(&w.update.Groups, id, nil)
			delete(w.groups, id)
		}
		if _, sent := w.sets[q]; sent {
			put(&w.update.AddressSets, model.AddressSetID(q.id), nil)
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
