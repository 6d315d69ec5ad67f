package config_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/config"
	"shunt/agent/model"
)

func routerSettings(t *testing.T, text string) (model.RouterSettings, []string, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "l3_agent.ini")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	conf, err := config.Load([]config.Source{{Path: path}})
	if err != nil {
		t.Fatal(err)
	}
	settings, err := conf.Router()
	return settings, conf.Warnings(), err
}

func TestRouterSettings(t *testing.T) {
	got, warnings, err := routerSettings(t, `[DEFAULT]
host = net1
state_path = /srv/neutron
interface_driver = neutron.agent.linux.interface.OVSInterfaceDriver
ovs_use_veth = True
ipv6_gateway = fe80::1
external_ingress_mark = 0x20
metadata_proxy_user = 0
metadata_proxy_group = neutron
radvd_user = radvd
agent_mode = dvr_snat
ha_vrrp_auth_password = "a b"
ha_vrrp_advert_int = 1
ha_vrrp_health_check_interval = 5
ha_conntrackd_enabled = true
ha_conntrackd_group = 4000
[AGENT]
extensions = fip_qos, snat_log, port_forwarding
check_child_processes_action = exit
[metadata_haproxy]
timeout_server = 90
[metadata_rate_limiting]
rate_limit_enabled = true
ip_versions = 6
base_window_duration = 60
burst_query_rate_limit = 3
`)
	if err != nil {
		t.Fatal(err)
	}
	want := model.RouterSettings{
		Host: "net1", InterfaceDriver: "neutron.agent.linux.interface.OVSInterfaceDriver", UseVeth: true, InternalOnlyRouters: true,
		Mode: model.ModeDVRSNAT, StateDir: "/srv/neutron",
		HA: model.HASettings{
			ConfigDir: "/srv/neutron/ha_confs", AuthType: "PASS", AuthPassword: "a b", NoTrack: true,
			AdvertInterval: time.Second, HealthCheckInterval: 5 * time.Second,
			Conntrackd: model.ConntrackdSettings{
				Enabled: true, HashSize: 32768, HashLimit: 131072, UnixBacklog: 20, EventBuffer: 262142, MaxEventBuffer: 655355,
				SendBuffer: 24985600, ReceiveBuffer: 24985600, Multicast: netip.MustParseAddr("225.0.0.50"), BasePort: 4000,
			},
		},
		Extensions:  model.RouterExtensions{PortForwarding: true, FloatingIPQoS: true, SNATLog: true},
		NetworkLog:  &model.NetworkLogSettings{RateLimit: 100, BurstLimit: 25},
		IPv6Gateway: netip.MustParseAddr("fe80::1"), ExternalMark: 0x20, RandomFully: true, SyncInterval: 20 * time.Second,
		Metadata: model.MetadataSettings{
			Enabled: true, Port: 9697, Mark: 1, Socket: "/srv/neutron/metadata_proxy", User: "root", Group: "neutron",
			ConfigDir: "/srv/neutron/ns-metadata-proxy",
			Timeouts: model.ProxyTimeouts{
				Request: 30 * time.Second, Connect: 30 * time.Second, Client: 32 * time.Second, Server: 90 * time.Second, KeepAlive: 30 * time.Second,
			},
			RateLimit: &model.ProxyRateLimit{
				Family: model.IPv6, Base: model.RequestWindow{Length: time.Minute, Requests: 10}, Burst: model.RequestWindow{Length: 10 * time.Second, Requests: 3},
			},
		},
		VPN:            model.VPNSettings{ConfigDir: "/srv/neutron/ipsec", DefaultsDir: "/etc/strongswan.d", StatusInterval: time.Minute},
		Advertisements: model.AdvertisementSettings{ConfigDir: "/srv/neutron/ra", MinInterval: 30 * time.Second, MaxInterval: 100 * time.Second, User: "radvd"},
		Daemons: model.DaemonSettings{
			PIDDir: "/srv/neutron/external/pids", KillScripts: "/etc/neutron/kill_scripts/", CheckInterval: time.Minute, ExitOnDeath: true,
		},
	}
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}), cmpopts.IgnoreTypes(model.OVSSettings{})); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
	if len(warnings) != 0 {
		t.Errorf("warnings %q, want none", warnings)
	}
}

func TestRouterSettingsThatAreRefused(t *testing.T) {
	for line, want := range map[string]string{
		"ha_vrrp_auth_password = a\tb":                                         "control character",
		"ha_vrrp_advert_int = 0":                                               "from 1 to 255",
		"ha_conntrackd_group = 65281":                                          "from 1 to 65280",
		"ha_conntrackd_ipv4_mcast_addr = 10.0.0.1":                             "multicast",
		"agent_mode = fast":                                                    `"fast" is not one of`,
		"interface_driver = linuxbridge":                                       `"linuxbridge" is not`,
		"[agent]\nextensions = vpnaas":                                         `LibreSwanDriver" is not the VPN driver that Shunt implements`,
		"metadata_access_mark = 0x10000":                                       "a mark from 0x1 to 0xffff",
		"metadata_access_mark = 0x2":                                           "must differ from metadata_access_mark",
		"ipv6_gateway = 10.0.0.1":                                              "an IPv6 address",
		"metadata_proxy_socket = /a b":                                         "a path without spaces",
		"metadata_proxy_user = root\n daemon":                                  "metadata_proxy_user",
		"[metadata_haproxy]\ntimeout_client = 0":                               "from 1 to 2147483",
		"[metadata_rate_limiting]\nrate_limit_enabled = true\nip_versions = 5": `"5" is not one of`,
		"min_rtr_adv_interval = 90":                                            "three quarters",
	} {
		if _, _, err := routerSettings(t, "[DEFAULT]\n"+line+"\n"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", line, err, want)
		}
	}
}

func TestARateLimitForBothIPVersionsIsNone(t *testing.T) {
	got, warnings, err := routerSettings(t, "[metadata_rate_limiting]\nrate_limit_enabled = true\nip_versions = 4,6\n")
	if err != nil || got.Metadata.RateLimit != nil || len(warnings) != 1 || !strings.Contains(warnings[0], "exactly one IP version") {
		t.Errorf("the limit is %+v (%v), with the warnings %q", got.Metadata.RateLimit, err, warnings)
	}
}

func TestRoutersAreRepairedWithinTheBound(t *testing.T) {
	for written, want := range map[string]time.Duration{
		"":                         model.MaxRepairInterval,
		"periodic_interval = 3600": model.MaxRepairInterval,
		"periodic_interval = 5":    5 * time.Second,
		"periodic_interval = 0":    0,
	} {
		got, _, err := routerSettings(t, "[DEFAULT]\n"+written+"\n")
		if err != nil || got.SyncInterval != want || got.SyncInterval >= model.RepairBound {
			t.Errorf("with %q routers are checked every %s (%v), want %s", written, got.SyncInterval, err, want)
		}
	}
}
