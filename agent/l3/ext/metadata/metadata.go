// Package metadata leads guests' requests for their metadata to a proxy in the router, which passes them on to the
// metadata agent.
package metadata

import (
	"fmt"
	"net/netip"
	"path/filepath"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// Service is the proxy.
const Service model.Service = "haproxy"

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
	proxy := model.Daemon{
		Service:    Service,
		ConfigFile: filepath.Join(settings.ConfigDir, string(id)+".conf"),
		PIDFile:    filepath.Join(in.Settings.Daemons.PIDDir, string(id)+".pid.haproxy"),
		Marker:     "/" + string(id) + ".conf",
		NoReload:   true,
	}
	if settings.Enabled {
		proxy.Config, proxy.Args = haproxyConfig(id, proxy.PIDFile, settings, in.IPv6), []string{"-f", proxy.ConfigFile}
	}
	share.Daemons = []model.Daemon{proxy}
	return share
}

// haproxyConfig has the directives of the stock agent's proxy, so that a running one can be adopted as it is.
// The metadata agent trusts the two headers to say which tenant is asking, so a guest's own must never pass.
func haproxyConfig(id model.RouterID, pidFile string, metadata *model.MetadataSettings, ipv6 bool) string {
	bind := "0.0.0.0"
	if ipv6 {
		bind = "::"
	}
	return fmt.Sprintf(`global
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy-%[1]s
    user %[2]s
    group %[3]s
    maxconn 1024
    pidfile %[4]s
    daemon

defaults
    log global
    mode http
    option httplog
    option dontlognull
    option http-server-close
    option forwardfor
    retries 3
    timeout http-request 30s
    timeout connect 30s
    timeout client 32s
    timeout server 32s
    timeout http-keep-alive 30s

listen listener
    bind %[5]s:%[6]d
    server metadata %[7]s
    http-request del-header X-Neutron-Network-ID
    http-request set-header X-Neutron-Router-ID %[1]s
`, id, metadata.User, metadata.Group, pidFile, bind, metadata.Port, metadata.Socket)
}
