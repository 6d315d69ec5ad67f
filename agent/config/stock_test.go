//go:build e2e && stock

package config

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// stockOptions registers what the agents do up to their main loops, and prints it with the values that the files give.
const stockOptions = `
import json, sys
from oslo_config import cfg
from oslo_messaging import server
from oslo_messaging.rpc import client, dispatcher
from neutron.agent import l3_agent
from neutron.common import config
l3_agent.register_opts(cfg.CONF)
from neutron.agent import dhcp_agent
dhcp_agent.register_options(cfg.CONF)
from neutron.conf.agent.metadata import config as metadata
cfg.CONF.register_opts(metadata.UNIX_DOMAIN_METADATA_PROXY_OPTS + metadata.METADATA_PROXY_HANDLER_OPTS)
from neutron.conf.services import metering_agent
metering_agent.register_metering_agent_opts()
from neutron.agent.l3 import agent
from neutron.plugins.ml2.drivers.openvswitch.agent import main, ovs_neutron_agent
for options in client._client_opts, server._pool_opts, dispatcher._dispatcher_opts:
    cfg.CONF.register_opts(options)
config.init(sys.argv[1:])

found = []
for group, options in [(None, cfg.CONF._opts)] + [(name, g._opts) for name, g in cfg.CONF._groups.items()]:
    for name, info in options.items():
        deprecated = [[old.group or group or "DEFAULT", old.name or name] for old in info["opt"].deprecated_opts]
        found.append(dict(Section=group or "DEFAULT", Name=name, Value=(cfg.CONF[group] if group else cfg.CONF)[name], Deprecated=deprecated))
print(json.dumps(found, default=str))
`

const untidyFile = "[DEFAULT]\r\nstate_path = '/srv/$host'\r\nlogdir: ${external_pids}/log\r\nha_vrrp_advert_int = 3\r\n" +
	"ha_vrrp_advert_int = +4\r\nenable_metadata_proxy = OFF\r\n[AGENT]\r\ntunnel_types = \"vxlan, gre,\"\r\ndscp =\r\n" +
	"[agent]\r\nreport_interval = 2.5\r\nextensions =\r\n[Ovs]\r\nintegration_bridge = br-$$\r\nlocal_ip = 2001:db8::1\r\n" +
	"bridge_mappings = a:br-a,\r\n\tb:br-b\r\nresource_provider_hypervisors = br-a : one,br-b:two:2\r\n"

func TestCatalogAgreesWithTheStockAgents(t *testing.T) {
	sources := append(write(t, untidyFile), Source{t.TempDir(), true})
	python := exec.CommandContext(t.Context(), "/usr/bin/python3", "-c", stockOptions,
		"--config-file", sources[0].Path, "--config-dir", sources[1].Path)
	python.Stderr = t.Output()
	answer, err := python.Output()
	if err != nil {
		t.Fatalf("run the stock agents' code (Debian's python3-neutron): %v", err)
	}
	var stock []struct {
		Section, Name string
		Value         any
		Deprecated    [][2]string
	}
	if err := json.Unmarshal(answer, &stock); err != nil || len(stock) < len(definitions) {
		t.Fatalf("got %d options: %v", len(stock), err)
	}
	config, err := Load(sources)
	if err != nil {
		t.Fatal(err)
	}
	values := valuesAsJSON(t, config)
	// Zed has another driver and heartbeat_rate than later releases. Stock has an empty broker URL, counts processors for
	// the threads, and names its own program. It has numbers in some defaults where a file gives text. It neither filters
	// nor checks the broker's name unless it is told to.
	otherDefault := strings.Fields(`interface_driver transport_url ha_keepalived_state_change_server_threads
		resource_provider_inventory_defaults resource_provider_packet_processing_inventory_defaults
		firewall_driver ssl_enforce_hostname_verification heartbeat_rate processname ip_versions`)
	idle := slices.Concat(idleLogOptions, idleServerOptions, []string{"config_file", "config_dir", "shell_completion"})
	for _, option := range stock {
		k := key{sectionName(option.Section), option.Name}
		if k.section == rabbit {
			k, _ = rabbitOption(k.name)
		}
		if _, defined := definitions[k]; !defined {
			if !slices.Contains(idleSections, k.section) && (k.section != defaultSection || !slices.Contains(idle, k.name)) {
				t.Errorf("%s is not in the manual", k)
			}
			continue
		}
		if diff := cmp.Diff(option.Value, values[strings.ToLower(k.section)][k.name]); diff != "" && !slices.Contains(otherDefault, k.name) {
			t.Errorf("%s: -stock +Shunt:\n%s", k, diff)
		}
		for _, old := range option.Deprecated {
			if name := (key{sectionName(old[0]), old[1]}); !slices.Contains(deprecatedNames[k], name) {
				t.Errorf("%s is not read under its deprecated name %s", k, name)
			}
		}
	}
}
