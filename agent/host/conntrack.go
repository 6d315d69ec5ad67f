package host

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/router"
)

// revocation is what is known of a namespace's conntrack entries.
type revocation struct {
	// checked is true while conntrack is known to hold nothing that the rules have revoked.
	checked bool
	// held has the external addresses that the namespace was seen to have or to translate since the last check.
	held map[netip.Addr]bool
}

func (p *pass) revocation() *revocation {
	if p.revocations[p.plan.Name] == nil {
		p.revocations[p.plan.Name] = &revocation{held: map[netip.Addr]bool{}}
	}
	return p.revocations[p.plan.Name]
}

// revokeConnections deletes the conntrack entries that would carry on a translation whose rule is gone.
func (p *pass) revokeConnections() error {
	state := p.revocation()
	for _, device := range p.plan.Devices {
		for _, address := range slices.Concat(device.Addresses, device.Virtual) {
			delete(state.held, address.Addr())
		}
	}
	for _, floating := range p.plan.View.FloatingIPs {
		delete(state.held, floating.Address)
	}
	retired := slices.Collect(maps.Keys(state.held))
	if p.plan.Part == model.PartFloating || (state.checked && len(retired) == 0) {
		return nil
	}
	// Only IPv4 is translated.
	err := p.ns.Do(func() error {
		_, err := netdev.Consistent(func() (uint, error) {
			return netlink.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, connectionFilter(p.plan.Revoked(retired)))
		})
		return err
	})
	if state.checked = err == nil; err != nil {
		return fmt.Errorf("delete revoked connections: %w", err)
	}
	clear(state.held)
	p.Retired = append(p.Retired, retired...)
	return nil
}

type connectionFilter func(router.Connection) bool

func (f connectionFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return f(router.Connection{
		Protocol:       model.Protocol(flow.Forward.Protocol),
		Source:         netip.AddrPortFrom(netdev.Addr(flow.Forward.SrcIP), flow.Forward.SrcPort),
		Destination:    netip.AddrPortFrom(netdev.Addr(flow.Forward.DstIP), flow.Forward.DstPort),
		NewSource:      netip.AddrPortFrom(netdev.Addr(flow.Reverse.DstIP), flow.Reverse.DstPort),
		NewDestination: netip.AddrPortFrom(netdev.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort),
	})
}
