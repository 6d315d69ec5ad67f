package flows

import (
	"fmt"
	"net/netip"
	"strings"

	"shunt/agent/model"
)

// Flow is one OpenFlow rule. Without actions it drops.
type Flow struct {
	table    TableID
	priority priority
	match    match
	actions  []action
}

func flow(table TableID, rank priority, m match, actions ...action) Flow {
	return Flow{table, rank, m, actions}
}

// Selector picks flows, in the syntax of ovs-ofctl.
type Selector string

// selector is equal for two flows exactly if the switch takes them for the same flow.
func (f Flow) selector() Selector {
	return Selector(fmt.Sprintf("table=%d,priority=%d%s", f.table, f.priority, f.match))
}

// etherType is a frame's protocol, by its name in ovs-ofctl.
type etherType string

const (
	arp  etherType = "arp"
	ipv4 etherType = "ip"
	ipv6 etherType = "ipv6"
)

func numbered(number model.EtherType) etherType {
	return etherType(fmt.Sprintf("dl_type=0x%04x", number))
}

var ipTypes = [...]etherType{ipv4, ipv6}

func ipTypeOf(family model.Family) etherType {
	if family == model.IPv4 {
		return ipv4
	}
	return ipv6
}

// ctState is a condition on what conntrack made of a packet.
type ctState string

const (
	ctTracked   ctState = "+trk"
	ctUntracked ctState = "-trk"
	ctNew       ctState = "+new+trk"
	ctNotNew    ctState = "-new"
	ctInvalid   ctState = "+inv+trk"
	// ctOriginal is any packet from the side that opened the connection, the first included.
	ctOriginal ctState = "-rel-rpl-inv+trk"
	ctReply    ctState = "+est-rel+rpl-inv+trk"
	// ctRelated is an ICMP error about a known connection.
	ctRelated ctState = "-new-est+rel-inv+trk"
)

// fragments is a condition on the parts of a fragmented packet.
type fragments string

const (
	noFragment    fragments = "no"
	anyFragment   fragments = "yes"
	laterFragment fragments = "later"
)

// masked matches the bits of a 16-bit field that are set in mask. The zero value matches everything.
type masked struct{ value, mask uint16 }

func exactly(value uint16) masked { return masked{value, 0xffff} }

// vlanPresent is the bit of vlan_tci that says that a frame has a tag.
const vlanPresent = 0x1000

var (
	untagged = masked{0, 0x1fff}
	// noVLAN also matches a tag that carries only a priority.
	noVLAN = masked{0, 0x0fff}
)

func tagged[ID model.LocalVLAN | model.SegmentID](id ID) masked {
	return masked{vlanPresent | uint16(id), 0x1fff}
}

// maskedMAC is like masked, for an Ethernet address.
type maskedMAC struct{ value, mask model.MAC }

var (
	allOnes   = model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	broadcast = mac(allOnes)
	unicast   = maskedMAC{mask: model.MAC{1}}
	multicast = maskedMAC{model.MAC{1}, model.MAC{1}}
)

func mac(address model.MAC) maskedMAC { return maskedMAC{address, allOnes} }

// match is a condition on a packet. A zero field matches everything.
type match struct {
	conjunction ConjunctionID
	state       ctState
	zone        model.LocalVLAN
	// opener is the MAC that commitOpener has stored in the connection.
	opener model.MAC
	// These are the protocol, the source port and the destination port of the connection's first packet.
	firstProtocol   model.Protocol
	firstSourcePort masked
	firstPort       masked
	port            model.OFPort    // regPort
	network         model.LocalVLAN // regNetwork
	location        model.OFPort    // regLocation
	unset           register        // A register other than 0 that still holds zero.
	routed          bool            // regRouted
	role            role            // regRole
	anyRole         bool
	refusal         refusal // regRefusal
	unreported      uint8   // A bit of regReported that is still clear.
	groupDue        uint8   // A bit of regGroup that is set.
	mark            uint32
	inPort          model.OFPort
	tunnelID        *model.SegmentID

	vlan           masked
	srcMAC, dstMAC maskedMAC
	ether          etherType
	// src and dst are IP addresses, or the sender and target of ARP.
	src, dst           netip.Prefix
	fragment           fragments
	arpRequest         bool
	arpTarget          maskedMAC
	protocol           model.Protocol
	srcPort, dstPort   masked
	acknowledges       bool // TCP's ACK flag
	synchronizes       bool // TCP's SYN flag, without ACK
	icmpType, icmpCode *uint8
	ndTarget           netip.Prefix
}

// localPort is the number of a bridge's own internal port.
const localPort model.OFPort = 0xfffe

var addressFields = map[etherType][2]string{
	arp:  {"arp_spa", "arp_tpa"},
	ipv4: {"nw_src", "nw_dst"},
	ipv6: {"ipv6_src", "ipv6_dst"},
}

