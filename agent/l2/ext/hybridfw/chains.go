package hybridfw

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// Port is what a port's rules are compiled from.
type Port struct {
	ID model.PortID
	// Port is nil for a port that is plugged but not wired. Nothing then reaches or leaves its guest.
	Port *model.Port
	// Zone is needed if the port is filtered.
	Zone   model.Zone
	Policy policy.Port
	// Sets has the members of the address sets that Policy names.
	Sets policy.Sets
	// NoIPSets gives each member a rule of its own.
	NoIPSets bool
	// Hint is zero unless connections open in the fast path.
	Hint model.Hint
}

// Filtered reports whether the port has chains of its own.
func (p *Port) Filtered() bool { return p.Port != nil && p.Port.Filtered() }

// Tracked reports whether conntrack sees the port's connections, in Zone.
func (p *Port) Tracked() bool { return p.Filtered() && !p.Policy.Stateless }

// Inlines reports whether members of the set stand in the port's rules, rather than only in an ipset.
func (p *Port) Inlines(set model.AddressSetID) bool {
	return p.NoIPSets || slices.ContainsFunc(p.Sets[set], model.Member.ByMAC)
}

// A port's chains are named by a letter and its ChainKey. The stock agent has the first three.
var (
	rulesChain   = map[model.Direction]string{model.Ingress: "i", model.Egress: "o"}
	sourcesChain = "s"
	// These hold the rules for the members that are known by MAC: for the packets of the side that opens a
	// connection, and for the replies. The direction is that of the connection.
	membersChain = map[model.Direction]string{model.Ingress: "m", model.Egress: "M"}
	repliesChain = map[model.Direction]string{model.Ingress: "r", model.Egress: "R"}
)

// ChainKey returns the part of a port's ID that names its chains. Two filtered ports must not share it.
func ChainKey(id model.PortID) string { return string(id[:min(len(id), 10)]) }

func (p *Port) chainName(kind string) string { return chainPrefix + kind + ChainKey(p.ID) }

// In a port's chains, RETURN allows a packet: the chain of the port at its other end has yet to see it.
const (
	allow = "RETURN"
	drop  = "DROP"
)

// Purpose says what a rule is for that every port has.
type Purpose string

// The purposes of the fixed rules that a traced packet can be dropped by.
const (
	ForAntiSpoofing Purpose = "anti-spoofing"
	ForRogueDHCP    Purpose = "rogue DHCP servers"
)

// The ICMPv6 types that have fixed rules.
const (
	listenerQuery         = 130
	listenerReport        = 131
	routerAdvertisement   = 134
	neighborSolicitation  = 135
	neighborAdvertisement = 136
	listenerReportV2      = 143
)

// anyICMPType is the ICMP type that iptables takes for every type.
const anyICMPType = 255

var (
	everyone  = netip.MustParsePrefix("255.255.255.255/32")
	linkScope = netip.MustParsePrefix("ff02::/16")
	linkLocal = netip.MustParsePrefix("fe80::/64")
)

func fixed(m policy.Match, action policy.Action, purpose Purpose) chainRule {
	return chainRule{Rule: policy.Rule{Match: m, Action: action}, purpose: purpose}
}

func icmp6(kind uint8) policy.Match { return policy.Match{Protocol: model.ICMPv6, ICMPType: &kind} }

func dhcpRequest(family model.Family) policy.Match {
	client, server := &model.PortRange{Min: 68, Max: 68}, &model.PortRange{Min: 67, Max: 67}
	if family == model.IPv6 {
		client, server = &model.PortRange{Min: 546, Max: 546}, &model.PortRange{Min: 547, Max: 547}
	}
	return policy.Match{Protocol: model.UDP, Source: policy.Selector{Ports: client}, Destination: policy.Selector{Ports: server}}
}

// chains holds a filtered port's chains of one IP version by name.
type chains map[string][]chainRule

func (p *Port) chains(family model.Family) chains {
	c := chains{}
	sources := p.sources(family)
	if len(sources) > 0 {
		c[p.chainName(sourcesChain)] = append(sources, chainRule{purpose: ForAntiSpoofing})
	}
	in, out := p.groupRules(c, model.Ingress, family), p.groupRules(c, model.Egress, family)
	discovery, provided := p.fixedIngress(family)
	c[p.chainName(rulesChain[model.Ingress])] = append(discovery, p.stateful(c, model.Ingress, append(provided, in...))...)
	c[p.chainName(rulesChain[model.Egress])] = append(p.fixedEgress(family, len(sources) > 0), p.stateful(c, model.Egress, out)...)
	return c
}

// sources is empty if the port has addresses only of the other IP version. As under the stock agent, it may then send
// from any.
func (p *Port) sources(family model.Family) (rules []chainRule) {
	from := func(prefix netip.Prefix, mac model.MAC) {
		rule := fixed(policy.Match{Source: policy.Selector{Prefix: prefix}}, policy.Allow, "")
		rule.sourceMAC = mac
		rules = append(rules, rule)
	}
	for _, source := range p.Port.Sources() {
		if !family.Has(source.Prefix) {
			continue
		}
		from(source.Prefix, source.MAC)
		if family == model.IPv6 {
			from(single(source.MAC.LinkLocal()), source.MAC)
		}
	}
	if len(p.Port.IPs) == 0 {
		from(netip.Prefix{}, p.Port.MAC)
	}
	return rules
}

