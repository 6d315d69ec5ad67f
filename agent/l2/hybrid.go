package l2

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/host"
	"shunt/agent/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// hybridFirewall is the state of the iptables_hybrid firewall. Under any other it stays empty.
type hybridFirewall struct {
	ports map[model.PortID]*hybridPort
	// chains says which port has each iptables.ChainKey.
	chains   map[string]model.PortID
	setUsers index[model.AddressSetID, *hybridPort]
	zones    zonePool

	// have is what the node holds. It is nil before the first survey and after a failed write.
	have, want *host.Firewall
	// surveyed is the result of the last survey, and surveyDue asks for another.
	surveyed  *host.Firewall
	surveyDue bool
	// stale says that a port's rules are not yet as want has them.
	stale bool
	// unreviewed has the ports whose connections may not match their rules.
	unreviewed set[*hybridPort]
}

// hybridPort is a plugged port, as the hybrid firewall knows it.
type hybridPort struct {
	zone model.Zone
	// rules are compiled from spec. reviewed is the spec that the port's connections were last known to match.
	spec, reviewed *iptables.HybridPort
	rules          map[model.Family]iptables.PortRules
	// hasRevoked says that some of the port's connections may be marked as revoked, or should be.
	hasRevoked bool
}

// conntrackZone returns the zone in which the firewall tracks a wired port's connections, or zero.
func (a *Agent) conntrackZone(p *port) model.Zone {
	if a.settings.Firewall == model.OVSFirewall {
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
	found, err := host.ReadFirewall(ctx, !a.settings.NoIPSets, f.surveyed)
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
	case f.surveyed == nil:
		f.ports, f.chains = map[model.PortID]*hybridPort{}, map[string]model.PortID{}
		f.zones.inherit(iptables.Zones(found.Rules[model.IPv4]))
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
	f.have, f.surveyed, f.surveyDue = found, found, false
	return nil
}

// admitHybrid reserves what a port needs to be filtered, or says why it must not be wired.
func (a *Agent) admitHybrid(p *port) (err error) {
	f := &a.hybrid
	if a.settings.Firewall != model.HybridFirewall || !p.answer.Filtered() {
		return nil
	}
	if !iptables.Nameable(p.id) {
		return errors.New("the iptables_hybrid firewall needs a port ID that begins with letters, digits, dots, hyphens and underscores")
	}
	key := iptables.ChainKey(p.id)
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
		f.ports[id] = &hybridPort{zone: f.zones.claim(id), hasRevoked: f.want == nil}
	}
	return f.ports[id]
}

