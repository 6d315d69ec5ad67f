package flows

import (
	"hash/fnv"
	"math/bits"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// A rule is compiled twice: for the packets of the side that opens a connection, and, in the opposite table with its
// ports reversed, for the replies. Conntrack only says which of the two a packet is. Permission is therefore never
// stored in a connection, and ends and returns with the flows.

// The priorities of the rule tables. A flow cannot hold both a conjunction and other actions, so they are kept apart.
const (
	priorityRule        = 75
	priorityConjunction = 70
	priorityRelated     = 60
)

// side is one of the two rule tables.
type side struct {
	table  TableID
	accept TableID
}

var (
	leaving  = side{tableEgressRules, tableEgressPassed}
	arriving = side{tableIngressRules, tableDeliver}
)

// withRemote narrows m to packets whose far end is in prefix.
func (s side) withRemote(m match, prefix netip.Prefix) match {
	if s == leaving {
		m.dst = prefix
	} else {
		m.src = prefix
	}
	return m
}

func ruleFlows(p Port, ids ConjunctionIDs) []Flow {
	var flows []Flow
	stateless := p.stateless()
	if !stateless {
		for _, s := range []side{leaving, arriving} {
			flows = append(flows, flow(s.table, priorityRelated, match{state: ctRelated, port: p.OFPort}, resubmit(s.accept)))
		}
	}
	for _, group := range p.SecurityGroups {
		for _, rule := range group.Rules {
			if !expressible(rule) {
				continue
			}
			opening, answering := arriving, leaving
			if rule.Direction == model.Egress {
				opening, answering = leaving, arriving
			}
			for _, ports := range portMasks(rule.Ports) {
				base := match{port: p.OFPort, ether: ipTypeOf(rule.Family), protocol: rule.Protocol}
				original := base
				original.dstPort, original.icmpType, original.icmpCode = ports, rule.ICMPType, rule.ICMPCode
				if !stateless {
					reply := base
					original.state, reply.state, reply.srcPort = ctOriginal, ctReply, ports
					flows = append(flows, answering.allow(reply, rule, ids))
				}
				flows = append(flows, opening.allow(original, rule, ids))
			}
		}
	}
	return flows
}

func (s side) allow(m match, rule model.Rule, ids ConjunctionIDs) Flow {
	if rule.RemoteSet != "" {
		return flow(s.table, priorityConjunction, m, conjunction(ids[rule.RemoteSet], ruleClause))
	}
	return flow(s.table, priorityRule, s.withRemote(m, rule.RemotePrefix), resubmit(s.accept))
}

// expressible reports whether flows can say what a rule says. One that they cannot allows nothing: dropping a part of
// it would allow too much, and OVS would refuse the whole bundle over it.
func expressible(r model.Rule) bool {
	icmp := r.Family == model.IPv4 && r.Protocol == model.ICMP || r.Family == model.IPv6 && r.Protocol == model.ICMPv6
	transport := r.Protocol == model.TCP || r.Protocol == model.UDP || r.Protocol == model.SCTP
	switch {
	case r.Direction != model.Ingress && r.Direction != model.Egress,
		r.Family != model.IPv4 && r.Family != model.IPv6,
		r.Ports != nil && !transport,
		(r.ICMPType != nil || r.ICMPCode != nil) && !icmp:
		return false
	case r.RemotePrefix == netip.Prefix{}:
		return true
	default:
		return r.RemoteSet == "" && r.RemotePrefix.IsValid() && model.FamilyOf(r.RemotePrefix.Addr()) == r.Family
	}
}

// portMasks covers a range with the fewest aligned blocks.
func portMasks(ports *model.PortRange) []masked {
	if ports == nil {
		return []masked{{}}
	}
	var masks []masked
	for low, end := uint32(ports.Min), uint32(ports.Max)+1; low < end; {
		size := uint32(1) << min(bits.TrailingZeros32(low), bits.Len32(end-low)-1)
		masks = append(masks, masked{uint16(low), ^uint16(size - 1)})
		low += size
	}
	return masks
}

// AddressSets returns the sets that a port's flows refer to, sorted.
func (b Integration) AddressSets(p Port) []model.AddressSetID {
	if !b.filters(p) {
		return nil
	}
	var sets []model.AddressSetID
	for _, group := range p.SecurityGroups {
		for _, rule := range group.Rules {
			if rule.RemoteSet != "" {
				sets = append(sets, rule.RemoteSet)
			}
		}
	}
	slices.Sort(sets)
	return slices.Compact(sets)
}

// AddressSet returns the flows of a set's members. They name no port or network, so all rules share them.
func (b Integration) AddressSet(id ConjunctionID, members []netip.Prefix) []Flow {
	var flows []Flow
	for _, s := range []side{leaving, arriving} {
		flows = append(flows, flow(s.table, priorityConjunction, match{conjunction: id}, resubmit(s.accept)))
		for _, member := range members {
			if member.IsValid() {
				m := s.withRemote(match{ether: ipTypeOf(model.FamilyOf(member.Addr()))}, member)
				flows = append(flows, flow(s.table, priorityConjunction, m, conjunction(id, memberClause)))
			}
		}
	}
	return flows
}

// ConjunctionID ties the flows of an address set's members to those of the rules that refer to it. It is never zero.
type ConjunctionID uint32

// ConjunctionIDs gives each address set in use its own id.
type ConjunctionIDs map[model.AddressSetID]ConjunctionID

// NewConjunctionIDs derives ids from the sets' names, so that they survive a restart. Of two names with one hash, the
// later in sort order takes the next free id.
func NewConjunctionIDs(sets []model.AddressSetID) ConjunctionIDs {
	ids := make(ConjunctionIDs, len(sets))
	taken := map[ConjunctionID]bool{0: true}
	for _, set := range slices.Sorted(slices.Values(sets)) {
		hash := fnv.New32a()
		hash.Write([]byte(set))
		id := ConjunctionID(hash.Sum32())
		for taken[id] {
			id++
		}
		ids[set], taken[id] = id, true
	}
	return ids
}
