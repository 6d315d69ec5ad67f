package hybridfw

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// chainRule is a rule in one of a port's chains. It can be both spelt and evaluated.
type chainRule struct {
	policy.Rule
	// sourceMAC and destinationMAC are further conditions, unless they are zero.
	sourceMAC, destinationMAC model.MAC
	// tracked is a condition on conntrack, which never holds for a first packet.
	tracked string
	// jump names a chain to go through, in the place of an action.
	jump string
	// purpose says what a rule is for that comes from no security group.
	purpose Purpose
}

func (r chainRule) byMAC() bool {
	return r.Group != "" && (r.sourceMAC != model.MAC{} || r.destinationMAC != model.MAC{})
}

// matches takes a condition on a MAC for met if the packet's is not known.
func (r chainRule) matches(p policy.Packet, sets policy.Sets) bool {
	agree := func(a, b model.MAC) bool { return a == model.MAC{} || b == model.MAC{} || a == b }
	return r.tracked == "" && agree(r.sourceMAC, p.SourceMAC) && agree(r.destinationMAC, p.DestinationMAC) && r.Matches(p, sets)
}

// spell writes the rule as iptables-save does, once Respell has been over it.
func (r chainRule) spell(family model.Family) string {
	var words []string
	add := func(wanted bool, format string, args ...any) {
		if wanted {
			words = append(words, fmt.Sprintf(format, args...))
		}
	}
	add(r.Source.Prefix.Bits() > 0, "-s %s", r.Source.Prefix.Masked())
	add(r.Destination.Prefix.Bits() > 0, "-d %s", r.Destination.Prefix.Masked())
	add(r.Protocol != model.AnyProtocol, "-p %s", ruleset.SpellProtocol(r.Protocol))
	// Only DHCP's rules name ports at both ends, and those are single ones.
	if ports := cmp.Or(r.Destination.Ports, r.Source.Ports); ports != nil {
		format := "-m multiport --%ss %s"
		if ports.Min == ports.Max && (r.Protocol == model.TCP || r.Protocol == model.UDP) {
			format = "--%s %s"
			add(true, "-m %s", ruleset.SpellProtocol(r.Protocol))
		}
		if r.Source.Ports != nil {
			add(true, format, "sport", ruleset.FormatPorts(*r.Source.Ports, ":"))
		}
		if r.Destination.Ports != nil {
			add(true, format, "dport", ruleset.FormatPorts(*r.Destination.Ports, ":"))
		}
	}
	if r.ICMPType != nil {
		kind := strconv.Itoa(int(*r.ICMPType))
		if r.ICMPCode != nil {
			kind += "/" + strconv.Itoa(int(*r.ICMPCode))
		}
		add(family == model.IPv4, "-m icmp --icmp-type %s", kind)
		add(family == model.IPv6, "-m icmp6 --icmpv6-type %s", kind)
	}
	add(r.sourceMAC != model.MAC{}, "-m mac --mac-source %s", r.sourceMAC)
	if r.destinationMAC != (model.MAC{}) {
		add(true, "-m bpf --bytecode %s", destinationFilter(r.destinationMAC))
	}
	add(r.Source.Set != "", "-m set --match-set %s src", SetName(r.Source.Set, family))
	add(r.Destination.Set != "", "-m set --match-set %s dst", SetName(r.Destination.Set, family))
	add(r.tracked != "", "%s", r.tracked)
	target := drop
	if r.Action == policy.Allow {
		target = allow
	}
	add(true, "-j %s", cmp.Or(r.jump, target))
	return strings.Join(words, " ")
}

// destinationFilterStart begins a classic BPF program of six instructions. The first loads a word from the start of
// the Ethernet header, which has the offset SKF_LL_OFF.
const destinationFilterStart = `"6,32 0 0 4292870144,`

// destinationFilter returns a quoted program that accepts the frames to a MAC, for which iptables has no match of its
// own. It compares the first four bytes, loads and compares the other two, and returns 1 or 0.
func destinationFilter(mac model.MAC) string {
	return fmt.Sprintf(`%s21 0 3 %d,40 0 0 4292870148,21 0 1 %d,6 0 0 1,6 0 0 0"`,
		destinationFilterStart, binary.BigEndian.Uint32(mac[:4]), binary.BigEndian.Uint16(mac[4:]))
}

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
