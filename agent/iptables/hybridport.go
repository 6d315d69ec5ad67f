package iptables

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// HybridPort is what a port's rules are compiled from.
type HybridPort struct {
	ID model.PortID
	// Port is nil for a port that is plugged but not wired. Nothing then reaches or leaves its guest.
	Port *model.Port
	// Zone is needed if the port is filtered.
	Zone   model.Zone
	Groups []*model.SecurityGroup
	// Sets has the members of the address sets that Groups refer to.
	Sets map[model.AddressSetID][]netip.Prefix
	// NoIPSets gives each member a rule of its own.
	NoIPSets bool
}

// Filtered reports whether the port has chains of its own.
func (p *HybridPort) Filtered() bool { return p.Port != nil && p.Port.Filtered() }

// Tracked reports whether conntrack sees the port's connections, in Zone.
func (p *HybridPort) Tracked() bool {
	stateful := func(g *model.SecurityGroup) bool { return !g.Stateless }
	return p.Filtered() && (len(p.Groups) == 0 || slices.ContainsFunc(p.Groups, stateful))
}

// The letters that begin the names of a port's chains.
const (
	ingressChain = "i"
	egressChain  = "o"
	sourcesChain = "s"
)

// ChainKey returns the part of a port's ID that names its chains. Two filtered ports must not share it.
func ChainKey(id model.PortID) string { return string(id[:min(len(id), 10)]) }

func (p *HybridPort) chainName(kind string) string { return hybridOwn + kind + ChainKey(p.ID) }

// In a port's chains, RETURN allows a packet: the chain of the port at its other end has yet to see it.
const (
	allow = "RETURN"
	drop  = "DROP"
)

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

var (
	everyone  = netip.MustParsePrefix("255.255.255.255/32")
	linkScope = netip.MustParsePrefix("ff02::/16")
	linkLocal = netip.MustParsePrefix("fe80::/64")
)

func icmp6(kind uint8, target string, purpose Purpose) portRule {
	return portRule{protocol: model.ICMPv6, icmpType: &kind, target: target, purpose: purpose}
}

// dhcp returns rules that allow a client's and a server's messages.
func dhcp(family model.Family) (request, answer portRule) {
	client, server := &model.PortRange{Min: 68, Max: 68}, &model.PortRange{Min: 67, Max: 67}
	if family == model.IPv6 {
		client, server = &model.PortRange{Min: 546, Max: 546}, &model.PortRange{Min: 547, Max: 547}
	}
	request = portRule{protocol: model.UDP, sourcePorts: client, destinationPorts: server, target: allow, purpose: "DHCP"}
	answer = request
	answer.sourcePorts, answer.destinationPorts = server, client
	return request, answer
}

// chains returns a filtered port's chains by name.
func (p *HybridPort) chains(family model.Family) map[string][]portRule {
	chains := map[string][]portRule{p.chainName(ingressChain): p.ingress(family)}
	sources := p.sources(family)
	if len(sources) > 0 {
		chains[p.chainName(sourcesChain)] = append(sources, portRule{target: drop, purpose: ForAntiSpoofing})
	}
	chains[p.chainName(egressChain)] = p.egress(family, len(sources) > 0)
	return chains
}

// sources is empty if the port has addresses only of the other IP version. As under the stock agent, it may then send
// from any.
func (p *HybridPort) sources(family model.Family) []portRule {
	var rules []portRule
	for _, source := range p.Port.Sources() {
		if !inFamily(source.Prefix, family) {
			continue
		}
		rules = append(rules, portRule{source: source.Prefix, mac: source.MAC, target: allow})
		if family == model.IPv6 {
			rules = append(rules, portRule{source: single(source.MAC.LinkLocal()), mac: source.MAC, target: allow})
		}
	}
	if len(p.Port.IPs) == 0 {
		rules = append(rules, portRule{mac: p.Port.MAC, target: allow})
	}
	return rules
}

func (p *HybridPort) egress(family model.Family, checkSources bool) []portRule {
	var rules []portRule
	request, answer := dhcp(family)
	// A guest needs these before it has an address.
	if family == model.IPv4 {
		discovery := request
		discovery.source, discovery.destination = single(netip.IPv4Unspecified()), everyone
		rules = append(rules, discovery)
	} else {
		for _, kind := range []uint8{listenerReport, neighborSolicitation, listenerReportV2} {
			rule := icmp6(kind, allow, "duplicate address detection")
			rule.source, rule.destination = single(netip.IPv6Unspecified()), linkScope
			rules = append(rules, rule)
		}
	}
	if checkSources {
		rules = append(rules, portRule{target: p.chainName(sourcesChain)})
	}
	if family == model.IPv6 {
		rules = append(rules, icmp6(routerAdvertisement, drop, "rogue router advertisements"),
			portRule{protocol: model.ICMPv6, target: allow, purpose: "ICMPv6"})
	}
	answer.target, answer.purpose = drop, ForRogueDHCP
	return slices.Concat(rules, []portRule{request, answer}, stateful(p.groupRules(model.Egress, family)))
}

func (p *HybridPort) ingress(family model.Family) []portRule {
	var discovery, provided []portRule
	var leased []netip.Prefix
	for _, ip := range p.Port.IPs {
		if inFamily(single(ip), family) {
			leased = append(leased, single(ip))
		}
	}
	if family == model.IPv4 {
		leased = append(leased, everyone)
	} else {
		for _, kind := range []uint8{listenerQuery, neighborSolicitation, neighborAdvertisement} {
			discovery = append(discovery, icmp6(kind, allow, "neighbour discovery"))
		}
		if len(leased) > 0 {
			provided = append(provided, icmp6(routerAdvertisement, allow, "router advertisements"))
		}
		leased = append(leased, linkLocal)
	}
	for _, prefix := range leased {
		_, answer := dhcp(family)
		answer.destination = prefix
		provided = append(provided, answer)
	}
	return append(discovery, stateful(append(provided, p.groupRules(model.Ingress, family)...))...)
}

// stateful surrounds the rules that let a connection open with those for all other packets.
func stateful(opening []portRule) []portRule {
	return slices.Concat(
		[]portRule{
			{tracked: fmt.Sprintf("-m connmark --mark %#x/%#[1]x", RevokedMark), target: drop},
			{tracked: "-m state --state RELATED,ESTABLISHED", target: allow},
		},
		opening,
		[]portRule{{tracked: "-m state --state INVALID", target: drop}, {target: fallbackChain}},
	)
}

func (p *HybridPort) groupRules(direction model.Direction, family model.Family) []portRule {
	var rules []portRule
	for _, group := range p.Groups {
		for _, r := range group.Rules {
			if r.Direction != direction || r.Family != family || !expressible(r) {
				continue
			}
			rule := portRule{
				protocol: r.Protocol, destinationPorts: r.Ports, icmpType: r.ICMPType, icmpCode: r.ICMPCode,
				target: allow, group: group.ID, id: r.ID,
			}
			prefix, set := &rule.source, &rule.sourceSet
			if direction == model.Egress {
				prefix, set = &rule.destination, &rule.destinationSet
			}
			if r.RemoteSet == "" || !p.NoIPSets {
				*prefix, *set = r.RemotePrefix, r.RemoteSet
				rules = append(rules, rule)
				continue
			}
			for _, member := range p.Sets[r.RemoteSet] {
				itself := member.IsSingleIP() && slices.Contains(p.Port.IPs, member.Addr())
				if inFamily(member, family) && !itself {
					*prefix = member
					rules = append(rules, rule)
				}
			}
		}
	}
	return rules
}
