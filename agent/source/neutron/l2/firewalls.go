package l2

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/fwaas"
	"shunt/agent/source/neutron/rpc"
)

// firewallState follows the firewall groups of the plugged VM ports, and what the plugin is yet to hear of them.
//
// The plugin casts a change before it has committed it, so a fetch may still return what was before. A cast is therefore
// believed at once, and no fetch overrules it until its status has been reported, a call which waits for the commit. The
// group is then fetched, in case the commit has failed or two casts have overtaken each other.
type firewallState struct {
	// fetches has the ports whose groups are to be fetched, and reports the groups of owed.
	fetches *rpc.Backlog[model.PortID]
	reports *rpc.Backlog[model.FirewallGroupID]
	owed    map[model.FirewallGroupID]*owedStatus
	// casts grows when a cast comes, and when its status has been reported.
	casts     int
	fetching  int
	reporting bool
}

// owedStatus is a group's status, which is reported once the agent has applied its ports.
type owedStatus struct {
	group *fwaas.Group
	ports []model.PortID
	cast  bool
}

// membership is what is known of a plugged port's firewall group.
type membership struct {
	// group is nil for a port that has none.
	group        *model.FirewallGroup
	asked, known bool
	// missed says that a cast may have been lost since the group was last fetched.
	missed bool
	// askedAt is the port's revision when its group was last asked for.
	askedAt int64
	// changed says that the port has to be composed again.
	changed bool
	// sent is the revision of the agent's last answer for the port, and applied the one by which it has last reported it.
	sent, applied uint64
}

const parallelFirewallFetches = 4

var errOvertaken = errors.New("a cast may be newer than the reply")

func newFirewalls() firewallState {
	return firewallState{
		fetches: rpc.NewBacklog[model.PortID](), reports: rpc.NewBacklog[model.FirewallGroupID](), owed: map[model.FirewallGroupID]*owedStatus{},
	}
}

// addFirewall asks again at each revision of the port, since the plugin does not announce that it has put one which is
// not active into its project's default group.
func (c *composition) addFirewall() {
	id := c.port.ID
	m := &c.plugged[id].firewall
	if revision := c.cache.Ports.Revision(string(id)); !m.asked || m.askedAt != revision {
		m.asked, m.askedAt = true, revision
		c.firewalls.fetches.Add(id)
	}
	for _, owed := range c.firewalls.owed {
		if !m.known && owed.cast && slices.Contains(owed.group.Ports, id) {
			m.group, m.known, owed.ports = owed.group.FirewallGroup, true, append(owed.ports, id)
		}
	}
	c.incomplete = c.incomplete || !m.known && c.node.FirewallGroups == model.OVSGroupDriver
	c.port.AttachFirewall(m.group, c.node)
}

// refetchFirewalls looks for the changes that the plugin never announces, or that the agent has missed.
func (v *view) refetchFirewalls(afterOutage bool) {
	for id, p := range v.plugged {
		if p.firewall.asked {
			v.firewalls.fetches.Add(id)
			p.firewall.missed = p.firewall.missed || afterOutage
		}
	}
}

func (v *view) setFirewall(p *pluggedPort, group *model.FirewallGroup) {
	p.firewall.group, p.firewall.known, p.firewall.changed, v.replugged = group, true, true, true
}

// takeGroup gives a group to its plugged VM ports, and returns them, and those that have had it and are not listed.
func (v *view) takeGroup(g *fwaas.Group) (members, former []model.PortID) {
	for _, id := range g.Ports {
		if p := v.plugged[id]; p != nil && p.firewall.asked {
			v.setFirewall(p, g.FirewallGroup)
			members = append(members, id)
		}
	}
	for id, p := range v.plugged {
		if had := p.firewall.group; had != nil && had != g.FirewallGroup && had.ID == g.ID {
			former = append(former, id)
		}
	}
	return members, former
}

