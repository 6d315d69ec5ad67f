// Package metadata leads guests' requests for their metadata to a proxy in the router, which passes them on to the
// metadata agent.
package metadata

import (
	"fmt"
	"net/netip"

	"shunt/agent/haproxy"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// Share is a plan.Extension. The requests end in the namespace, so the fast path never sees one routed.
func Share(in plan.Input) plan.Share {
	// No path leads to a link-local address.
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	if in.Role == plan.SNAT {
		return share
	}
	id, settings := in.Router.ID, &in.Settings.Metadata
	for _, address := range []netip.Addr{model.MetadataIPv4, model.MetadataIPv6} {
		family := model.FamilyOf(address)
		request := fmt.Sprintf("-d %s -i %s+ -p tcp -m tcp --dport 80", netip.PrefixFrom(address, address.BitLen()), model.InterfacePrefix)
		share.AddRule(family, "mangle", "PREROUTING", "%s -j MARK --set-xmark %#x/0xffff", request, settings.Mark)
		if settings.Enabled {
			// Only a request that was redirected reaches the proxy's port.
			share.AddRule(family, "nat", "PREROUTING", "%s -j REDIRECT --to-ports %d", request, settings.Port)
			share.AddRule(family, "filter", "INPUT", "-m mark --mark %#x/0xffff -j ACCEPT", settings.Mark)
			share.AddRule(family, "filter", "INPUT", "-p tcp -m tcp --dport %d -j DROP", settings.Port)
		}
	}
	proxy := haproxy.Proxy{Router: id}
	switch {
	case settings.Enabled && in.IPv6:
		proxy.Binds = []string{fmt.Sprint(":::", settings.Port)}
	case settings.Enabled:
		proxy.Binds = []string{fmt.Sprint("0.0.0.0:", settings.Port)}
	}
	share.Daemons = []model.Daemon{proxy.Daemon(settings, in.Settings.Daemons.PIDDir)}
	return share
}
