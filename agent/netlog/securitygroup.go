package netlog

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"strings"

	"shunt/agent/frame"
	"shunt/agent/model"
)

// The stock agent prints a packet as os-ken's Python objects, each with its fields in the order of their names. Parsers
// depend on that text. Payloads and the options of IP are left out, so that a record is short and holds no tenant's data.

// SecurityGroupLogger is the name under which the stock agent writes its records into a file.
const SecurityGroupLogger = "neutron.services.logapi.drivers.openvswitch.ovs_firewall_log"

// SecurityGroupMessage returns the record of a packet, for the logs that ask for it. There must be one.
func SecurityGroupMessage(accepted bool, logs []model.Log, port model.PortID, packet frame.Headers) string {
	// No port's or log's id needs quoting, but a project's is any text.
	return fmt.Sprintf("action=%s project_id=%s log_resource_ids=[%s] vm_port=%s pkt=%s",
		actionOf(accepted), model.Name(cmp.Or(logs[0].Project, "None")), idsOf(logs), port, describe(packet))
}

func actionOf(accepted bool) string {
	if accepted {
		return "ACCEPT"
	}
	return "DROP"
}

func idsOf(logs []model.Log) (ids objects) {
	for _, log := range logs {
		ids.add("'%s'", log.ID)
	}
	return ids
}

var (
	word = binary.BigEndian.Uint16
	long = binary.BigEndian.Uint32
)

// objects is a list of Python's.
type objects []string

func (o *objects) add(format string, fields ...any) { *o = append(*o, fmt.Sprintf(format, fields...)) }

func (o objects) String() string { return strings.Join(o, ", ") }

func describe(h frame.Headers) (o objects) {
	p := h.Packet()
	from, to := p.Source.Addr(), p.Destination.Addr()
	if b := h.Ethernet; b != nil {
		o.add("ethernet(dst='%s',ethertype=%d,src='%s')", p.DestinationMAC, word(b[12:]), p.SourceMAC)
	}
	if b := h.VLAN; b != nil {
		o.add("vlan(cfi=%d,ethertype=%d,pcp=%d,vid=%d)", b[0]>>4&1, word(b[2:]), b[0]>>5, word(b)&0xfff)
	}
	if b := h.ARP; b != nil {
		o.add("arp(dst_ip='%s',dst_mac='%s',hlen=%d,hwtype=%d,opcode=%d,plen=%d,proto=%d,src_ip='%s',src_mac='%s')",
			to, model.MAC(b[18:]), b[4], word(b), word(b[6:]), b[5], word(b[2:]), from, model.MAC(b[8:]))
	}
	if b := h.IPv4; b != nil {
		o.add("ipv4(csum=%d,dst='%s',flags=%d,header_length=%d,identification=%d,offset=%d,option=None,proto=%d,src='%s',tos=%d,total_length=%d,ttl=%d,version=%d)",
			word(b[10:]), to, b[6]>>5, b[0]&0xf, word(b[4:]), word(b[6:])&0x1fff, b[9], from, b[1], word(b[2:]), b[8], b[0]>>4)
	}
	if b := h.IPv6; b != nil {
		o.add("ipv6(dst='%s',ext_hdrs=[%s],flow_label=%d,hop_limit=%d,nxt=%d,payload_length=%d,src='%s',traffic_class=%d,version=%d)",
			to, describeExtensions(h.Extensions), long(b)&0xfffff, b[7], b[6], word(b[4:]), from, word(b)>>4&0xff, b[0]>>4)
	}
	switch b := h.Transport; {
	case b == nil:
	case h.Protocol == model.TCP:
		o.add("tcp(ack=%d,bits=%d,csum=%d,dst_port=%d,offset=%d,option=%s,seq=%d,src_port=%d,urgent=%d,window_size=%d)",
			long(b[8:]), b[13]&0x3f, word(b[16:]), word(b[2:]), b[12]>>4, describeTCPOptions(b[20:]), long(b[4:]), word(b), word(b[18:]), word(b[14:]))
	case h.Protocol == model.UDP:
		o.add("udp(csum=%d,dst_port=%d,src_port=%d,total_length=%d)", word(b[6:]), word(b[2:]), word(b), word(b[4:]))
	case h.Protocol == model.SCTP:
		o.add("sctp(chunks=[],csum=%d,dst_port=%d,src_port=%d,vtag=%d)", long(b[8:]), word(b[2:]), word(b), long(b[4:]))
	case h.Protocol == model.ICMP:
		o.add("icmp(code=%d,csum=%d,data=%s,type=%d)", b[1], word(b[2:]), describeEcho(b, b[0] == 8 || b[0] == 0), b[0])
	case h.Protocol == model.ICMPv6:
		o.add("icmpv6(code=%d,csum=%d,data=%s,type_=%d)", b[1], word(b[2:]), describeEcho(b, b[0] == 128 || b[0] == 129), b[0])
	}
	return o
}

func describeEcho(icmp []byte, isEcho bool) string {
	if !isEcho {
		return "b''"
	}
	return fmt.Sprintf("echo(data=None,id=%d,seq=%d)", word(icmp[4:]), word(icmp[6:]))
}

func describeExtensions(extensions []frame.Extension) (o objects) {
	for _, extension := range extensions {
		switch b := extension.Bytes; extension.Type {
		case frame.HopByHop:
			o.add("hop_opts(data=[],nxt=%d,size=%d)", b[0], b[1])
		case frame.DestinationOptions:
			o.add("dst_opts(data=[],nxt=%d,size=%d)", b[0], b[1])
		case frame.Fragment:
			o.add("fragment(id_=%d,more=%d,nxt=%d,offset=%d)", long(b[4:]), b[3]&1, b[0], word(b[2:])>>3)
		}
	}
	return o
}

// describeTCPOptions leaves out those that it does not know, and stops at one that is malformed.
func describeTCPOptions(options []byte) string {
	const end, noOperation, segmentSize, windowScale, sackPermitted, timestamps = 0, 1, 2, 3, 4, 8
	if len(options) == 0 {
		return "None"
	}
	var o objects
	for b := options; len(b) > 0 && b[0] != end; {
		if b[0] == noOperation {
			o.add("TCPOptionNoOperation(kind=1,length=1)")
			b = b[1:]
			continue
		}
		if len(b) < 2 || b[1] < 2 || int(b[1]) > len(b) {
			break
		}
		switch [2]byte(b) {
		case [2]byte{segmentSize, 4}:
			o.add("TCPOptionMaximumSegmentSize(kind=2,length=4,max_seg_size=%d)", word(b[2:]))
		case [2]byte{windowScale, 3}:
			o.add("TCPOptionWindowScale(kind=3,length=3,shift_cnt=%d)", b[2])
		case [2]byte{sackPermitted, 2}:
			o.add("TCPOptionSACKPermitted(kind=4,length=2)")
		case [2]byte{timestamps, 10}:
			o.add("TCPOptionTimestamps(kind=8,length=10,ts_ecr=%d,ts_val=%d)", long(b[6:]), long(b[2:]))
		}
		b = b[b[1]:]
	}
	// A guest must not make its records many times as long as others'.
	const most = 8
	return "[" + o[:min(len(o), most)].String() + "]"
}
