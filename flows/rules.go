package flows

import (
	"hash/fnv"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// A rule is compiled twice: for the packets of the side that opens a connection, and, in the opposite table with its
// ports reversed, for the replies. Conntrack only says which of the two a packet is. Permission is therefore never
// stored in a connection, and ends and returns with the flows.

// stage is the table that holds the rules for the packets that travel in one direction, and the table after it.
type stage struct {
	direction     model.Direction
	table, accept TableID
}

var (
	egressRules  = stage{model.Egress, tableEgressRules, tableEgressPassed}
	ingressRules = stage{model.Ingress, tableIngressRules, tableDeliver}
	ruleStages   = [...]stage{egressRules, ingressRules}
)

func (s stage) opposite() stage {
	if s == egressRules {
		return ingressRules
	}
	return egressRules
}

// withRemote narrows m to packets whose far end is the member.
func (s stage) withRemote(m match, remote model.Member) match {
	prefix, address := &m.src, &m.srcMAC
	if s == egressRules {
		prefix, address = &m.dst, &m.dstMAC
	}
	*prefix = remote.Prefix
	if remote.ByMAC() {
		*address = mac(remote.MAC)
	}
	return m
}

// Rules returns the flows of a port's security groups, which only ever allow. ids must cover the port's AddressSets.
func (b Integration) Rules(p Port, ids ConjunctionIDs) (flows []Flow) {
	if !b.Filters(p) {
		return nil
	}
	rules := policy.OfGroups(p.SecurityGroups)
	for _, s := range ruleStages {
		if rules.Stateless {
			flows = append(flows, b.reassembly(p, s)...)
		} else {
			flows = append(flows, flow(s.table, priorityRelated, match{state: ctRelated, port: p.OFPort}, resubmit(s.accept)))
		}
		for _, rule := range rules.Rules(s.direction) {
			// OpenFlow cannot match the ports of these. Without the ports, the rule would allow too much.
			if rule.Destination.Ports != nil && (rule.Protocol == model.DCCP || rule.Protocol == model.UDPLite) {
				continue
			}
			remote := *rule.Remote(s.direction)
			for _, ports := range portMasks(rule.Destination.Ports) {
				original := match{
					port: p.OFPort, ether: ipTypeOf(rule.Family), protocol: rule.Protocol,
					dstPort: ports, icmpType: rule.ICMPType, icmpCode: rule.ICMPCode,
				}
				if !rules.Stateless {
					original.state = ctOriginal
					for _, reply := range b.repliesTo(original) {
						flows = append(flows, s.opposite().allow(reply, remote, ids))
					}
				}
				flows = append(flows, s.allow(original, remote, ids))
			}
		}
	}
	return b.withTwins(flows)
}

// repliesTo returns the matches for the replies to the packets of original.
//
// The kernel's conntrack hands on a fragmented packet whole. That of the userspace datapath hands on the fragments,
// which show no ports and, in IPv6, no protocol either. There the connection is asked for both, which would keep the
// kernel's flows from being offloaded. Only the first fragment is told the port; without it the others are useless.
func (b Integration) repliesTo(original match) []match {
	reply := match{state: ctReply, port: original.port, ether: original.ether}
	if !b.Userspace {
		reply.protocol, reply.srcPort = original.protocol, original.dstPort
		return []match{reply}
	}
	reply.firstProtocol = original.protocol
	if original.dstPort == (masked{}) {
		return []match{reply}
	}
	later := reply
	reply.firstPort, later.fragment = original.dstPort, laterFragment
	return []match{reply, later}
}

// reassembly returns the flows that lend conntrack to a stateless port's fragments, which show its rules no ports.
func (b Integration) reassembly(p Port, s stage) (flows []Flow) {
	if b.Userspace {
		return nil
	}
	for _, ip := range ipTypes {
		m := match{state: ctUntracked, port: p.OFPort, ether: ip, fragment: anyFragment}
		flows = append(flows, flow(s.table, priorityReassembly, m, track(s.table)))
	}
	return flows
}

func (s stage) allow(m match, remote policy.Selector, ids ConjunctionIDs) Flow {
	if remote.Set != "" {
		return flow(s.table, priorityConjunction, m, conjunction(ids[remote.Set], ruleClause))
	}
	return flow(s.table, priorityRule, s.withRemote(m, model.Member{Prefix: remote.Prefix}), resubmit(s.accept))
}

// portMasks covers a range with the fewest aligned blocks.
func portMasks(ports *model.PortRange) (masks []masked) {
	for _, block := range policy.PortBlocks(ports) {
		masks = append(masks, masked{block.First, block.Mask()})
	}
	return masks
}

// AddressSets returns the sets that a port's flows refer to, sorted.
func (b Integration) AddressSets(p Port) []model.AddressSetID {
	if !b.Filters(p) {
		return nil
	}
	return policy.OfGroups(p.SecurityGroups).Sets()
}

// AddressSet returns the flows of a set's members. They name no port or network, so all rules share them.
func (b Integration) AddressSet(id ConjunctionID, members []model.Member) []Flow {
	var flows []Flow
	isMember := conjunction(id, memberClause)
	for _, s := range ruleStages {
		flows = append(flows, flow(s.table, priorityConjunction, match{conjunction: id}, resubmit(s.accept)))
	}
	for _, member := range members {
		if !member.Prefix.IsValid() {
			continue
		}
		ip := ipTypeOf(model.FamilyOf(member.Prefix.Addr()))
		for _, s := range ruleStages {
			flows = append(flows, flow(s.table, priorityConjunction, s.withRemote(match{ether: ip}, member), isMember))
		}
		// A port that has no route to the address which such a member has used sends its replies to a router's MAC.
		if member.ByMAC() {
			flows = append(flows,
				flow(tableDeliver, priorityCommitOpener, match{state: ctNew, srcMAC: mac(member.MAC), ether: ip}, commitOpener(member.MAC), outputToPort()),
				flow(tableEgressRules, priorityConjunction, match{state: ctReply, opener: member.MAC, ether: ip}, isMember),
			)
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
