package host

import (
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
)

// conntrackSocket carries the requests about single entries that the netlink package has no function for.
type conntrackSocket struct{ *nl.NetlinkSocket }

// openConntrack opens a socket in the current namespace.
func openConntrack() (conntrackSocket, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return conntrackSocket{}, fmt.Errorf("open a conntrack socket: %w", err)
	}
	return conntrackSocket{socket}, nil
}

func (s conntrackSocket) execute(request *nl.NetlinkRequest) ([][]byte, error) {
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: s.NetlinkSocket}}
	return request.Execute(unix.NETLINK_NETFILTER, 0)
}

// tupleRequest begins a request about the entry that has this tuple in either direction.
func tupleRequest(command, flags int, t model.Tuple) *nl.NetlinkRequest {
	family, source, destination := uint8(unix.AF_INET), nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	if t.Source.Addr().Is6() {
		family, source, destination = unix.AF_INET6, nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(source, t.Source.Addr().AsSlice())
	addresses.AddRtAttr(destination, t.Destination.Addr().AsSlice())
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{uint8(t.Protocol)})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(t.Source.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(t.Destination.Port()))

	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|command, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	request.AddData(tuple)
	return request
}
