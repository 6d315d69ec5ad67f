package l2

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/l2/ext/hybridfw/applier"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// hybridFirewall is the state of the iptables_hybrid firewall. Under any other it stays empty.
type hybridFirewall struct {
	ports map[model.PortID]*hybridPort
	// chains says which port has each hybridfw.ChainKey.
	chains   map[string]model.PortID
	setUsers index[model.AddressSetID, *hybridPort]
	zones    zonePool

	// have is what the node holds. It is nil before the first survey and after a failed write.
	have, want *hybridfw.Firewall
	dumper     applier.Dumper
	// surveyDue asks for a check for drift.
	surveyDue bool
	// stale says that a port's rules are not yet as want has them.
	stale bool
	// unreviewed has the ports whose connections may not match their rules.
	unreviewed set[*hybridPort]
}

// hybridPort is a plugged port, as the hybrid firewall knows it.
type hybridPort struct {
	zone model.Zone
	// rules are compiled from spec.
	spec  *hybridfw.Port
	rules map[model.Family]hybridfw.PortRules
	// tracked says that rules have been in force under which the port could open connections.
	tracked bool
	// marked says that some of the port's connections may have a mark, or should.
	marked bool
}

// conntrackZone returns the zone in which the firewall tracks a wired port's connections, or zero.
func (a *Agent) conntrackZone(p *port) model.Zone {
	if a.settings.Firewall == model.OVSFirewall || a.compiler.Filters(p.wired) {
		return model.Zone(p.wired.VLAN)
	}
	if h := a.hybrid.ports[p.id]; h != nil && h.spec != nil && h.spec.Tracked() {
		return h.zone
	}
	return 0
}

// surveyHybrid reads the node's firewall if that is due, and notices what has been done to it.
func (a *Agent) surveyHybrid(ctx context.Context) error {
	f := &a.hybrid
	if a.settings.Firewall != model.HybridFirewall || f.have != nil && !f.surveyDue {
		return nil
	}
	found, err := f.dumper.Dump(ctx, !a.settings.NoIPSets)
	if err != nil && f.have != nil {
		// What was written is still the best guess, and OVS must not wait.
		a.log.Warn("cannot check the firewall for drift", "error", err)
		f.surveyDue = false
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the firewall: %w", err)
	}
	switch {
	case f.ports == nil:
		f.ports, f.chains = map[model.PortID]*hybridPort{}, map[string]model.PortID{}
		f.zones.inherit(hybridfw.Zones(found.Rules[model.IPv4]))
		f.stale = true
	case !found.Holds(f.want):
		if f.have != nil {
			a.log.Warn("the firewall's rules or ipsets are not as written; writing them again")
		}
		a.board.markBusy()
		for id, h := range f.ports {
			a.revoke(a.ports[id])
			f.unreviewed.add(h)
		}
	}
	f.have, f.surveyDue = found, false
	return nil
}

// admitHybrid reserves what a port needs to be filtered, or says why it must not be wired.
func (a *Agent) admitHybrid(p *port) (err error) {
	f := &a.hybrid
	if a.settings.Firewall != model.HybridFirewall || !p.answer.Filtered() {
		return nil
	}
	if !hybridfw.Nameable(p.id) {
		return errors.New("the iptables_hybrid firewall needs a port ID that begins with letters, digits, dots, hyphens and underscores")
	}
	key := hybridfw.ChainKey(p.id)
	if holder, held := f.chains[key]; held && holder != p.id {
		return fmt.Errorf("the iptables_hybrid firewall cannot tell it from port %s, whose ID also begins with %q", holder, key)
	}
	f.chains[key] = p.id
	if h := f.port(p.id); h.zone == 0 {
		h.zone, err = f.zones.allocate()
	}
	return err
}

func (f *hybridFirewall) port(id model.PortID) *hybridPort {
	if f.ports[id] == nil {
		// At start-up, any zone may hold an earlier agent's connections.
		f.ports[id] = &hybridPort{zone: f.zones.claim(id), marked: f.want == nil}
	}
	return f.ports[id]
}

// compileHybrid compiles the dirty ports and address sets, after the ports have been placed.
func (a *Agent) compileHybrid() {
	f := &a.hybrid
	if a.settings.Firewall != model.HybridFirewall || !f.stale && len(a.dirty.ports)+len(a.dirty.addressSets) == 0 {
		return
	}
	want := &hybridfw.Firewall{Sets: hybridfw.Sets{}}
	if f.want != nil {
		*want = *f.want
	}
	for p := range a.dirty.ports {
		if len(p.devices) == 0 {
			f.remove(p.id)
		} else {
			a.compileHybridPort(p)
		}
	}
	for id := range a.dirty.addressSets {
		for h := range maps.Clone(f.setUsers[id]) {
			p := a.ports[h.spec.ID]
			if spec := a.hybridSpec(p, h); h.spec.Inlines(id) || spec.Inlines(id) {
				a.compileHybridPort(p)
			} else {
				f.respecify(h, spec)
			}
		}
	}
	f.zones.releaseUnclaimed()
	if f.stale {
		want.Rules, want.Bridged = f.assemble()
	}
	want.Sets = a.compileIPSets(want.Sets)
	f.want, f.stale = want, false
}

// bridged reports whether a port is plugged through a Linux bridge. A trunk's parent has its veth in the trunk's bridge.
func (a *Agent) bridged(p *port) bool {
	veth := p.id.SwitchVeth()
	return p.device.Name == veth || isTrunkPatch(p.device) && a.trunks.interfaces[veth].PortID() == p.id
}

