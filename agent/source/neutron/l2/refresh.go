package l2

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// refresh looks for changes that the server has not announced. Unlike a resync it does not report every port.
func (s *Source) refresh(ctx context.Context, routine bool) {
	witnesses, large := s.view.largeGroups()
	for q := range s.view.answered {
		onlyAName := q.Kind == cache.NetworkQuery && !s.view.dhcp
		if (large[q] == nil || witnesses == nil) && (routine || !onlyAName) {
			s.view.refetch(q, "")
		}
	}
	if routine {
		s.view.refetchFirewalls(false)
	}
	if witnesses != nil {
		s.checkMembers(ctx, witnesses, large)
	}
	if s.node.DistributedRouting {
		s.dvr.fetches.Add(s.node.Host)
	}
	// The server passes each of the following calls on to every node, so they are kept rare.
	if routine && s.node.Tunnels.L2Population {
		s.refreshOneNetwork()
	} else if routine {
		for _, kind := range s.node.Tunnels.Types {
			s.tunnelSyncs.Add(kind)
		}
	}
}

// refreshOneNetwork asks for the forwarding entries of the network whose turn it is. A stale entry permits nothing.
func (s *Source) refreshOneNetwork() {
	var (
		oldest *fdb
		asker  model.PortID
	)
	for id, p := range s.view.plugged {
		f := s.fdbOf(p)
		if f != nil && s.reports.states[id] == model.PortUp && p.source.Active && p.source.Host == s.node.Host &&
			(oldest == nil || f.refreshed < oldest.refreshed) {
			oldest, asker = f, id
		}
	}
	if oldest != nil {
		oldest.stale, oldest.refreshed = true, s.cache.Tick()
		s.reports.backlog.Add(asker)
	}
}

// smallGroup is how many members a pull returns in about the time of the cheapest security_group_info_for_devices.
const smallGroup = 100

// largeGroups returns the large remote groups, each with the families that rules name it in, and the ports through
// which they are cheaper to check than to pull. A pull costs the server time for each member, and the check for the
// square of the port's rules.
func (v *view) largeGroups() (witnesses []model.PortID, large map[cache.Query]map[model.Family]bool) {
	large = map[cache.Query]map[model.Family]bool{}
	type use struct {
		group  cache.Query
		family model.Family
	}
	covered := map[use]bool{}
	for id, p := range v.plugged {
		if p.sent == nil {
			continue
		}
		var rules []*cache.Rule
		for _, group := range p.sent.Groups {
			rules = slices.AppendSeq(rules, maps.Values(v.cache.Rules.In(cache.GroupQuery.For(string(group)))))
		}
		witness := false
		for _, r := range rules {
			families, members := large[r.Remote], len(v.cache.Ports.In(r.Remote))
			if members > smallGroup && !families[r.Family] {
				put(&families, r.Family, true)
				large[r.Remote] = families
			}
			// A family that is left without a witness has its group pulled.
			if key := (use{r.Remote, r.Family}); members > max(smallGroup, len(rules)*len(rules)) && !covered[key] {
				covered[key], witness = true, true
			}
		}
		if witness {
			witnesses = append(witnesses, id)
		}
	}
	return witnesses, large
}

// checkMembers pulls those of the groups whose addresses the server does not confirm, for whatever reason.
func (s *Source) checkMembers(ctx context.Context, witnesses []model.PortID, groups map[cache.Query]map[model.Family]bool) {
	var reply struct {
		// Members has each group's addresses by ethertype. An address pair comes with its MAC.
		Members map[string]map[string][][2]string `json:"sg_member_ips"`
	}
	s.inBackground(ctx, func() error {
		return s.Call(ctx, oslo.Request{
			Topic: rpc.PluginTopic, Method: "security_group_info_for_devices", Version: "1.3",
			Args: map[string]any{"devices": witnesses, "call_version": "1.3"},
		}, &reply)
	}, func(err error) {
		for q, families := range groups {
			for family := range families {
				listed := reply.Members[q.ID][fmt.Sprintf("IPv%d", family)]
				if err != nil || listed == nil || !sameAddresses(listed, s.cache.Ports.In(q), family) {
					s.view.refetch(q, "")
				}
			}
		}
	})
}

func sameAddresses(listed [][2]string, members map[string]*cache.Port, family model.Family) bool {
	theirs, ours := map[model.AddressPair]bool{}, map[model.AddressPair]bool{}
	for _, entry := range listed {
		// What cannot be read comes out as zero, and then differs.
		prefix, _ := rpc.ParsePrefix(entry[0])
		mac, _ := rpc.ParseMAC(entry[1])
		theirs[model.AddressPair{MAC: mac, Prefix: prefix}] = true
	}
	for _, member := range members {
		for i, source := range member.Sources() {
			if i < len(member.IPs) {
				source.MAC = model.MAC{}
			}
			if model.FamilyOf(source.Prefix.Addr()) == family {
				ours[source] = true
			}
		}
	}
	return maps.Equal(theirs, ours)
}
