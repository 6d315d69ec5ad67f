package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/xrash/smetrics"
)

// stockExtensions are those of the stock agents and of the projects that plug into them, implemented or not.
var stockExtensions = map[agents][]string{
	l2Only: {
		"qos", "log", "bagpipe", "bagpipe_bgpvpn", "dhcp", "dns_forwarder", "fdb", "fwaas_v2", "local_ip", "metadata_path",
		"sfc", "taas",
	},
	l3Only: {
		"port_forwarding", "fip_qos", "gateway_ip_qos", "snat_log", "fwaas_v2_log", "conntrack_helper", "fwaas_v2",
		"ndp_proxy", "vpnaas",
	},
}

// refuseExtension says why the agent own has no extension of that name.
func (o option) refuseExtension(name string, own agents) {
	other, command := l3Only, "l3-agent"
	if own == l3Only {
		other, command = l2Only, "l2-agent"
	}
	switch {
	case slices.Contains(stockExtensions[own], name):
		o.reject(name, "an extension that Shunt implements, and it may filter or steer traffic")
	case slices.Contains(stockExtensions[other], name):
		o.reject(name, fmt.Sprintf("an extension of the %s agent, but of the %s agent; to check that one's files, pass --agent %s",
			own, other, command))
	default:
		distance := func(known string) int { return smetrics.WagnerFischer(strings.ToLower(name), known, 1, 1, 1) }
		nearest := slices.MinFunc(stockExtensions[own], func(a, b string) int { return cmp.Compare(distance(a), distance(b)) })
		o.reject(name, fmt.Sprintf("a known extension of the %s agent; the nearest name is %q", own, nearest))
	}
}

// OnlyForRouters returns a setting that only the L3 agent reads, unless there is none, or there is also one that only
// the L2 agent reads.
func (c *Config) OnlyForRouters() (setting string, found bool) {
	for _, group := range catalog {
		for _, d := range group.options {
			k := key{group.section, d.name}
			switch value, set := c.lookup(k); {
			// Every Neutron service has a state_path, and the server a base_mac.
			case !set || d.name == "state_path" || d.name == "base_mac":
			case group.agents == l2Only:
				return "", false
			case group.agents == l3Only && setting == "":
				setting = value.origin + ": " + k.String()
			}
		}
	}
	return setting, setting != ""
}
