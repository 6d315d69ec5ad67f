package hybridfw

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"

	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/set"
)

// Extension plans the firewall of a node.
type Extension struct {
	// Want is what the node should hold. It is nil before the first pass, and replaced whenever it changes.
	Want *Firewall

	families []model.Family
	ports    map[model.PortID]*plannedPort
	// chains says which port has each ChainKey.
	chains   map[string]model.PortID
	setUsers set.Index[model.AddressSetID, *plannedPort]
	zones    zonePool
	// stale says that a port's rules are not yet as Want has them, and drifted that the node has held other rules.
	stale, drifted bool
	// unreviewed has the ports whose connections may not match their rules.
	unreviewed set.Of[*plannedPort]
}

// plannedPort is a plugged port.
type plannedPort struct {
	plan.Port
	zone model.Zone
	// rules are compiled from spec, which is nil for a port that gets none.
	spec  *Port
	rules map[model.Family]PortRules
	// opened says that rules have been in force under which the port could open connections.
	opened bool
	// marked says that some of the port's connections may have a mark, or should.
	marked bool
}

func (p *plannedPort) tracked() bool { return p.spec != nil && p.spec.Tracked() }

// New returns an extension that filters the given IP versions.
func New(families []model.Family) *Extension {
	return &Extension{families: families, ports: map[model.PortID]*plannedPort{}, chains: map[string]model.PortID{}, stale: true}
}

// Inherit takes in the firewall as an earlier agent has left it, so that ports keep their zones.
func (e *Extension) Inherit(found *Firewall) { e.zones.inherit(Zones(found.Rules[model.IPv4])) }

// Drifted notes that the node has held other rules than Want, which may have allowed anything.
func (e *Extension) Drifted() { e.drifted = true }

// Admit gives a filtered port its chains and its zone.
func (e *Extension) Admit(_ *plan.Pass, p state.Port) (err error) {
	if !p.Answer.Filtered() {
		return nil
	}
	if !Nameable(p.ID) {
		return errors.New("the iptables_hybrid firewall needs a port ID that begins with letters, digits, dots, hyphens and underscores")
	}
	key := ChainKey(p.ID)
	if holder, held := e.chains[key]; held && holder != p.ID {
		return fmt.Errorf("the iptables_hybrid firewall cannot tell it from port %s, whose ID also begins with %q", holder, key)
	}
	e.chains[key] = p.ID
	if planned := e.port(p.ID); planned.zone == 0 {
		planned.zone, err = e.zones.allocate()
	}
	return err
}

func (e *Extension) port(id model.PortID) *plannedPort {
	if e.ports[id] == nil {
		// At start-up, any zone may hold an earlier agent's connections.
		e.ports[id] = &plannedPort{zone: e.zones.claim(id), marked: e.Want == nil}
	}
	return e.ports[id]
}

// Port gives a port's zone, and the policy by which its connections may open in the fast path. Its rules are part of Want.
func (e *Extension) Port(pass *plan.Pass, p plan.Port) plan.Share {
	if pass.Compiler.Filters(p.Wired) {
		return plan.Share{Verdict: model.StaySlow("it is not plugged through a Linux bridge, as iptables_hybrid expects")}
	}
	share, planned := plan.Share{Verdict: model.Accelerate()}, e.ports[p.ID]
	if planned.tracked() {
		share.Zone = planned.zone
	}
	if spec := planned.spec; spec != nil && spec.Filtered() && spec.Hint != 0 {
		share.Rules = &spec.Policy
	}
	return share
}

// Shared brings Want up to date.
func (e *Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	narrow := func(p *plannedPort) {
		shared.Narrowed = append(shared.Narrowed, p.ID)
		e.unreviewed.Add(p)
	}
	if e.drifted {
		e.drifted = false
		for _, p := range e.ports {
			narrow(p)
		}
	}
	if !e.stale && len(pass.Ports)+len(pass.Changed.AddressSets) == 0 {
		return shared
	}
	for _, p := range pass.Ports {
		if !p.Plugged() {
			e.remove(p.ID)
			continue
		}
		planned := e.port(p.ID)
		planned.Port = p
		if e.compile(planned, specOf(pass.State, planned)) {
			narrow(planned)
		}
	}
	for id := range pass.Changed.AddressSets {
		for p := range maps.Clone(e.setUsers[id]) {
			if spec := specOf(pass.State, p); !p.spec.Inlines(id) && !spec.Inlines(id) {
				e.respecify(p, spec)
			} else if e.compile(p, spec) {
				narrow(p)
			}
		}
	}
	e.zones.releaseUnclaimed()

	var want Firewall
	if e.Want != nil {
		want = *e.Want
	}
	if e.stale {
		want.Rules, want.Bridged = e.assemble()
	}
	want.Sets = e.compileSets(pass, want.Sets, narrow)
	e.Want, e.stale = &want, false
	return shared
}

