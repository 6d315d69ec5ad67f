package l2

import (
	"cmp"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// addLogs matches the port against all logs of the cloud. The server would do that, but only for a port that is active
// already, and for a log of another project only when the log changes.
func (c *composition) addLogs() {
	q := cache.LogQuery.For(cache.SecurityGroupLogs)
	if !c.has(q) {
		c.port.Logs = c.former.Logs
		return
	}
	for _, log := range c.cache.Logs.In(q) {
		if (log.Accepted || log.Dropped) && c.isLoggedBy(log) {
			c.port.Logs = append(c.port.Logs, log.Log)
		}
	}
	slices.SortFunc(c.port.Logs, func(a, b model.Log) int { return cmp.Compare(a.ID, b.ID) })
}

// isLoggedBy takes a log that names neither a port nor a group for one of its project's ports, and of those in its
// project's groups.
func (c *composition) isLoggedBy(log *cache.Log) bool {
	switch {
	case log.Target != "":
		return log.Target == string(c.port.ID)
	case log.Group != "":
		return slices.Contains(c.port.Groups, log.Group)
	default:
		return log.Project == c.source.Project || slices.ContainsFunc(c.port.Groups, func(id model.GroupID) bool {
			group := c.cache.Groups.Get(string(id))
			return group != nil && group.Project == log.Project
		})
	}
}
