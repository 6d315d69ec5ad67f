// Package metadata leads guests' requests for their metadata to a proxy in the router, which passes them on to the
// metadata agent.
package metadata

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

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
		// The stock agent limits the threads only from 2025.2 on, and logs more when it is being debugged.
		Optional: []string{"nbthread ", "log /dev/log "},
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
	tables, checks := rateLimit(metadata.RateLimit)
	return fmt.Sprintf(`global
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy-%[1]s
    user %[2]s
    group %[3]s
    maxconn 1024
    nbthread 2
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
%[8]s
%[9]slisten listener
    bind %[5]s:%[6]d
%[10]s    server metadata %[7]s
    http-request del-header X-Neutron-Network-ID
    http-request set-header X-Neutron-Router-ID %[1]s
`, id, metadata.User, metadata.Group, pidFile, bind, metadata.Port, metadata.Socket, timeouts(metadata.Timeouts), tables, checks)
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.0fs", d.Seconds()) }

func timeouts(t model.ProxyTimeouts) string {
	line := func(name string, d time.Duration) string { return "    timeout " + name + " " + seconds(d) + "\n" }
	return line("http-request", t.Request) + line("connect", t.Connect) + line("client", t.Client) + line("server", t.Server) +
		line("http-keep-alive", t.KeepAlive)
}

// rateLimit returns a table of recent requests for each window, and the listener's lines that count and refuse by them.
func rateLimit(limit *model.ProxyRateLimit) (tables, checks string) {
	if limit == nil {
		return "", ""
	}
	key, kept := "ip", seconds(max(limit.Base.Length, limit.Burst.Length))
	if limit.Family == model.IPv6 {
		key = "ipv6"
	}
	var refusals string
	for i, window := range []model.RequestWindow{limit.Base, limit.Burst} {
		table := [...]string{"base", "burst"}[i] + "_rate_limiter"
		tables += fmt.Sprintf("backend %s\n    stick-table type %s size 10k expire %s store http_req_rate(%s)\n\n", table, key, kept, seconds(window.Length))
		checks += fmt.Sprintf("    http-request track-sc%d src table %s\n", i, table)
		refusals += fmt.Sprintf("    http-request deny deny_status 429 if { src_http_req_rate(%s) gt %d }\n", table, window.Requests)
	}
	return tables, checks + refusals
}