func specOf(s *state.State, p *plannedPort) *Port {
	if !Nameable(p.ID) || !p.IsWired() && (!p.Answered || !s.Bridged(p.Port.Port)) {
		return nil
	}
	spec := &Port{ID: p.ID, Port: p.Wired.Port, Zone: p.zone, NoIPSets: s.Settings.NoIPSets, Hint: s.Settings.Hint}
	if !spec.Filtered() {
		return spec
	}
	spec.Policy, spec.Sets = policy.OfGroups(p.Wired.SecurityGroups), policy.Sets{}
	for _, id := range spec.Policy.Sets() {
		spec.Sets[id] = s.AddressSets[id]
	}
	return spec
}

// compile gives a port new rules, and reports whether they may refuse something that the old ones allowed.
func (e *Extension) compile(p *plannedPort, spec *Port) (narrowed bool) {
	wasWired, old := p.spec != nil && p.spec.Port != nil, p.rules
	e.respecify(p, spec)
	p.rules, e.stale = map[model.Family]PortRules{}, true
	if spec == nil {
		return false
	}
	for _, family := range e.families {
		p.rules[family] = spec.Compile(family)
		narrowed = narrowed || wasWired && p.rules[family].Narrows(old[family])
	}
	return narrowed
}

// respecify gives a port a new spec, and follows the address sets that it uses.
func (e *Extension) respecify(p *plannedPort, spec *Port) {
	if p.spec != nil {
		e.setUsers.Remove(p, set.Sorted(p.spec.Sets)...)
		// Connections outlive a time in which the port is not tracked, and the rules may have changed meanwhile.
		p.marked = p.marked || p.opened && !p.tracked()
	}
	p.spec = spec
	if spec != nil {
		e.setUsers.Add(p, set.Sorted(spec.Sets)...)
	}
	if p.marked {
		e.unreviewed.Add(p)
	}
}

func (e *Extension) remove(id model.PortID) {
	p := e.ports[id]
	if p == nil {
		return
	}
	e.respecify(p, nil)
	if p.zone != 0 {
		e.zones.released.Add(p.zone)
	}
	if key := ChainKey(id); e.chains[key] == id {
		delete(e.chains, key)
	}
	delete(e.ports, id)
	e.stale = true
}

func (e *Extension) assemble() (rules map[model.Family]ruleset.Ruleset, filtering bool) {
	rules = map[model.Family]ruleset.Ruleset{}
	ids := set.Sorted(e.ports)
	for _, family := range e.families {
		ports := make([]PortRules, len(ids))
		for i, id := range ids {
			p := e.ports[id]
			ports[i], filtering = p.rules[family], filtering || p.spec != nil && p.spec.Filtered()
		}
		rules[family] = Assemble(ports)
	}
	return rules, filtering
}

// compileSets returns the ipsets that rules name, and narrows the users of those that lose a member.
func (e *Extension) compileSets(pass *plan.Pass, old Sets, narrow func(*plannedPort)) Sets {
	sets := Sets{}
	if pass.State.Settings.NoIPSets {
		return sets
	}
	for id, users := range e.setUsers {
		for _, family := range e.families {
			name := SetName(id, family)
			members, known := old[name]
			if !known || pass.Changed.AddressSets.Has(id) {
				members = SetMembers(pass.State.AddressSets[id], family)
			}
			if len(members) > model.MaxSetMembers {
				pass.Log(slog.LevelError, "a group has more addresses than an ipset holds; the rest are not let in",
					slog.Any("group", id), slog.Int("addresses", len(members)))
				members = members[:model.MaxSetMembers]
			}
			sets[name] = members
			_, removed := DiffMembers(old[name], members)
			for p := range users {
				// A stateless port has no connections, but it has leases.
				if (p.opened || !p.tracked()) && len(removed) > 0 {
					narrow(p)
				}
			}
		}
	}
	return sets
}

// Review says what becomes of the connections in one zone: it returns the mark that a connection should have. A nil
// Review has them all deleted.
type Review func(first policy.Packet) Mark

// Reviews returns the zones whose connections may not match Want.
func (e *Extension) Reviews() map[model.Zone]Review {
	reviews := map[model.Zone]Review{}
	for p := range e.unreviewed {
		if !p.tracked() {
			continue
		}
		evaluator := p.spec.Evaluator()
		p.marked = false
		reviews[p.zone] = func(first policy.Packet) Mark {
			mark := evaluator.Mark(first)
			p.marked = p.marked || mark != 0
			return mark
		}
	}
	for zone := range e.zones.released {
		reviews[zone] = nil
	}
	return reviews
}

// Reviewed notes that Want is in force, and that Reviews have been carried out.
func (e *Extension) Reviewed() {
	for _, p := range e.ports {
		p.opened = p.opened || p.tracked()
	}
	e.unreviewed = nil
	e.zones.recycle()
}
