package host

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/agent/router"
)

// revokeConnections deletes the conntrack entries that would carry on a translation whose rule is gone.
func (p *pass) revokeConnections(retired []netip.Addr) error {
	if p.connectionsChecked && len(retired) == 0 {
		return nil
	}
	// Only IPv4 is translated.
	err := p.ns.do(func() error {
		_, err := consistent(func() (uint, error) {
			return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, connectionFilter(p.plan.Revoked(retired)))
		})
		return err
	})
	if p.connectionsChecked = err == nil; err != nil {
		return fmt.Errorf("delete revoked connections: %w", err)
	}
	return nil
}

type connectionFilter func(router.Connection) bool

func (f connectionFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return f(router.Connection{
		Protocol:       model.Protocol(flow.Forward.Protocol),
		Source:         netip.AddrPortFrom(toAddr(flow.Forward.SrcIP), flow.Forward.SrcPort),
		Destination:    netip.AddrPortFrom(toAddr(flow.Forward.DstIP), flow.Forward.DstPort),
		NewSource:      netip.AddrPortFrom(toAddr(flow.Reverse.DstIP), flow.Reverse.DstPort),
		NewDestination: netip.AddrPortFrom(toAddr(flow.Reverse.SrcIP), flow.Reverse.SrcPort),
	})
}