func (v *view) owe(g *fwaas.Group, ports []model.PortID, cast bool) {
	owed := &owedStatus{g, ports, cast}
	if earlier := v.firewalls.owed[g.ID]; earlier != nil {
		owed.ports = slices.Compact(slices.Sorted(slices.Values(slices.Concat(ports, earlier.ports))))
	}
	v.firewalls.owed[g.ID] = owed
}

func statusOf(g *fwaas.Group) model.FirewallStatus {
	if g.AdminUp && (len(g.Ports) == 0 || g.WithoutPolicy) {
		return model.FirewallInactive
	}
	return g.Status()
}

// groupCast takes in a cast, which every node gets.
func (v *view) groupCast(g *fwaas.Group) {
	members, former := v.takeGroup(g)
	for _, id := range former {
		if slices.Contains(g.Removed, id) {
			v.setFirewall(v.plugged[id], nil)
		} else {
			v.firewalls.fetches.Add(id)
		}
	}
	ports := slices.Concat(members, former)
	answers := v.answersFor(g, ports)
	if answers || len(ports) > 0 {
		v.firewalls.casts++
	}
	if answers || v.firewalls.owed[g.ID] != nil {
		v.owe(g, ports, true)
	} else if len(members) > 0 {
		// No report tells this node of the commit, so it checks after a pause.
		v.firewalls.fetches.Finish(members[0], errOvertaken)
	}
}

// answersFor reports whether this node ends the pending state in which a cast leaves a group. It does if the cast names a
// port that is plugged or bound here, or only ports that no agent has. One that names none is about all of the group's.
func (v *view) answersFor(g *fwaas.Group, plugged []model.PortID) bool {
	orphaned := true
	for id, port := range g.Details {
		if port.Host == v.host || slices.Contains(plugged, id) {
			return true
		}
		orphaned = orphaned && port.Host == "" && !strings.HasPrefix(port.Owner, "network:")
	}
	return orphaned && len(g.Details)+len(plugged) > 0
}

// groupFetched takes in a port's group, which is nil if it has none. casts is the count from before the call.
func (v *view) groupFetched(id model.PortID, g *fwaas.Group, casts int) error {
	p, f := v.plugged[id], &v.firewalls
	awaitsReport := func(group *model.FirewallGroup) bool {
		return group != nil && f.owed[group.ID] != nil && f.owed[group.ID].cast
	}
	switch {
	case p == nil:
		return nil
	case casts != f.casts || awaitsReport(p.firewall.group) || g != nil && awaitsReport(g.FirewallGroup):
		// No cast lists a port that is not known, and it must not wait for the ports that one does.
		if !p.firewall.known {
			v.setFirewall(p, cmp.Or(g, &fwaas.Group{}).FirewallGroup)
			p.firewall.missed = true
		}
		return errOvertaken
	case g == nil:
		v.setFirewall(p, nil)
		return nil
	}
	// A pending state is another agent's to end, unless it has brought this node something new.
	ours := g.Recorded != fwaas.PendingCreate && g.Recorded != fwaas.PendingUpdate || slices.ContainsFunc(g.Ports, func(id model.PortID) bool {
		member := v.plugged[id]
		return member != nil && member.firewall.asked && (member.firewall.missed || !reflect.DeepEqual(member.firewall.group, g.FirewallGroup))
	})
	p.firewall.missed = false
	v.setFirewall(p, g.FirewallGroup)
	members, former := v.takeGroup(g)
	for _, other := range former {
		f.fetches.Add(other)
	}
	// Only the agent that has reported an error knows when it is over.
	if ours && g.Recorded != statusOf(g) && g.Recorded != model.FirewallError || f.owed[g.ID] != nil {
		v.owe(g, members, false)
	}
	return nil
}

// inForce reports whether the agent carries no traffic for a port by anything but its current group.
func (v *view) inForce(id model.PortID) bool {
	p := v.plugged[id]
	return p == nil || p.sent == nil || !p.firewall.changed && p.firewall.applied >= p.firewall.sent
}

