package iptables

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

const udpLite model.Protocol = 136

// anyICMPType is the ICMP type that iptables takes for every type.
const anyICMPType = 255

// Opening is the first packet of a connection.
type Opening struct {
	// MAC is the sender's. If it is zero, every condition on it holds.
	MAC                 model.MAC
	Protocol            model.Protocol
	Source, Destination netip.AddrPort
	ICMPType, ICMPCode  uint8
}

// portRule is a rule in one of a port's chains. It can be both spelt and evaluated. A zero condition always holds.
type portRule struct {
	source, destination           netip.Prefix
	protocol                      model.Protocol
	sourcePorts, destinationPorts *model.PortRange
	icmpType, icmpCode            *uint8
	mac                           model.MAC
	sourceSet, destinationSet     model.AddressSetID
	// tracked is a condition on conntrack, which never holds for an Opening.
	tracked string
	target  string

	// purpose says what a fixed rule is for. The others come from group and id.
	purpose Purpose
	group   model.GroupID
	id      string
}

// spell writes the rule as iptables-save does, once Respell has been over it.
func (r portRule) spell(family model.Family) string {
	var words []string
	add := func(wanted bool, format string, args ...any) {
		if wanted {
			words = append(words, fmt.Sprintf(format, args...))
		}
	}
	add(r.source.Bits() > 0, "-s %s", r.source.Masked())
	add(r.destination.Bits() > 0, "-d %s", r.destination.Masked())
	add(r.protocol != model.AnyProtocol, "-p %s", spellProtocol(r.protocol))
	if ports := r.destinationPorts; ports != nil {
		plain := ports.Min == ports.Max && (r.protocol == model.TCP || r.protocol == model.UDP)
		add(plain, "-m %s", spellProtocol(r.protocol))
		if r.sourcePorts != nil {
			add(true, "--sport %d", r.sourcePorts.Min)
		}
		add(plain, "--dport %d", ports.Min)
		add(!plain, "-m multiport --dports %s", ruleset.FormatPorts(*ports, ":"))
	}
	if r.icmpType != nil {
		kind := strconv.Itoa(int(*r.icmpType))
		if r.anyICMP() {
			kind = "any"
		} else if r.icmpCode != nil {
			kind += "/" + strconv.Itoa(int(*r.icmpCode))
		}
		add(family == model.IPv4, "-m icmp --icmp-type %s", kind)
		add(family == model.IPv6, "-m icmp6 --icmpv6-type %s", kind)
	}
	add(r.mac != model.MAC{}, "-m mac --mac-source %s", r.mac)
	add(r.sourceSet != "", "-m set --match-set %s src", SetName(r.sourceSet, family))
	add(r.destinationSet != "", "-m set --match-set %s dst", SetName(r.destinationSet, family))
	add(r.tracked != "", "%s", r.tracked)
	add(true, "-j %s", r.target)
	return strings.Join(words, " ")
}

func spellProtocol(protocol model.Protocol) string {
	switch protocol {
	case model.ICMP:
		return "icmp"
	case model.ICMPv6:
		return "ipv6-icmp"
	}
	return cmp.Or(ruleset.ProtocolName(protocol), strconv.Itoa(int(protocol)))
}

func (r portRule) anyICMP() bool { return r.protocol == model.ICMP && *r.icmpType == anyICMPType }

func (r portRule) matches(o Opening, sets map[model.AddressSetID][]netip.Prefix) bool {
	within := func(end netip.AddrPort, prefix netip.Prefix, ports *model.PortRange, set model.AddressSetID) bool {
		return (!prefix.IsValid() || prefix.Contains(end.Addr())) &&
			(ports == nil || ports.Min <= end.Port() && end.Port() <= ports.Max) &&
			(set == "" || slices.ContainsFunc(sets[set], func(member netip.Prefix) bool { return member.Contains(end.Addr()) }))
	}
	return r.tracked == "" && (r.protocol == model.AnyProtocol || r.protocol == o.Protocol) &&
		(r.icmpType == nil || r.anyICMP() || *r.icmpType == o.ICMPType && (r.icmpCode == nil || *r.icmpCode == o.ICMPCode)) &&
		(r.mac == model.MAC{} || o.MAC == model.MAC{} || r.mac == o.MAC) &&
		within(o.Source, r.source, r.sourcePorts, r.sourceSet) &&
		within(o.Destination, r.destination, r.destinationPorts, r.destinationSet)
}

// expressible reports whether iptables can say what a rule says. One that it cannot allows nothing: dropping a part of
// it would allow too much, and iptables would refuse every port's rules over it.
func expressible(r model.Rule) bool {
	icmp := r.Family == model.IPv4 && r.Protocol == model.ICMP || r.Family == model.IPv6 && r.Protocol == model.ICMPv6
	transport := ruleset.ProtocolName(r.Protocol) != "" || r.Protocol == udpLite
	switch {
	case r.Ports != nil && (!transport || r.Ports.Min > r.Ports.Max),
		r.ICMPType != nil && !icmp,
		r.ICMPCode != nil && r.ICMPType == nil:
		return false
	case r.RemotePrefix == netip.Prefix{}:
		return true
	default:
		return r.RemoteSet == "" && inFamily(r.RemotePrefix, r.Family)
	}
}

func inFamily(prefix netip.Prefix, family model.Family) bool {
	return prefix.IsValid() && model.FamilyOf(prefix.Addr()) == family
}

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
