package model

import (
	"cmp"
	"net/netip"
	"slices"
)

// FirewallLog asks for a record of what firewall groups decide on routers' interfaces.
type FirewallLog struct {
	Log
	// A log is for Port, or else for the ports of Firewall, or else for those of all groups of its project.
	Port     PortID
	Firewall FirewallGroupID
}

func (l FirewallLog) covers(port RouterPort) bool {
	switch {
	case port.Firewall == nil:
		return false
	case l.Port != "":
		return l.Port == port.ID
	case l.Firewall != "":
		return l.Firewall == port.Firewall.ID
	default:
		return l.Project == port.Firewall.Project
	}
}

// InterfaceLogs are the logs of one interface, sorted by ID.
type InterfaceLogs struct {
	Interface PortID
	Logs      []Log
}

// AttachFirewallLogs picks out the logs of a router that has its firewall groups. An SNAT port gets those of every
// interface with which it shares a subnet, under the name of the first.
func (r *Router) AttachFirewallLogs(all []FirewallLog) {
	found := map[PortID]InterfaceLogs{}
	add := func(to, name PortID, log Log) {
		logs := slices.Concat(found[to].Logs, []Log{log})
		slices.SortFunc(logs, func(a, b Log) int { return cmp.Compare(a.ID, b.ID) })
		found[to], r.Services.FirewallLogs = InterfaceLogs{cmp.Or(found[to].Interface, name), slices.Compact(logs)}, found
	}
	for _, port := range r.Interfaces {
		inSubnet := func(address netip.Prefix) bool { return slices.ContainsFunc(port.Addresses, address.Overlaps) }
		for _, l := range all {
			if !l.covers(port) {
				continue
			}
			add(port.ID, port.ID, l.Log)
			for _, snat := range r.SNATPorts {
				if snat.Network == port.Network && slices.ContainsFunc(snat.Addresses, inSubnet) {
					add(snat.ID, port.ID, l.Log)
				}
			}
		}
	}
}