// firewallEndpoint listens on the fanout alone. The topic's other queues are the L3 agent's too.
func (s *Source) firewallEndpoint() oslo.Endpoint {
	take := oslo.Handle(func(ctx context.Context, cast fwaas.Cast) error {
		if cast.Group.FirewallGroup == nil {
			return errors.New("firewall_group is missing")
		}
		s.post(ctx, func() { s.view.groupCast(&cast.Group) })
		return nil
	})
	// The plugin deletes only a group that has no ports.
	return oslo.Endpoint{Topic: fwaas.AgentTopic, Version: "1.0", Methods: map[string]oslo.Method{
		fwaas.CreateMethod: take, fwaas.UpdateMethod: take, fwaas.DeleteMethod: rpc.Ignore,
	}}
}

func (s *Source) startFirewallFetches(ctx context.Context) {
	f := &s.view.firewalls
	for f.fetching < parallelFirewallFetches {
		ids := f.fetches.Take(1)
		if ids == nil {
			return
		}
		id, casts := ids[0], f.casts
		if s.view.plugged[id] == nil {
			f.fetches.Drop(id)
			continue
		}
		f.fetching++
		var group *fwaas.Group
		s.inBackground(ctx, func() (err error) {
			group, err = fetchFirewall(ctx, fwaas.Plugin{Client: s.Client, Host: s.node.Host}, id)
			return err
		}, func(err error) {
			f.fetching--
			if err == nil {
				err = s.view.groupFetched(id, group, casts)
			}
			f.fetches.Finish(id, err)
		})
	}
}

// fetchFirewall returns nil for a port without a group. The plugin of 2026.1 cannot answer for one whose group lacks a
// policy, but it can list all groups.
func fetchFirewall(ctx context.Context, plugin fwaas.Plugin, port model.PortID) (*fwaas.Group, error) {
	group, err := plugin.GroupOf(ctx, port)
	if failure, ok := errors.AsType[*oslo.RemoteError](err); !ok || !strings.HasPrefix(failure.Class, "FirewallPolicyNotFound") {
		return group, err
	}
	groups, listErr := plugin.Groups(ctx)
	if i := slices.IndexFunc(groups, func(g fwaas.Group) bool { return slices.Contains(g.Ports, port) }); i >= 0 {
		return &groups[i], nil
	}
	return nil, errors.Join(err, listErr)
}

// startFirewallReport makes one call at a time, which keeps the order. Until every port has been answered, the node runs
// on an earlier agent's flows.
func (s *Source) startFirewallReport(ctx context.Context) {
	f := &s.view.firewalls
	if f.reporting || s.syncedAt.IsZero() {
		return
	}
	for id, owed := range f.owed {
		if slices.ContainsFunc(owed.ports, func(port model.PortID) bool { return !s.view.inForce(port) }) {
			f.reports.Drop(id)
		} else {
			f.reports.Add(id)
		}
	}
	for _, id := range f.reports.Take(1) {
		owed := f.owed[id]
		f.reporting = true
		s.inBackground(ctx, func() error {
			return fwaas.Plugin{Client: s.Client, Host: s.node.Host}.SetStatus(ctx, id, statusOf(owed.group))
		}, func(err error) {
			f.reporting = false
			f.reports.Finish(id, err)
			if err == nil && f.owed[id] == owed {
				s.view.statusReported(id)
			}
		})
	}
}

// statusReported checks a cast against what the plugin has committed. One port's group tells of all its others.
func (v *view) statusReported(id model.FirewallGroupID) {
	f := &v.firewalls
	owed := f.owed[id]
	delete(f.owed, id)
	if !owed.cast {
		return
	}
	f.casts++
	witness := false
	for _, port := range owed.ports {
		if p := v.plugged[port]; p != nil && (p.firewall.group == nil || !witness) {
			f.fetches.Add(port)
			witness = witness || p.firewall.group != nil
		}
	}
}
