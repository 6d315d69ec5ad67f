package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/iptables"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/nfnetlink"
	"shunt/agent/model"
)

// What the netlink package lacks of linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h. Its own reader
// also leaves out ICMP types, and its writer zones.
const (
	ctaMarkMask        = 21
	ctaProtoICMPType   = 5
	ctaProtoICMPCode   = 6
	ctaProtoICMPv6Type = 8
	ctaProtoICMPv6Code = 9
	// statusExpected is set on a connection that a helper has admitted, whatever the rules say.
	statusExpected = 1
)

// Review says what becomes of the connections in one zone. It is told whether a connection has iptables.RevokedMark,
// and returns whether it should. A nil Review has them all deleted.
type Review func(opening iptables.Opening, marked bool) bool

// ReviewConnections goes through the current namespace's conntrack table once, for all zones in reviews.
func ReviewConnections(reviews map[model.Zone]Review) error {
	if len(reviews) == 0 {
		return nil
	}
	var netfilter nfnetlink.Socket
	defer netfilter.Close()
	edits, err := netdev.Consistent(func() (edits []*nl.NetlinkRequest, err error) {
		err = netfilter.Execute(conntrackRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC), func(family uint8, entry nfnetlink.Attributes) {
			if review, wanted := reviews[model.Zone(entry.Get(nl.CTA_ZONE).Number())]; wanted {
				if edit := review.edit(family, entry); edit != nil {
					edits = append(edits, edit)
				}
			}
		})
		return edits, err
	})
	if err != nil {
		return fmt.Errorf("list connections: %w", err)
	}
	for _, edit := range edits {
		if err := netfilter.Execute(edit, nil); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("change a connection: %w", err)
		}
	}
	return nil
}

func conntrackRequest(command, flags int, family uint8, data ...*nl.RtAttr) *nl.NetlinkRequest {
	return nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, command, flags, family, data...)
}

// edit returns nil if the entry stays as it is.
func (review Review) edit(family uint8, entry nfnetlink.Attributes) *nl.NetlinkRequest {
	tuple := entry.Get(nl.CTA_TUPLE_ORIG)
	request := func(command int, data ...*nl.RtAttr) *nl.NetlinkRequest {
		return conntrackRequest(command, unix.NLM_F_ACK, family, append(data,
			nl.NewRtAttr(nl.CTA_TUPLE_ORIG|unix.NLA_F_NESTED, slices.Clone(tuple)),
			nl.NewRtAttr(nl.CTA_ZONE, slices.Clone(entry.Get(nl.CTA_ZONE))))...)
	}
	if review == nil {
		return request(nl.IPCTNL_MSG_CT_DELETE)
	}
	mark := entry.Get(nl.CTA_MARK).Number() & iptables.RevokedMark
	if entry.Get(nl.CTA_STATUS).Number()&statusExpected != 0 || review(readOpening(family, tuple), mark != 0) == (mark != 0) {
		return nil
	}
	return request(nl.IPCTNL_MSG_CT_NEW,
		nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(mark^iptables.RevokedMark)),
		nl.NewRtAttr(ctaMarkMask, nl.BEUint32Attr(iptables.RevokedMark)))
}

func readOpening(family uint8, tuple nfnetlink.Attributes) iptables.Opening {
	addresses, transport := tuple.Get(nl.CTA_TUPLE_IP), tuple.Get(nl.CTA_TUPLE_PROTO)
	source, destination, icmpType, icmpCode := nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST, ctaProtoICMPType, ctaProtoICMPCode
	if family == unix.AF_INET6 {
		source, destination, icmpType, icmpCode = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST, ctaProtoICMPv6Type, ctaProtoICMPv6Code
	}
	end := func(address, port int) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(addresses.Get(address))
		return netip.AddrPortFrom(addr, uint16(transport.Get(port).Number()))
	}
	return iptables.Opening{
		Protocol: model.Protocol(transport.Get(nl.CTA_PROTO_NUM).Number()),
		Source:   end(source, nl.CTA_PROTO_SRC_PORT), Destination: end(destination, nl.CTA_PROTO_DST_PORT),
		ICMPType: uint8(transport.Get(icmpType).Number()), ICMPCode: uint8(transport.Get(icmpCode).Number()),
	}
}