var protocolNames = map[etherType]map[model.Protocol]string{
	ipv4: {model.ICMP: "icmp", model.TCP: "tcp", model.UDP: "udp", model.SCTP: "sctp"},
	ipv6: {model.ICMPv6: "icmp6", model.TCP: "tcp6", model.UDP: "udp6", model.SCTP: "sctp6"},
}

// String gives each field with a comma before it. Matches that mean the same give the same text.
func (m match) String() string {
	var f fields
	f.addIf(m.conjunction != 0, "conj_id=%d", m.conjunction)
	f.addIf(m.state != "", "ct_state=%s", m.state)
	f.addIf(m.zone != 0, "ct_zone=%d", m.zone)
	f.addIf(m.opener != model.MAC{}, "ct_label=%#x", m.opener[:])
	f.addIf(m.unset != 0, "reg%d=0", m.unset)
	f.addIf(m.port != 0, "reg%d=%d", regPort, m.port)
	f.addIf(m.network != 0, "reg%d=%d", regNetwork, m.network)
	f.addIf(m.location != 0, "reg%d=%d", regLocation, m.location)
	f.addIf(m.routed, "reg%d=1", regRouted)
	f.addIf(m.role != 0, "reg%d=%d", regRole, m.role)
	f.addIf(m.anyRole, "reg%d=%#x/%#[2]x", regRole, hinted)
	f.addIf(m.refusal != 0, "reg%d=%d", regRefusal, m.refusal)
	f.addIf(m.unreported != 0, "reg%d=0/%#x", regReported, m.unreported)
	f.addIf(m.groupDue != 0, "reg%d=%#x/%#[2]x", regGroup, m.groupDue)
	f.addIf(m.mark != 0, "pkt_mark=%#x", m.mark)
	f.addIf(m.inPort == localPort, "in_port=LOCAL")
	f.addIf(m.inPort != 0 && m.inPort != localPort, "in_port=%d", m.inPort)
	if m.tunnelID != nil {
		f.add("tun_id=%d", *m.tunnelID)
	}
	if m.vlan.value&vlanPresent != 0 {
		f.add("dl_vlan=%d", m.vlan.value&^vlanPresent)
	} else {
		f.masked("vlan_tci", m.vlan)
	}
	f.mac("dl_src", m.srcMAC)
	f.mac("dl_dst", m.dstMAC)
	if name, ok := protocolNames[m.ether][m.protocol]; ok {
		f.add("%s", name)
	} else {
		f.addIf(m.ether != "", "%s", m.ether)
		f.addIf(m.protocol != model.AnyProtocol, "nw_proto=%d", m.protocol)
	}
	f.addIf(m.firstProtocol != model.AnyProtocol, "ct_nw_proto=%d", m.firstProtocol)
	f.masked("ct_tp_src", m.firstSourcePort)
	f.masked("ct_tp_dst", m.firstPort)
	f.addIf(m.fragment != "", "nw_frag=%s", m.fragment)
	f.addIf(m.arpRequest, "arp_op=1")
	f.mac("arp_tha", m.arpTarget)
	f.prefix(addressFields[m.ether][0], m.src)
	f.prefix(addressFields[m.ether][1], m.dst)
	f.masked("tp_src", m.srcPort)
	f.masked("tp_dst", m.dstPort)
	f.addIf(m.acknowledges, "tcp_flags=+ack")
	f.addIf(m.synchronizes, "tcp_flags=+syn-ack")
	if m.icmpType != nil {
		f.add("icmp_type=%d", *m.icmpType)
	}
	if m.icmpCode != nil {
		f.add("icmp_code=%d", *m.icmpCode)
	} else if m.ndTarget.IsValid() {
		// Without the code, OVS leaves the target out of the kernel's cached flow, which then passes any target.
		f.add("icmp_code=0")
	}
	f.prefix("nd_target", m.ndTarget)
	return f.String()
}

type fields struct{ strings.Builder }

func (f *fields) add(format string, args ...any) {
	f.WriteByte(',')
	fmt.Fprintf(f, format, args...)
}

func (f *fields) addIf(wanted bool, format string, args ...any) {
	if wanted {
		f.add(format, args...)
	}
}

func (f *fields) masked(name string, m masked) {
	switch m.mask {
	case 0:
	case 0xffff:
		f.add("%s=%d", name, m.value)
	default:
		f.add("%s=0x%04x/0x%04x", name, m.value, m.mask)
	}
}

func (f *fields) mac(name string, m maskedMAC) {
	switch m.mask {
	case model.MAC{}:
	case allOnes:
		f.add("%s=%s", name, m.value)
	default:
		f.add("%s=%s/%s", name, m.value, m.mask)
	}
}

func (f *fields) prefix(name string, p netip.Prefix) {
	switch {
	case p.Bits() <= 0:
	case p.IsSingleIP():
		f.add("%s=%s", name, p.Addr())
	default:
		f.add("%s=%s", name, p.Masked())
	}
}

func host(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
