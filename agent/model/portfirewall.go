package model

// FirewallGroupDriver is firewall_l2_driver, the way in which firewall groups are enforced on VM ports.
type FirewallGroupDriver string

// The drivers. With the first, groups are reported as if they were in force, and filter nothing.
const (
	NoopGroupDriver FirewallGroupDriver = "noop"
	OVSGroupDriver  FirewallGroupDriver = "ovs"
)

// HasFirewall reports whether the node filters any port, by security groups or by firewall groups.
func (s SwitchSettings) HasFirewall() bool {
	return s.Firewall != NoFirewall || s.FirewallGroups == OVSGroupDriver
}

// Filters reports whether the node applies any rules to a port.
func (s SwitchSettings) Filters(p *Port) bool {
	return p.Filtered() && (s.Firewall != NoFirewall || p.Firewall != nil)
}

// AttachFirewall puts a VM's port behind its firewall group, if the node enforces that. Like the stock agent, one without
// security groups spares the ports that have no port security.
func (p *Port) AttachFirewall(group *FirewallGroup, node SwitchSettings) {
	alone := node.Firewall == NoFirewall
	if group != nil && node.FirewallGroups == OVSGroupDriver && (p.PortSecurity || !alone) {
		p.Firewall, p.FirewallOnly = group, alone || !p.PortSecurity
	}
}

// everything stands in for the security groups of a port that only its firewall group filters.
var everything = &SecurityGroup{Rules: []Rule{
	{Direction: Ingress, Family: IPv4}, {Direction: Ingress, Family: IPv6}, {Direction: Egress, Family: IPv4}, {Direction: Egress, Family: IPv6},
}}

// SecurityGroupsIn returns those of the known groups whose rules apply to the port. With FirewallOnly, that is one without
// an ID which allows everything.
func (p *Port) SecurityGroupsIn(known map[GroupID]*SecurityGroup) (groups []*SecurityGroup) {
	if p.FirewallOnly {
		return []*SecurityGroup{everything}
	}
	for _, id := range p.Groups {
		if group := known[id]; group != nil {
			groups = append(groups, group)
		}
	}
	return groups
}
