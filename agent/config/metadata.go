package config

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"shunt/agent/model"
)

func (r *reader) metadata(stateDir string) model.MetadataSettings {
	metadata := r.proxy(stateDir, r.option(defaultSection, "enable_metadata_proxy").boolean())
	metadata.Port = r.option(defaultSection, "metadata_port").port()
	metadata.Mark = r.option(defaultSection, "metadata_access_mark").mark()
	return metadata
}

// proxy returns what the proxies of routers and of networks have in common.
func (r *reader) proxy(stateDir string, enabled bool) model.MetadataSettings {
	socket := r.option(defaultSection, "metadata_proxy_socket")
	metadata := model.MetadataSettings{Enabled: enabled, ConfigDir: filepath.Join(stateDir, "ns-metadata-proxy")}
	if metadata.Enabled {
		metadata.Socket = socket.daemonPath()
		metadata.User = r.option(defaultSection, "metadata_proxy_user").account("user", os.Geteuid(), userName)
		metadata.Group = r.option(defaultSection, "metadata_proxy_group").account("group", os.Getegid(), groupName)
		metadata.Timeouts, metadata.RateLimit = r.proxyTimeouts(), r.proxyRateLimit()
	}
	return metadata
}

// proxySeconds returns a time that haproxy can hold, which counts milliseconds in 31 bits.
func (o option) proxySeconds() time.Duration {
	return time.Duration(o.integer(1, math.MaxInt32/1000)) * time.Second
}

func (r *reader) proxyTimeouts() model.ProxyTimeouts {
	timeout := func(name string) time.Duration { return r.option("metadata_haproxy", "timeout_"+name).proxySeconds() }
	return model.ProxyTimeouts{
		Request: timeout("http_request"), Connect: timeout("connect"), Client: timeout("client"), Server: timeout("server"),
		KeepAlive: timeout("http_keep_alive"),
	}
}

func (r *reader) proxyRateLimit() *model.ProxyRateLimit {
	option := func(name string) option { return r.option("metadata_rate_limiting", name) }
	if !option("rate_limit_enabled").boolean() {
		return nil
	}
	window := func(name string) model.RequestWindow {
		return model.RequestWindow{
			Length: option(name + "_window_duration").proxySeconds(), Requests: option(name+"_query_rate_limit").integer(1, math.MaxInt32),
		}
	}
	limit, versions := &model.ProxyRateLimit{Base: window("base"), Burst: window("burst")}, option("ip_versions")
	var families []model.Family
	for _, version := range versions.entries() {
		if versions.part(version).choice("4", "6") == "6" {
			families = append(families, model.IPv6)
		} else {
			families = append(families, model.IPv4)
		}
	}
	if families = slices.Compact(families); len(families) != 1 {
		versions.warn("must name exactly one IP version; as under the stock agent, no rate is limited")
		return nil
	}
	limit.Family = families[0]
	return limit
}
