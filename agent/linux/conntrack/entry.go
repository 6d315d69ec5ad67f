package conntrack

import (
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/nfnetlink"
	"shunt/agent/model"
)

// What the netlink package lacks of linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const (
	ctaHelp            = 5
	ctaNATSource       = 6
	ctaNATDestination  = 13
	ctaMarkMask        = 21
	ctaProtoICMPType   = 5
	ctaProtoICMPCode   = 6
	ctaProtoICMPv6Type = 8
	ctaProtoICMPv6Code = 9

	statusExpected  = 1 << 0
	statusSeenReply = 1 << 1
	statusAssured   = 1 << 2
)

// TCPState is how far conntrack has seen a TCP connection come.
type TCPState uint8

// Some of the states of linux/netfilter/nf_conntrack_tcp.h.
const (
	SynSent     TCPState = 1
	SynReceived TCPState = 2
	Established TCPState = 3
	// FinWait follows the first FIN, and CloseWait its ACK.
	FinWait   TCPState = 4
	CloseWait TCPState = 5
	TimeWait  TCPState = 7
	// Closed follows an RST.
	Closed TCPState = 8
)

// TCPFlags is what conntrack has noted about a direction of a TCP connection.
type TCPFlags uint8

// Two of the flags of linux/netfilter/nf_conntrack_tcp.h.
const (
	// Unacknowledged has every packet set Timeouts.Unacknowledged, until the exact ACK for the last data is seen.
	Unacknowledged TCPFlags = 0x10
	// ChecksResets has an RST compared with the highest ACK that was seen. Without it, any RST closes the entry.
	ChecksResets TCPFlags = 0x20
)

// Entry is a tracked connection.
type Entry struct {
	Zone model.Zone
	// Reply is the reverse of Original, unless the connection is translated.
	Original, Reply model.Tuple
	// ICMPType and ICMPCode are those of the first packet.
	ICMPType, ICMPCode uint8
	Mark               uint32
	// Labelled says that some bit of the label is set.
	Labelled bool
	// Timeout is the time that is left, rounded down to whole seconds.
	Timeout time.Duration
	// Expected says that a helper has admitted the connection, and Helped that one reads its packets.
	Expected, Helped bool
	// Replied says that both ends have been heard, and Assured that they have gone on since.
	Replied, Assured bool
	State            TCPState
	// Flags has those of both directions.
	Flags TCPFlags

	// family and key name the entry to the kernel, whatever its protocol.
	family uint8
	key    []byte
}

func decodeEntry(family uint8, attributes nfnetlink.Attributes) Entry {
	entry := Entry{family: family}
	for kind, value := range attributes.All {
		switch kind {
		case nl.CTA_TUPLE_ORIG:
			entry.key, entry.Original = value, decodeTuple(family, value)
			transport, icmpType, icmpCode := value.Get(nl.CTA_TUPLE_PROTO), ctaProtoICMPType, ctaProtoICMPCode
			if family == unix.AF_INET6 {
				icmpType, icmpCode = ctaProtoICMPv6Type, ctaProtoICMPv6Code
			}
			entry.ICMPType, entry.ICMPCode = uint8(transport.Get(icmpType).Number()), uint8(transport.Get(icmpCode).Number())
		case nl.CTA_TUPLE_REPLY:
			entry.Reply = decodeTuple(family, value)
		case nl.CTA_ZONE:
			entry.Zone = model.Zone(value.Number())
		case nl.CTA_MARK:
			entry.Mark = value.Number()
		case nl.CTA_TIMEOUT:
			entry.Timeout = time.Duration(value.Number()) * time.Second
		case nl.CTA_STATUS:
			status := value.Number()
			entry.Expected, entry.Replied, entry.Assured = status&statusExpected != 0, status&statusSeenReply != 0, status&statusAssured != 0
		case nl.CTA_LABELS:
			entry.Labelled = true
		case ctaHelp:
			entry.Helped = true
		case nl.CTA_PROTOINFO:
			tcp := value.Get(nl.CTA_PROTOINFO_TCP)
			entry.State = TCPState(tcp.Get(nl.CTA_PROTOINFO_TCP_STATE).Number())
			// Each is a byte of flags and one of a mask.
			flags := tcp.Get(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL).Number() | tcp.Get(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY).Number()
			entry.Flags = TCPFlags(flags >> 8)
		}
	}
	return entry
}

func addressKinds(family uint8) (source, destination int) {
	if family == unix.AF_INET6 {
		return nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	return nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
}

func decodeTuple(family uint8, tuple nfnetlink.Attributes) model.Tuple {
	addresses, transport := tuple.Get(nl.CTA_TUPLE_IP), tuple.Get(nl.CTA_TUPLE_PROTO)
	end := func(address, port int) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(addresses.Get(address))
		return netip.AddrPortFrom(addr, uint16(transport.Get(port).Number()))
	}
	source, destination := addressKinds(family)
	return model.Tuple{
		Protocol: model.Protocol(transport.Get(nl.CTA_PROTO_NUM).Number()),
		Source:   end(source, nl.CTA_PROTO_SRC_PORT), Destination: end(destination, nl.CTA_PROTO_DST_PORT),
	}
}

func encodeTuple(t model.Tuple) (family uint8, tuple *nl.RtAttr) {
	family = unix.AF_INET
	if t.Source.Addr().Is6() {
		family = unix.AF_INET6
	}
	source, destination := addressKinds(family)
	tuple = nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(source, t.Source.Addr().AsSlice())
	addresses.AddRtAttr(destination, t.Destination.Addr().AsSlice())
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{uint8(t.Protocol)})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(t.Source.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(t.Destination.Port()))
	return family, tuple
}
