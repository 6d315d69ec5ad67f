package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/agent/router"
)

// TolerateBypass lets TCP connections of the current namespace live although conntrack sees only a few of their
// segments. It must not judge resets by what it last saw, nor give up on data whose acknowledgement went around it.
// For iptables it must not check windows either; OVS turns that off for its own connections.
func TolerateBypass(iptables bool) error {
	const tcp = "net/netfilter/nf_conntrack_tcp_"
	established, err := readSysctl(tcp + "timeout_established")
	if err != nil {
		return err
	}
	sysctls := []router.Sysctl{
		{Path: tcp + "ignore_invalid_rst", Value: "1"},
		{Path: tcp + "timeout_unacknowledged", Value: established},
		{Path: tcp + "timeout_max_retrans", Value: established},
	}
	if iptables {
		sysctls = append(sysctls, router.Sysctl{Path: tcp + "be_liberal", Value: "1"})
	}
	for _, sysctl := range sysctls {
		if _, err := setSysctl(sysctl); err != nil {
			return err
		}
	}
	return nil
}

// AssignsHelpers reports whether conntrack gives connections a helper without being asked. Linux 6.0 dropped that.
func AssignsHelpers() bool {
	value, err := readSysctl("net/netfilter/nf_conntrack_helper")
	return err == nil && value != "0"
}

// TCPConnection names a conntrack entry by a segment that was sent in either of its directions.
type TCPConnection struct {
	Zone                model.Zone
	Source, Destination netip.AddrPort
}

// resetTimeout is what Linux leaves, in seconds, to a connection in which it has seen an RST.
const resetTimeout = 10

// ExpireConnections lets conntrack entries of the current namespace time out as reset ones do. That is safer than
// deleting them: should a connection be alive after all, its next packet restores the timeout.
func ExpireConnections(connections []TCPConnection) error {
	if len(connections) == 0 {
		return nil
	}
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return fmt.Errorf("open a conntrack socket: %w", err)
	}
	defer socket.Close()
	sockets := map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	for _, connection := range connections {
		request := connection.expiry()
		request.Sockets = sockets
		if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("expire the connection from %s to %s: %w", connection.Source, connection.Destination, err)
		}
	}
	return nil
}

// ExpireConnections is the function of that name, run in a router's namespace.
func (n *Node) ExpireConnections(id model.RouterID, connections []TCPConnection) error {
	ns, err := openNamespace(id.Namespace())
	if err != nil {
		return err
	}
	defer ns.close()
	return ns.do(func() error { return ExpireConnections(connections) })
}

// expiry is written by hand because netlink.ConntrackUpdate cannot name a zone, and overwrites the mark.
func (c TCPConnection) expiry() *nl.NetlinkRequest {
	family, source, destination := uint8(unix.AF_INET), nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	if c.Source.Addr().Is6() {
		family, source, destination = unix.AF_INET6, nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	tuple := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(source, c.Source.Addr().AsSlice())
	addresses.AddRtAttr(destination, c.Destination.Addr().AsSlice())
	ports := tuple.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{unix.IPPROTO_TCP})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(c.Source.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(c.Destination.Port()))

	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	request.AddData(tuple)
	request.AddData(nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(uint16(c.Zone))))
	request.AddData(nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(resetTimeout)))
	return request
}
