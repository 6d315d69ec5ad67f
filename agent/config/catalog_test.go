package config

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite the tables of docs/reference/options.md")

// The stock agents register these through code that they share with the server and its libraries. Shunt has no use for
// them, and so no definition.
var (
	idleSections = strings.Fields(`cli_script dhcp ironic local_ip nova oslo_concurrency oslo_messaging_metrics
		oslo_messaging_notifications oslo_middleware oslo_policy oslo_versionedobjects placement privsep privsep_conntrack
		privsep_dhcp_release privsep_link privsep_namespace privsep_ovs_vsctl profiler quotas service_providers`)
	idleLogOptions = strings.Fields(`default_log_levels fatal_deprecations instance_format instance_uuid_format log_rotate_interval
		log_rotate_interval_type logging_context_format_string logging_debug_format_suffix logging_default_format_string
		logging_exception_prefix logging_user_identity_format max_logfile_count max_logfile_size_mb publish_errors
		rate_limit_burst rate_limit_except_level rate_limit_interval use_eventlog`)
	idleServerOptions = strings.Fields(`agent_down_time allow_bulk api_extensions_path api_paste_config api_workers
		auth_strategy backlog base_mac bind_host bind_port client_socket_timeout core_plugin default_availability_zones
		dhcp_agent_notification dhcp_lease_duration dhcp_load_type dns_domain enable_new_agents enable_traditional_dhcp
		executor_thread_pool_size external_dns_driver filter_validation global_physnet_mtu http_retries ipam_driver
		ipv6_pd_enabled max_dns_nameservers max_header_line max_subnet_host_routes network_link_prefix
		notify_nova_on_port_data_changes notify_nova_on_port_status_changes pagination_max_limit retry_until_window
		rpc_ping_enabled rpc_state_report_workers rpc_workers send_events_interval service_plugins setproctitle tcp_keepidle
		use_ssl vlan_transparent wsgi_default_pool_size wsgi_keep_alive wsgi_log_format wsgi_server_debug`)
)

func optionTables() string {
	var page strings.Builder
	for _, part := range []struct {
		title  string
		groups []group
	}{{"Both agents", processOptions}, {"The broker", brokerOptions}, {"L2 agent", switchOptions}, {"L3 agent", routerOptions}} {
		fmt.Fprintf(&page, "## %s\n\n| Option | Default | Status | Note |\n|---|---|---|---|\n", part.title)
		for _, group := range part.groups {
			for _, d := range group.options {
				fallback := strings.TrimPrefix(d.fallback, none)
				if fallback != "" {
					fallback = "`" + fallback + "`"
				}
				fmt.Fprintf(&page, "| `%s` | %s | %s | %s |\n", key{group.section, d.name}, fallback, d.support, d.note)
			}
		}
		page.WriteString("\n")
	}
	page.WriteString("## Shared with other services\n\n| Options | Names | Status |\n|---|---|---|\n")
	row := func(title string, names []string) {
		fmt.Fprintf(&page, "| %s | `%s` | %s |\n", title, strings.Join(names, "`, `"), noEffect)
	}
	row("`[DEFAULT]`, of oslo.log", idleLogOptions)
	row("`[DEFAULT]`, of the server", idleServerOptions)
	row("Whole sections", idleSections)
	return page.String()
}

func TestManualEqualsTheCatalog(t *testing.T) {
	const path, marker = "../../docs/reference/options.md", "<!-- The rest is written by: go test ./agent/config -update -->\n\n"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	prose, tables, _ := strings.Cut(string(page), marker)
	if *update {
		if err := os.WriteFile(path, []byte(prose+marker+optionTables()), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if diff := cmp.Diff(optionTables(), tables); diff != "" {
		t.Errorf("run the test with -update; -catalog +manual:\n%s", diff)
	}
}

// Some options are read only when another is on.
const everythingOn = `[DEFAULT]
transport_url = rabbit://
use_syslog = true
[ovs]
igmp_snooping_enable = true
ovsdb_connection = ssl:127.0.0.1:6640
ssl_ca_cert_file = a
ssl_cert_file = b
ssl_key_file = c
[oslo_messaging_rabbit]
use_queue_manager = true
[metadata_rate_limiting]
rate_limit_enabled = true
`

// readAll returns what keeps each agent from starting.
func readAll(c *Config) map[agents]error {
	_, logging := c.Logging("agent")
	_, rpc := c.RPC()
	_, runDir := c.RunDir()
	_, fastPath := c.FastPath()
	common := errors.Join(logging, rpc, runDir, fastPath)
	node, l2 := c.Switch()
	_, providers := c.ResourceProviders(node)
	_, l2Monitoring := c.SwitchMonitoring()
	_, l3 := c.Router()
	_, l3Monitoring := c.RouterMonitoring()
	return map[agents]error{l2Only: errors.Join(common, l2, providers, l2Monitoring), l3Only: errors.Join(common, l3, l3Monitoring)}
}

// A reference to nothing is an error in exactly those options that are read.
func TestCatalogSaysWhatTheAgentsDo(t *testing.T) {
	for _, group := range catalog {
		for _, d := range group.options {
			k, written := key{group.section, d.name}, "$nothing"
			if d.support == refusedIfSet {
				written = "true"
			}
			config := load(t, everythingOn, fmt.Sprintf("[%s]\n%s = %s\n", k.section, k.name, written))
			for agent, err := range readAll(config) {
				switch named := strings.Contains(fmt.Sprint(err), k.String()+":"); {
				case d.support == noEffect && err != nil:
					t.Errorf("%s is without effect, but stops the %s agent: %v", k, agent, err)
				case d.support != noEffect && !named && (group.agents == agent || group.agents == bothAgents):
					t.Errorf("%s is %s, but the %s agent ignores it", k, d.support, agent)
				}
			}
		}
	}
}

// stockOptions registers what both agents do up to their main loops, and prints it with the values that the files give.
const stockOptions = `
import json, sys
from oslo_config import cfg
from oslo_messaging import server
from oslo_messaging.rpc import client, dispatcher
from neutron.agent import l3_agent
from neutron.common import config
l3_agent.register_opts(cfg.CONF)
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
	"ha_vrrp_advert_int = +4\r\nrabbit_ha_queues = ON\r\n[AGENT]\r\ntunnel_types = \"vxlan, gre,\"\r\ndscp =\r\n" +
	"[agent]\r\nreport_interval = 2.5\r\nextensions =\r\n[Ovs]\r\novs_integration_bridge = br-$$\r\nlocal_ip = 2001:db8::1\r\n" +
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
	// Zed has no default for the driver, and an empty broker URL, where Shunt follows later releases or wants one.
	// It counts processors for the threads, and has numbers in the inventories' defaults, where a file gives text.
	// It neither filters nor checks the broker's name unless it is told to.
	otherDefault := strings.Fields(`interface_driver transport_url ha_keepalived_state_change_server_threads
		resource_provider_inventory_defaults resource_provider_packet_processing_inventory_defaults
		firewall_driver ssl_enforce_hostname_verification`)
	idle := slices.Concat(idleLogOptions, idleServerOptions, []string{"config_file", "config_dir"})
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