// compileHybrid compiles the dirty ports and address sets, after the ports have been placed.
func (a *Agent) compileHybrid() {
	f := &a.hybrid
	if a.settings.Firewall != model.HybridFirewall || !f.stale && len(a.dirty.ports)+len(a.dirty.addressSets) == 0 {
		return
	}
	want := &host.Firewall{Sets: iptables.Sets{}}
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
			if a.settings.NoIPSets {
				a.compileHybridPort(a.ports[h.spec.ID])
			} else {
				f.respecify(h, a.hybridSpec(a.ports[h.spec.ID], h))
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

// mayBeBridged is true of a trunk's ports too: the parent's veth is in the trunk's bridge.
func (p *port) mayBeBridged() bool {
	return p.device.Name == p.id.SwitchVeth() || isTrunkPatch(p.device)
}

// hybridSpec returns nil for a port that gets no rules.
func (a *Agent) hybridSpec(p *port, h *hybridPort) *iptables.HybridPort {
	if !iptables.Nameable(p.id) || p.network == nil && (!p.answered || !p.mayBeBridged()) {
		return nil
	}
	spec := &iptables.HybridPort{ID: p.id, Port: p.wired.Port, Zone: h.zone, NoIPSets: a.settings.NoIPSets}
	if !spec.Filtered() {
		return spec
	}
	spec.Groups, spec.Sets = p.wired.SecurityGroups, map[model.AddressSetID][]netip.Prefix{}
	for _, group := range spec.Groups {
		for _, rule := range group.Rules {
			if rule.RemoteSet != "" {
				spec.Sets[rule.RemoteSet] = a.desired.addressSets[rule.RemoteSet]
			}
		}
	}
	return spec
}

func (a *Agent) compileHybridPort(p *port) {
	f := &a.hybrid
	h := f.port(p.id)
	wasWired, old := h.spec != nil && h.spec.Port != nil, h.rules
	f.respecify(h, a.hybridSpec(p, h))
	h.rules, f.stale = map[model.Family]iptables.PortRules{}, true
	if h.spec == nil {
		return
	}
	if !wasWired && h.spec.Filtered() && !p.mayBeBridged() {
		a.log.Warn("a port is not plugged through a Linux bridge, so the iptables_hybrid firewall does not see its packets",
			"port", p.id, "device", p.device.Name)
	}
	for _, family := range host.FirewallFamilies() {
		h.rules[family] = h.spec.Compile(family)
		if wasWired && h.rules[family].Narrows(old[family]) {
			a.revoke(p)
			f.unreviewed.add(h)
		}
	}
}

// respecify gives a port a new spec, and follows the address sets that it uses.
func (f *hybridFirewall) respecify(h *hybridPort, spec *iptables.HybridPort) {
	if h.spec != nil {
		f.setUsers.remove(h, slices.Collect(maps.Keys(h.spec.Sets))...)
		// Connections outlive a time in which the port is not tracked, and the rules may have changed meanwhile.
		h.hasRevoked = h.hasRevoked || h.reviewed != nil && !h.spec.Tracked()
	}
	if h.spec = spec; spec != nil {
		f.setUsers.add(h, slices.Collect(maps.Keys(spec.Sets))...)
	}
	if h.hasRevoked {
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
	if key := iptables.ChainKey(id); f.chains[key] == id {
		delete(f.chains, key)
	}
	delete(f.ports, id)
	f.stale = true
}

func (f *hybridFirewall) assemble() (rules map[model.Family]ruleset.Ruleset, filtering bool) {
	rules = map[model.Family]ruleset.Ruleset{}
	ids := slices.Sorted(maps.Keys(f.ports))
	for _, family := range host.FirewallFamilies() {
		ports := make([]iptables.PortRules, len(ids))
		for i, id := range ids {
			h := f.ports[id]
			ports[i], filtering = h.rules[family], filtering || h.spec != nil && h.spec.Filtered()
		}
		rules[family] = iptables.Assemble(ports)
	}
	return rules, filtering
}

// compileIPSets returns the ipsets that rules name, and revokes the users of those that lose a member.
func (a *Agent) compileIPSets(old iptables.Sets) iptables.Sets {
	f, sets := &a.hybrid, iptables.Sets{}
	if a.settings.NoIPSets {
		return sets
	}
	for id, users := range f.setUsers {
		for _, family := range host.FirewallFamilies() {
			name := iptables.SetName(id, family)
			members, known := old[name]
			if !known || a.dirty.addressSets.has(id) {
				members = iptables.SetMembers(a.desired.addressSets[id], family)
			}
			if len(members) > iptables.MaxSetMembers {
				a.log.Error("a group has more addresses than an ipset holds; the rest are not let in", "group", id, "addresses", len(members))
				members = members[:iptables.MaxSetMembers]
			}
			sets[name] = members
			if _, removed := iptables.DiffMembers(old[name], members); len(removed) == 0 {
				continue
			}
			for h := range users {
				if h.reviewed != nil {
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
	if err := host.WriteFirewall(ctx, f.have, f.want); err != nil {
		f.have = nil
		return fmt.Errorf("write the firewall: %w", err)
	}
	f.have = f.want
	return nil
}

// reviewHybrid brings connections into line with the rules that have been written.
func (a *Agent) reviewHybrid() error {
	f := &a.hybrid
	reviews := map[model.Zone]host.Review{}
	for h := range f.unreviewed {
		if h.spec != nil && h.spec.Tracked() {
			reviews[h.zone] = h.review()
		}
	}
	for zone := range f.zones.released {
		reviews[zone] = nil
	}
	if err := host.ReviewConnections(reviews); err != nil {
		return err
	}
	for _, h := range f.ports {
		if h.spec != nil && h.spec.Tracked() {
			h.reviewed = h.spec
		}
	}
	f.unreviewed = nil
	f.zones.recycle()
	return nil
}

func (h *hybridPort) review() host.Review {
	now := h.spec.Judge()
	var before *iptables.Judge
	if h.reviewed != nil {
		before = new(h.reviewed.Judge())
	}
	h.hasRevoked = false
	return func(opening iptables.Opening, marked bool) bool {
		revoked := now.Revoked(opening, marked, before)
		h.hasRevoked = h.hasRevoked || revoked
		return revoked
	}
}

// previewHybrid stands in for writeHybrid.
func (a *Agent) previewHybrid() []model.Change {
	if a.hybrid.want == nil {
		return nil
	}
	return a.hybrid.have.Changes(a.hybrid.want)
}
