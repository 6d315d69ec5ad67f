package events

import (
	"shunt/agent/admin"
	"shunt/agent/policy"
	"shunt/flows"
)

// nameFirewallRule gives an event the rule by which the port's firewall group has allowed or refused its packet.
func (s *subject) nameFirewallRule(event *admin.Event, report flows.Report, packet policy.Packet) {
	if s.port == nil || s.port.Firewall == nil || report.Reason != "" && !report.ByGroup {
		return
	}
	direction := report.Direction
	if report.Reply {
		direction, packet.Source, packet.Destination = direction.Opposite(), packet.Destination, packet.Source
	}
	event.FirewallGroup, event.FirewallGroupName = s.port.Firewall.ID, s.port.Firewall.Name
	// The rules may have changed since the packet met them.
	if rule := policy.OfFirewall(s.port.Firewall, direction).Evaluate(packet, nil); (rule.Action != policy.Allow) == report.ByGroup {
		event.FirewallRule = rule.ID
	}
}
