package config

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite the tables of docs/reference/options.md")

// The stock agents register these through code that they share with the server and its libraries. Shunt has no use for
// them, and so no definition.
var (
	idleSections = strings.Fields(`cli_script ironic nova oslo_concurrency oslo_messaging_metrics
		oslo_messaging_tracing oslo_middleware oslo_policy oslo_versionedobjects placement privsep
		privsep_conntrack privsep_dhcp_release privsep_link privsep_namespace privsep_ovs_vsctl profiler profiler_jaeger
		profiler_otlp quotas service_providers`)
	idleLogOptions = strings.Fields(`default_log_levels fatal_deprecations instance_format instance_uuid_format log_color log_rotate_interval
		log_rotate_interval_type logging_context_format_string logging_debug_format_suffix logging_default_format_string
		logging_exception_prefix logging_user_identity_format max_logfile_count max_logfile_size_mb publish_errors
		rate_limit_burst rate_limit_except_level rate_limit_interval use_eventlog`)
	idleServerOptions = strings.Fields(`agent_down_time allow_bulk api_extensions_path api_paste_config api_workers
		auth_strategy backlog bind_host bind_port client_socket_timeout core_plugin default_availability_zones
		dhcp_agent_notification dhcp_load_type enable_new_agents enable_signals enable_traditional_dhcp
		executor_thread_pool_size external_dns_driver filter_validation global_physnet_mtu http_retries ipam_driver
		ipv6_pd_enabled max_dns_nameservers max_header_line max_subnet_host_routes my_ip my_ipv6 network_link_prefix
		notify_nova_on_port_data_changes notify_nova_on_port_status_changes pagination_max_limit retry_until_window
		rpc_ping_enabled rpc_state_report_workers rpc_workers send_events_interval service_plugins setproctitle tcp_keepidle
		use_ssl vlan_qinq vlan_transparent wsgi_default_pool_size wsgi_keep_alive wsgi_log_format wsgi_server_debug`)
)

func optionTables() string {
	var page strings.Builder
	for _, part := range []struct {
		title  string
		groups []group
	}{{"All agents", processOptions}, {"The broker", brokerOptions}, {"L2 agent", switchOptions}, {"L3 agent", routerOptions},
		{"VPN", vpnOptions},
		{"DHCP agent", dhcpOptions}, {"Metadata agent", metadataOptions}, {"Metering agent", meteringOptions}} {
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
	_, dhcp := c.DHCP()
	_, dhcpMonitoring := c.DHCPMonitoring()
	_, metadata := c.MetadataAgent()
	_, metadataMonitoring := c.MetadataMonitoring()
	_, metering := c.Metering()
	_, _, notifying := c.Notifications()
	_, meteringMonitoring := c.MeteringMonitoring()
	return map[agents]error{
		meteringOnly: errors.Join(common, metering, notifying, meteringMonitoring),
		l2Only:       errors.Join(common, l2, providers, l2Monitoring), l3Only: errors.Join(common, l3, l3Monitoring),
		dhcpOnly: errors.Join(common, dhcp, dhcpMonitoring), metadataOnly: errors.Join(common, metadata, metadataMonitoring),
	}
}

// A reference to nothing is an error in exactly those options that are read.
func TestCatalogSaysWhatTheAgentsDo(t *testing.T) {
	for _, group := range catalog {
		for _, d := range group.options {
			k, written := key{group.section, d.name}, "$nothing"
			if d.support == refusedIfSet {
				written = "true"
			}
			// The L3 agent would refuse the extension that reads this option.
			var extensions string
			for name, section := range map[string]string{"fdb": "fdb", "dhcp": "dhcp", "dns_forwarder": "dns_forwarder", "metadata_path": "metadata", "log,snat_log": "network_log"} {
				if d.support == supported && (k.section == section || name == "dhcp" && k.name == "base_mac") {
					extensions = "[agent]\nextensions = " + name + "\n"
				}
			}
			config := load(t, everythingOn+extensions, fmt.Sprintf("[%s]\n%s = %s\n", k.section, k.name, written))
			for agent, err := range readAll(config) {
				switch named := strings.Contains(fmt.Sprint(err), k.String()+":"); {
				case d.support == noEffect && err != nil:
					t.Errorf("%s is without effect, but stops the %s agent: %v", k, agent, err)
				case d.support != noEffect && !named && (group.agents == agent || group.agents == bothAgents && (agent == l2Only || agent == l3Only)):
					t.Errorf("%s is %s, but the %s agent ignores it", k, d.support, agent)
				}
			}
		}
	}
}