func (p *Port) fixedEgress(family model.Family, checkSources bool) (rules []chainRule) {
	// A guest needs these before it has an address.
	if family == model.IPv4 {
		discovery := dhcpRequest(family)
		discovery.Source.Prefix, discovery.Destination.Prefix = single(netip.IPv4Unspecified()), everyone
		rules = append(rules, fixed(discovery, policy.Allow, "DHCP"))
	} else {
		for _, kind := range []uint8{listenerReport, neighborSolicitation, listenerReportV2} {
			m := icmp6(kind)
			m.Source.Prefix, m.Destination.Prefix = single(netip.IPv6Unspecified()), linkScope
			rules = append(rules, fixed(m, policy.Allow, "duplicate address detection"))
		}
	}
	if checkSources {
		rules = append(rules, chainRule{jump: p.chainName(sourcesChain)})
	}
	if family == model.IPv6 {
		rules = append(rules, fixed(icmp6(routerAdvertisement), policy.Deny, "rogue router advertisements"),
			fixed(policy.Match{Protocol: model.ICMPv6}, policy.Allow, "ICMPv6"))
	}
	return append(rules, fixed(dhcpRequest(family), policy.Allow, "DHCP"), fixed(dhcpRequest(family).Reply(), policy.Deny, ForRogueDHCP))
}

// fixedIngress returns the rules that come before those on conntrack, and the ones that follow them.
func (p *Port) fixedIngress(family model.Family) (discovery, provided []chainRule) {
	var leased []netip.Prefix
	for _, ip := range p.Port.IPs {
		if family.Has(single(ip)) {
			leased = append(leased, single(ip))
		}
	}
	if family == model.IPv4 {
		leased = append(leased, everyone)
	} else {
		for _, kind := range []uint8{listenerQuery, neighborSolicitation, neighborAdvertisement} {
			discovery = append(discovery, fixed(icmp6(kind), policy.Allow, "neighbour discovery"))
		}
		if len(leased) > 0 {
			provided = append(provided, fixed(icmp6(routerAdvertisement), policy.Allow, "router advertisements"))
		}
		leased = append(leased, linkLocal)
	}
	for _, prefix := range leased {
		answer := dhcpRequest(family).Reply()
		answer.Destination.Prefix = prefix
		provided = append(provided, fixed(answer, policy.Allow, "DHCP"))
	}
	return discovery, provided
}

// stateful surrounds the rules for the first packets that travel in a direction with those for all other packets.
func (p *Port) stateful(c chains, direction model.Direction, first []chainRule) []chainRule {
	allowAll := policy.Rule{Action: policy.Allow}
	rules := []chainRule{{tracked: markRevoked.isSet()}}
	last := []chainRule{{tracked: "-m state --state INVALID"}, {jump: fallbackChain}}
	if members := p.chainName(membersChain[direction]); c[members] != nil {
		rules = append(rules, chainRule{tracked: markByMAC[direction].isSet() + " -m conntrack --ctstate ESTABLISHED --ctdir ORIGINAL", jump: members})
		last = []chainRule{{jump: members}, {Rule: allowAll}}
	}
	if replies := p.chainName(repliesChain[direction.Opposite()]); c[replies] != nil {
		rules = append(rules, chainRule{tracked: markByMAC[direction.Opposite()].isSet() + " -m conntrack --ctstate ESTABLISHED --ctdir REPLY", jump: replies})
	}
	return slices.Concat(rules, []chainRule{{Rule: allowAll, tracked: "-m state --state RELATED,ESTABLISHED"}}, p.hinted(), first, last)
}

// groupRules returns the policy's rules for one direction, as far as addresses decide them. What they allow to members
// that are known by MAC, it puts into chains of their own. The order does not matter, because all the rules allow.
func (p *Port) groupRules(c chains, direction model.Direction, family model.Family) (rules []chainRule) {
	var members, replies []chainRule
	for _, rule := range p.Policy.Rules(direction) {
		if rule.Family != family {
			continue
		}
		if family == model.IPv4 && rule.ICMPType != nil && *rule.ICMPType == anyICMPType {
			rule.ICMPType, rule.ICMPCode = nil, nil
		}
		set := rule.Remote(direction).Set
		if set == "" || !p.NoIPSets {
			rules = append(rules, chainRule{Rule: rule})
		}
		for _, member := range p.Sets[set] {
			if !family.Has(member.Prefix) || !member.ByMAC() && !p.NoIPSets {
				continue
			}
			one := chainRule{Rule: rule}
			remote := one.Remote(direction)
			remote.Set, remote.Prefix = "", member.Prefix
			if !member.ByMAC() {
				if itself := member.Prefix.IsSingleIP() && slices.Contains(p.Port.IPs, member.Prefix.Addr()); !itself {
					rules = append(rules, one)
				}
				continue
			}
			reply := one
			reply.Match = one.Reply()
			if direction == model.Ingress {
				one.sourceMAC, reply.destinationMAC = member.MAC, member.MAC
			} else {
				one.destinationMAC, reply.sourceMAC = member.MAC, member.MAC
			}
			members, replies = append(members, one), append(replies, reply)
		}
	}
	if len(members) > 0 {
		c[p.chainName(membersChain[direction])] = append(members, chainRule{})
		c[p.chainName(repliesChain[direction])] = append(replies, chainRule{})
	}
	return rules
}
