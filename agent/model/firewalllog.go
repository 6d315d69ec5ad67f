package model

import (
	"cmp"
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

// AttachFirewallLogs picks out the logs of a router that has its firewall groups.
func (r *Router) AttachFirewallLogs(all []FirewallLog) {
	found := map[PortID]InterfaceLogs{}
	for _, port := range r.Interfaces {
		own := InterfaceLogs{Interface: port.ID}
		for _, l := range all {
			if l.covers(port) {
				own.Logs = append(own.Logs, l.Log)
			}
		}
		if own.Logs == nil {
			continue
		}
		slices.SortFunc(own.Logs, func(a, b Log) int { return cmp.Compare(a.ID, b.ID) })
		found[port.ID], r.Services.FirewallLogs = own, found
		for _, snat := range r.SNATPorts {
			if snat.Network == port.Network && snat.Firewall != nil && snat.Firewall.ID == port.Firewall.ID {
				found[snat.ID] = own
			}
		}
	}
}
