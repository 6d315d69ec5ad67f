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
	cache    *cache
	firewall bool

	plugged map[model.PortID]*pluggedPort
	// answered has every query that is needed, and says whether the server has answered it.
	answered map[query]bool
	pulls    [queryKinds]*backlog[string]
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
	// source is what sent was made from.
	source   *port
	revision int64
	// asked makes for an answer even if nothing has changed, and so for a new report of the port's state.
	asked, answered bool
}

type sentGroup struct {
	*model.SecurityGroup
	remotes []query
}

func newView(c *cache, firewall bool) *view {
	v := &view{
		cache: c, firewall: firewall,
		plugged:  map[model.PortID]*pluggedPort{},
		answered: map[query]bool{},
		requests: map[query]model.Requests{},
		groups:   map[model.GroupID]*sentGroup{},
		sets:     map[query][]netip.Prefix{},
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

// resync pulls everything again. Until the answers come, the agent keeps what it has.
func (v *view) resync() {
	for q := range v.answered {
		v.pulls[q.kind].add(q.id)
	}
	for _, pulls := range v.pulls {
		pulls.forgive()
	}
}

// refetch pulls the plugged ports of a network again.
func (v *view) refetch(network model.NetworkID, request model.RequestID) {
	for id, p := range v.plugged {
		if p.sent != nil && p.sent.Network == network {
			v.pulls[portQuery].add(string(id))
			v.noteRequest(query{portQuery, string(id)}, request)
		}
	}
}

func (v *view) pulled(kind queryKind, ids []string, objects []object, asOf moment) {
	v.cache.pulled(kind, ids, objects, asOf)
	for _, id := range ids {
		v.pulls[kind].succeeded(id)
		if q := (query{kind, id}); v.needs(q) {
			v.answered[q] = true
		}
		if p := v.plugged[model.PortID(id)]; p != nil && kind == portQuery {
			p.asked = true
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
}

func (w *walk) answer(id model.PortID, p *pluggedPort) {
	source := w.cache.ports.get(string(id))
	if source == p.source && !p.asked {
		return
	}
	var answer *model.Port
	if source != nil && source.local {
		answer = new(source.Port)
		if !w.firewall {
			answer.Groups = nil
		}
		if !w.allGroups(answer.Groups) {
			return
		}
		// A status that merely follows the agent's last report is no news. One that contradicts it in a new revision
		// means that the server has reset the port, and waits for another report.
		revision := w.cache.ports.entries[string(id)].revision
		reset := revision != p.revision && source.active != source.AdminUp
		p.asked = p.asked || reset || p.source == nil || p.source.host != source.host
		p.revision = revision
	}
	changed := !reflect.DeepEqual(answer, p.sent)
	w.settle(query{portQuery, string(id)}, changed)
	if p.asked || changed {
		put(&w.update.Ports, id, answer)
	}
	p.sent, p.source, p.asked, p.answered = answer, source, false, true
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