// hybridSpec returns nil for a port that gets no rules.
func (a *Agent) hybridSpec(p *port, h *hybridPort) *hybridfw.Port {
	if !hybridfw.Nameable(p.id) || p.network == nil && (!p.answered || !a.bridged(p)) {
		return nil
	}
	spec := &hybridfw.Port{ID: p.id, Port: p.wired.Port, Zone: h.zone, NoIPSets: a.settings.NoIPSets}
	if !spec.Filtered() {
		return spec
	}
	spec.Policy, spec.Sets = policy.OfGroups(p.wired.SecurityGroups), policy.Sets{}
	for _, id := range spec.Policy.Sets() {
		spec.Sets[id] = a.desired.addressSets[id]
	}
	return spec
}

func (a *Agent) compileHybridPort(p *port) {
	f := &a.hybrid
	h := f.port(p.id)
	wasWired, old := h.spec != nil && h.spec.Port != nil, h.rules
	f.respecify(h, a.hybridSpec(p, h))
	h.rules, f.stale = map[model.Family]hybridfw.PortRules{}, true
	if h.spec == nil {
		return
	}
	for _, family := range applier.Families() {
		h.rules[family] = h.spec.Compile(family)
		if wasWired && h.rules[family].Narrows(old[family]) {
			a.revoke(p)
			f.unreviewed.add(h)
		}
	}
}

// respecify gives a port a new spec, and follows the address sets that it uses.
func (f *hybridFirewall) respecify(h *hybridPort, spec *hybridfw.Port) {
	if h.spec != nil {
		f.setUsers.remove(h, slices.Collect(maps.Keys(h.spec.Sets))...)
		// Connections outlive a time in which the port is not tracked, and the rules may have changed meanwhile.
		h.marked = h.marked || h.tracked && !h.spec.Tracked()
	}
	if h.spec = spec; spec != nil {
		f.setUsers.add(h, slices.Collect(maps.Keys(spec.Sets))...)
	}
	if h.marked {
		f.unreviewed.add(h)
	}
}

func (f *hybridFirewall) remove(id model.PortID) {
	h := f.ports[id]
	if h == nil {
		return
	}
	f.respecify(h, nil)
	if h.zone != 0 {
		f.zones.released.add(h.zone)
	}
	if key := hybridfw.ChainKey(id); f.chains[key] == id {
		delete(f.chains, key)
	}
	delete(f.ports, id)
	f.stale = true
}

func (f *hybridFirewall) assemble() (rules map[model.Family]ruleset.Ruleset, filtering bool) {
	rules = map[model.Family]ruleset.Ruleset{}
	ids := slices.Sorted(maps.Keys(f.ports))
	for _, family := range applier.Families() {
		ports := make([]hybridfw.PortRules, len(ids))
		for i, id := range ids {
			h := f.ports[id]
			ports[i], filtering = h.rules[family], filtering || h.spec != nil && h.spec.Filtered()
		}
		rules[family] = hybridfw.Assemble(ports)
	}
	return rules, filtering
}

// compileIPSets returns the ipsets that rules name, and revokes the users of those that lose a member.
func (a *Agent) compileIPSets(old hybridfw.Sets) hybridfw.Sets {
	f, sets := &a.hybrid, hybridfw.Sets{}
	if a.settings.NoIPSets {
		return sets
	}
	for id, users := range f.setUsers {
		for _, family := range applier.Families() {
			name := hybridfw.SetName(id, family)
			members, known := old[name]
			if !known || a.dirty.addressSets.has(id) {
				members = hybridfw.SetMembers(a.desired.addressSets[id], family)
			}
			if len(members) > hybridfw.MaxSetMembers {
				a.log.Error("a group has more addresses than an ipset holds; the rest are not let in", "group", id, "addresses", len(members))
				members = members[:hybridfw.MaxSetMembers]
			}
			sets[name] = members
			if _, removed := hybridfw.DiffMembers(old[name], members); len(removed) == 0 {
				continue
			}
			for h := range users {
				if h.tracked {
					a.revoke(a.ports[h.spec.ID])
					f.unreviewed.add(h)
				}
			}
		}
	}
	return sets
}

// writeHybrid brings rules and ipsets into line with the plan.
func (a *Agent) writeHybrid(ctx context.Context) error {
	f := &a.hybrid
	if f.want == nil || f.have == f.want {
		return nil
	}
	if err := applier.Commit(ctx, f.have, f.want); err != nil {
		f.have = nil
		return fmt.Errorf("write the firewall: %w", err)
	}
	f.have = f.want
	return nil
}

// reviewHybrid brings connections into line with the rules that have been written.
func (a *Agent) reviewHybrid() error {
	f := &a.hybrid
	reviews := map[model.Zone]applier.Review{}
	for h := range f.unreviewed {
		if h.spec != nil && h.spec.Tracked() {
			reviews[h.zone] = h.review()
		}
	}
	for zone := range f.zones.released {
		reviews[zone] = nil
	}
	if err := applier.ReviewConnections(reviews); err != nil {
		return err
	}
	for _, h := range f.ports {
		if h.spec != nil && h.spec.Tracked() {
			h.tracked = true
		}
	}
	f.unreviewed = nil
	f.zones.recycle()
	return nil
}

func (h *hybridPort) review() applier.Review {
	evaluator := h.spec.Evaluator()
	h.marked = false
	return func(first policy.Packet) hybridfw.Mark {
		mark := evaluator.Mark(first)
		h.marked = h.marked || mark != 0
		return mark
	}
}

// previewHybrid stands in for writeHybrid.
func (a *Agent) previewHybrid() []model.Change {
	if a.hybrid.want == nil {
		return nil
	}
	return applier.Diff(a.hybrid.have, a.hybrid.want)
}
