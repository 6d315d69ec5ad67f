package topology

import (
	"fmt"

	"shunt/agent/model"
)

// FirewallGroup filters the router interfaces and the ports that name it.
type FirewallGroup struct {
	Name    string `yaml:"name"`
	Project string `yaml:"project,omitempty"`
	// AdminUp is true when nil. A group that is down lets nothing through.
	AdminUp *bool          `yaml:"admin_up,omitempty"`
	Ingress []FirewallRule `yaml:"ingress,omitempty"`
	Egress  []FirewallRule `yaml:"egress,omitempty"`
}

// FirewallRule gives an action to one kind of traffic. What it leaves out matches everything, except for Family.
type FirewallRule struct {
	Action model.FirewallAction `yaml:"action"`
	// Family, when empty, is IPv6 if a prefix or the protocol says so, and IPv4 otherwise.
	Family           Family    `yaml:"family,omitempty"`
	Protocol         Protocol  `yaml:"protocol,omitempty"`
	Source           Prefix    `yaml:"source,omitempty"`
	Destination      Prefix    `yaml:"destination,omitempty"`
	SourcePorts      PortRange `yaml:"source_ports,omitempty"`
	DestinationPorts PortRange `yaml:"destination_ports,omitempty"`
	// Enabled is true when nil.
	Enabled *bool `yaml:"enabled,omitempty"`
}

// FirewallGroup returns the group of that name, or nil.
func (f *File) FirewallGroup(name string) *FirewallGroup {
	return find(f.FirewallGroups, func(g FirewallGroup) bool { return g.Name == name })
}

// firewallGroups converts each group when it is first asked for, so that its ports share it.
type firewallGroups struct {
	file      *File
	converted map[string]*model.FirewallGroup
}

func (f *File) firewallGroups() firewallGroups {
	return firewallGroups{f, map[string]*model.FirewallGroup{}}
}

// named returns nil for the empty name.
func (g firewallGroups) named(name string) *model.FirewallGroup {
	if name != "" && g.converted[name] == nil {
		written := g.file.FirewallGroup(name)
		g.converted[name] = &model.FirewallGroup{
			ID: model.FirewallGroupID(name), Project: written.Project, AdminUp: isTrue(written.AdminUp),
			Ingress: firewallRules(name+"-ingress", written.Ingress), Egress: firewallRules(name+"-egress", written.Egress),
		}
	}
	return g.converted[name]
}

// attachFirewalls completes a router whose interfaces are in the order of r's.
func (f *File) attachFirewalls(r *Router, router *model.Router) {
	groups, byPort := f.firewallGroups(), map[model.PortID]*model.FirewallGroup{}
	for i, written := range r.Interfaces {
		byPort[router.Interfaces[i].ID] = groups.named(written.FirewallGroup)
	}
	router.AttachFirewalls(byPort)
}

func firewallRules(list string, all []FirewallRule) (rules []model.FirewallRule) {
	for i, written := range all {
		rule := model.FirewallRule{
			ID: fmt.Sprintf("%s-%d", list, i), Action: written.Action, Disabled: !isTrue(written.Enabled),
			Family: written.family(), Protocol: model.Protocol(written.Protocol),
			Source: written.Source.Prefix, Destination: written.Destination.Prefix,
		}
		if rule.Family == model.IPv6 && rule.Protocol == model.ICMP {
			rule.Protocol = model.ICMPv6
		}
		if written.SourcePorts != (PortRange{}) {
			rule.SourcePorts = new(model.PortRange(written.SourcePorts))
		}
		if written.DestinationPorts != (PortRange{}) {
			rule.DestinationPorts = new(model.PortRange(written.DestinationPorts))
		}
		rules = append(rules, rule)
	}
	return rules
}

func (r *FirewallRule) family() model.Family {
	if r.Family == IPv6 || r.Family == "" && (r.Protocol == ICMPv6 || r.Source.Addr().Is6() || r.Destination.Addr().Is6()) {
		return model.IPv6
	}
	return model.IPv4
}

// maxFirewallGroups bounds the time in which they are looked up.
const maxFirewallGroups = 1024

func (c *checker) firewallGroups(f *File) {
	if len(f.FirewallGroups) > maxFirewallGroups {
		c.add("firewall_groups", "has %d entries; at most %d are allowed", len(f.FirewallGroups), maxFirewallGroups)
		return
	}
	groups := map[string]*FirewallGroup{}
	for i, group := range f.FirewallGroups {
		at := path("firewall_groups").index(i)
		c.declare("firewall group", group.Name, at)
		groups[group.Name] = &f.FirewallGroups[i]
		if group.Project != "" {
			c.name(group.Project, at.key("project"))
		}
		for j, rule := range group.Ingress {
			c.firewallRule(rule, at.key("ingress").index(j))
		}
		for j, rule := range group.Egress {
			c.firewallRule(rule, at.key("egress").index(j))
		}
	}
	attach := func(name string, at path) {
		if name != "" {
			refer(c, groups, "firewall_groups", name, at.key("firewall_group"))
		}
	}
	for i, port := range f.Ports {
		attach(port.FirewallGroup, path("ports").index(i))
	}
	for i, router := range f.Routers {
		for j, port := range router.Interfaces {
			attach(port.FirewallGroup, path("routers").index(i).key("interfaces").index(j))
		}
	}
}

func (c *checker) firewallRule(rule FirewallRule, at path) {
	if !rule.Action.Valid() {
		c.add(at.key("action"), "must be allow, deny or reject")
	}
	if rule.Protocol == ICMPv6 && rule.family() != model.IPv6 {
		c.add(at.key("protocol"), "icmpv6 does not fit an IPv4 rule")
	}
	end := func(key string, prefix Prefix, ports PortRange) {
		if prefix.IsValid() && !rule.family().Has(prefix.Prefix) {
			c.add(at.key(key), "%s does not fit an IPv%d rule", prefix, rule.family())
		}
		if ports != (PortRange{}) && rule.Protocol != TCP && rule.Protocol != UDP {
			c.add(at.key(key+"_ports"), "needs protocol tcp or udp")
		}
	}
	end("source", rule.Source, rule.SourcePorts)
	end("destination", rule.Destination, rule.DestinationPorts)
}
