package topology

import (
	"slices"

	"shunt/agent/model"
)

// Log asks for a record of what security groups decide, as a log of Neutron's logging API does.
type Log struct {
	Name string `yaml:"name"`
	// Event is "accept", "drop" or "all", which is the default.
	Event string `yaml:"event,omitempty"`
	// A log that names neither is for every port.
	Port          string `yaml:"port,omitempty"`
	SecurityGroup string `yaml:"security_group,omitempty"`
	Project       string `yaml:"project,omitempty"`
}

// logsOf returns a port's logs, in the order of the file.
func (f *File) logsOf(port *model.Port) (logs []model.Log) {
	for _, l := range f.Logs {
		group := model.GroupID(l.SecurityGroup)
		if port.Filtered() && (l.Port == string(port.ID) || l.Port == "" && (group == "" || slices.Contains(port.Groups, group))) {
			logs = append(logs, model.Log{ID: model.LogID(l.Name), Project: l.Project, Accepted: l.Event != "drop", Dropped: l.Event != "accept", Group: group})
		}
	}
	return logs
}

// maxLogs bounds the time in which each is matched against each port.
const maxLogs = 1024

func (c *checker) logs(logs []Log) {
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
