package l2

import (
	"strconv"

	"shunt/agent/ovs"
)

// ensurePatchFloods lets multicast and IGMP reports reach the other nodes although the integration bridge snoops.
// Tunnel networks have no querier whose packets would mark the way.
func (a *Agent) ensurePatchFloods(txn *ovs.Txn, b *bridge) {
	igmp := a.settings.IGMP
	if inner, exists := a.db.Interface(b.inner.name); exists && igmp.Snooping {
		txn.EnsurePortConfig(inner, map[string]string{
			"mcast-snooping-flood":         strconv.FormatBool(igmp.Flood),
			"mcast-snooping-flood-reports": strconv.FormatBool(igmp.FloodReports),
		})
	}
}
