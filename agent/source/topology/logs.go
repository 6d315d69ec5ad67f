package topology

import (
	"slices"

	"shunt/agent/model"
)

// Log asks for a record of what security groups or a firewall group decide, or of a router's SNAT, as
// a log of Neutron's logging API does.
type Log struct {
	Name string `yaml:"name"`
	// Event is "accept", "drop" or "all", which is the default.
	Event string `yaml:"event,omitempty"`
	// A log that names none of these four is for every port's security groups.
	Port          string `yaml:"port,omitempty"`
	SecurityGroup string `yaml:"security_group,omitempty"`
	Router        string `yaml:"router,omitempty"`
	FirewallGroup string `yaml:"firewall_group,omitempty"`
	Project       string `yaml:"project,omitempty"`
}

func (l Log) isForPorts() bool { return l.Router == "" && l.FirewallGroup == "" }

func (l Log) toModel() model.Log {
	return model.Log{ID: model.LogID(l.Name), Project: l.Project, Accepted: l.Event != "drop", Dropped: l.Event != "accept", Group: model.GroupID(l.SecurityGroup)}
}

func (f *File) firewallLogs() (logs []model.FirewallLog) {
	for _, l := range f.Logs {
		if l.FirewallGroup != "" {
			logs = append(logs, model.FirewallLog{Log: l.toModel(), Firewall: model.FirewallGroupID(l.FirewallGroup)})
		}
	}
	return logs
}

// logsOf returns a port's logs, in the order of the file.
func (f *File) logsOf(port *model.Port) (logs []model.Log) {
	for _, l := range f.Logs {
		group := model.GroupID(l.SecurityGroup)
		if port.Filtered() && l.isForPorts() && (l.Port == string(port.ID) || l.Port == "" && (group == "" || slices.Contains(port.Groups, group))) {
			logs = append(logs, l.toModel())
		}
	}
	return logs
}

// maxLogs bounds the time in which each is matched against each port.
const maxLogs = 1024

func (c *checker) logs(f *File) {
	logs := f.Logs
	if len(logs) > maxLogs {
		c.add("logs", "has %d entries; at most %d are allowed", len(logs), maxLogs)
		return
	}
	for i, l := range logs {
		at := path("logs").index(i)
		c.declare("log", l.Name, at)
		if !slices.Contains([]string{"", "accept", "drop", "all"}, l.Event) {
			c.add(at.key("event"), "%.40q is not accept, drop or all", l.Event)
		}
		if l.Project != "" {
			c.name(l.Project, at.key("project"))
		}
		if !l.isForPorts() {
			c.routerLog(f, l, at)
			continue
		}
		if l.SecurityGroup != "" {
			refer(c, c.groups, "security_groups", l.SecurityGroup, at.key("security_group"))
		}
		if l.Port == "" {
			continue
		}
		switch port := refer(c, c.ports, "ports", l.Port, at.key("port")); {
		case port == nil:
		case !isTrue(port.PortSecurity):
			c.add(at.key("port"), "%s has no port security, so there is nothing to log", l.Port)
		case l.SecurityGroup != "" && !slices.Contains(port.SecurityGroups, l.SecurityGroup):
			c.add(at.key("port"), "%s is not in the security group %.128s", l.Port, l.SecurityGroup)
		}
	}
}

func (c *checker) routerLog(f *File, l Log, at path) {
	switch router := f.Router(l.Router); {
	case l.Port != "" || l.SecurityGroup != "" || l.Router != "" && l.FirewallGroup != "":
		c.add(at, "is for a router, for a firewall group or for security groups, and cannot name more than one kind")
	case l.Router == "":
		if f.FirewallGroup(l.FirewallGroup) == nil {
			c.add(at.key("firewall_group"), "%.128q is not in firewall_groups", l.FirewallGroup)
		}
	case router == nil:
		c.add(at.key("router"), "%.128q is not in routers", l.Router)
	case router.Gateway == nil || !isTrue(router.Gateway.SNAT):
		c.add(at.key("router"), "%s has no SNAT, so there is nothing to log", l.Router)
	case l.Event == "drop":
		c.add(at.key("event"), "must be accept or all, since SNAT drops nothing")
	}
}
