package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/router"
)

// TolerateBypass lets TCP connections of the current namespace live although conntrack sees only a few of their
// segments. It must not judge resets by what it last saw, nor give up on data whose acknowledgement went around it.
// For iptables it must not check windows either; OVS turns that off for its own connections.
func TolerateBypass(iptables bool) error {
	const tcp = "net/netfilter/nf_conntrack_tcp_"
	established, err := sysctl.Get(tcp + "timeout_established")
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
	for _, setting := range sysctls {
		if _, err := sysctl.Set(setting.Path, setting.Value); err != nil {
			return err
		}
	}
	return nil
}

// AssignsHelpers reports whether conntrack gives connections a helper without being asked. Linux 6.0 dropped that.
func AssignsHelpers() bool {
	value, err := sysctl.Get("net/netfilter/nf_conntrack_helper")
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
	socket, err := openConntrack()
	if err != nil {
		return err
	}
	defer socket.Close()
	for _, connection := range connections {
		if _, err := socket.execute(connection.expiry()); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("expire the connection from %s to %s: %w", connection.Source, connection.Destination, err)
		}
	}
	return nil
}

// ExpireConnections is the function of that name, run in a router's namespace.
func (n *Node) ExpireConnections(id model.RouterID, connections []TCPConnection) error {
	ns, err := netns.Open(id.Namespace())
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(func() error { return ExpireConnections(connections) })
}

// expiry is written by hand because netlink.ConntrackUpdate cannot name a zone, and overwrites the mark.
func (c TCPConnection) expiry() *nl.NetlinkRequest {
	request := tupleRequest(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK, model.Tuple{Protocol: model.TCP, Source: c.Source, Destination: c.Destination})
	request.AddData(nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(uint16(c.Zone))))
	request.AddData(nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(resetTimeout)))
	return request
}
