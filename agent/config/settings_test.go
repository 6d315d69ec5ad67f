package config

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/model"
)

const fullSwitchFile = `[DEFAULT]
host = cmp1.example.test
[OVS]
ovs_integration_bridge = br-i
tunnel_bridge = br-t
int_peer_patch_port = to-t
tun_peer_patch_port = to-i
local_ip = "192.0.2.7"
bridge_mappings = physnet1:br-ex,
    physnet2 : br-vlan,
datapath_type = netdev
ovsdb_connection = unix:/run/db.sock
ovsdb_timeout = 30
of_listen_address = ::1
of_listen_port = 6653
bridge_mac_table_size = 1000
igmp_snooping_enable = true
igmp_flood = false
[AGENT]
tunnel_types = vxlan, geneve, vxlan
extensions = qos
enable_distributed_routing = true
explicitly_egress_direct = true
vxlan_udp_port = 8472
l2_population = True
arp_responder = on
dont_fragment = no
tunnel_csum = 1
dscp = 10
drop_flows_on_start = YES
[securitygroup]
firewall_driver = neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver
permitted_ethertypes = 0x4008,0x88CC
[shunt]
ovs_run_dir = /run/ovs/
`

var addresses = cmpopts.EquateComparable(netip.Addr{})

func TestEverySwitchOptionIsRead(t *testing.T) {
	config := load(t, fullSwitchFile)
	got, err := config.Switch()
	if err != nil || len(config.Warnings()) > 0 {
		t.Fatal(err, config.Warnings())
	}
	want := model.SwitchSettings{
		Host: "cmp1.example.test",
		OVS: model.OVSSettings{
			Connection: "unix:/run/db.sock", Timeout: 30 * time.Second, RunDir: "/run/ovs",
			IntegrationBridge: "br-i", Datapath: model.UserspaceDatapath,
		},
		Controller:     "tcp:[::1]:6653",
		BridgeMappings: map[string]string{"physnet1": "br-ex", "physnet2": "br-vlan"},
		Tunnels: model.TunnelSettings{
			Types: []model.NetworkType{model.NetworkVXLAN, model.NetworkGeneve}, Bridge: "br-t", IntegrationPatch: "to-t", TunnelPatch: "to-i",
			LocalIP: netip.MustParseAddr("192.0.2.7"), VXLANPort: 8472, Checksum: true, TOS: "40",
			L2Population: true, ARPResponder: true,
		},
		Firewall:            model.OVSFirewall,
		PermittedEtherTypes: []model.EtherType{0x4008, 0x88cc},
		DropFlowsOnStart:    true, EgressDirect: true, DistributedRouting: true, QoS: true, MACTableSize: 1000,
		IGMP: model.IGMPSettings{Snooping: true, Flood: new(false)},
	}
	if diff := cmp.Diff(want, got, addresses); diff != "" {
		t.Error(diff)
	}
}

func TestTopologyNeedsNoFile(t *testing.T) {
	follow := func(topology Topology, texts ...string) (model.SwitchSettings, error) {
		config := load(t, texts...)
		config.FollowTopology(topology)
		return config.Switch()
	}
	tunnelled := Topology{
		TunnelAddress: netip.MustParseAddr("2001:db8::7"), TunnelTypes: []model.NetworkType{model.NetworkVXLAN, model.NetworkGRE},
		DistributedRouting: true, QoS: true,
	}
	got, err := follow(tunnelled)
	if err != nil || got.Firewall != model.OVSFirewall || got.Tunnels.LocalIP != tunnelled.TunnelAddress ||
		len(got.Tunnels.Types) != 2 || !got.DistributedRouting || !got.Tunnels.ARPResponder || !got.QoS {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, err = follow(Topology{}); err != nil || len(got.Tunnels.Types) != 0 || got.DistributedRouting || got.QoS {
		t.Errorf("without a tunnel address: got %+v, %v", got, err)
	}
	if _, err = follow(tunnelled, "[ovs]\nlocal_ip = 192.0.2.8\n"); err == nil {
		t.Error("a local_ip that no peer would send to was accepted")
	}
}

func TestOnlyAnExplicitChoiceTurnsTheFirewallOff(t *testing.T) {
	for _, c := range []struct {
		options  string
		want     model.Firewall
		warnings int
	}{
		{"", model.OVSFirewall, 0},
		{"enable_security_group = false", model.NoFirewall, 0},
		{"firewall_driver =", model.OVSFirewall, 0},
		{"firewall_driver = noop", model.NoFirewall, 0},
		{"firewall_driver = openvswitch", model.OVSFirewall, 0},
		{"firewall_driver = openvswitch\npermitted_ethertypes = 4008", model.OVSFirewall, 1},
		{"firewall_driver = iptables_hybrid", model.HybridFirewall, 0},
		{"firewall_driver = neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver", model.HybridFirewall, 0},
		{"firewall_driver = iptables_hybrid\nenable_security_group = false", model.NoFirewall, 0},
	} {
		config := load(t, "[securitygroup]\n"+c.options)
		if got, err := config.Switch(); err != nil || got.Firewall != c.want || len(config.Warnings()) != c.warnings {
			t.Errorf("%q: got %q, %v, warnings %q", c.options, got.Firewall, err, config.Warnings())
		}
	}
}

func TestRefusalNamesTheLineAndTheCause(t *testing.T) {
	for options, want := range map[string]string{
		"[securitygroup]\nfirewall_driver = openvswich": `"openvswich" is not a firewall driver`,
		"[agent]\nextensions = qos, taas":               `"taas"`,
		"[agent]\ntunnel_types = vxlan,vlan":            `"vlan" is not a tunnel type`,
		"[agent]\nbaremetal_smartnic = true":            "does not implement smart NIC",
		"[ovs]\nlocal_ip = fe80::1%eth0":                "a plain IPv4 or IPv6 address",
		"[DEFAULT]\nconfig_source = remote":             "move these into a file",
		"[agent]\nl2_population = true # yes":           "a comment needs a line of its own",
		"[agent]\nl2_population =":                      "is not true or false",
		"[agent]\ndscp = 64":                            "from 0 to 63",
		"[ovs]\nlocal_ip =":                             "must be set",
		"[ovs]\nlocal_ip = eth0":                        "is not an IP address",
		"[ovs]\nbridge_mappings = a:br-a,a:br-b":        "mapped twice",
		"[ovs]\nbridge_mappings = a:br-i":               "another use",
		"[ovs]\nbridge_mappings = br-ex":                "PHYSICAL_NETWORK:BRIDGE",
		"[ovs]\nintegration_bridge = --help":            "device name",
		"[ovs]\ndatapath_type = dpdk":                   "one of: system, netdev",
		"[fastpath]\nlease = 10":                        "from 0.1 to 8",
		"[fastpath]\nlease = NaN":                       "from 0.1 to 8",
		"[fastpath]\nmax_flows = 1000":                  "power of two",
		"[fastpath]\npin_path =":                        "must not be empty",
	} {
		config := load(t, fullSwitchFile, options)
		_, switchErr := config.Switch()
		_, fastErr := config.FastPath()
		got := fmt.Sprint(errors.Join(switchErr, fastErr))
		if !strings.Contains(got, "1.conf:2: [") || !strings.Contains(got, want) || strings.Contains(got, "\n") {
			t.Errorf("%q: got %q, want one error with %q", options, got, want)
		}
	}
}

func TestLogWarnsOfAnotherFirewall(t *testing.T) {
	config := load(t, fullSwitchFile, "[agent]\nextensions = qos,log\n[securitygroup]\nfirewall_driver = iptables_hybrid\n")
	for range 2 {
		if _, err := config.Switch(); err != nil {
			t.Fatal(err)
		}
	}
	if got := config.Warnings(); len(got) != 1 || !strings.Contains(got[0], "log") {
		t.Errorf("got %q", got)
	}
}

func TestOptionInTheWrongCaseIsAWarning(t *testing.T) {
	for _, text := range []string{"[DEFAULT]\nHost = other\n", "[default]\nhost = other\n"} {
		config := load(t, text)
		host, err := config.Host()
		if got := fmt.Sprint(config.Warnings()); err != nil || host == "other" || !strings.Contains(got, "write [DEFAULT] host") {
			t.Errorf("%q: got host %q, %v, warnings %s", text, host, err, got)
		}
	}
}

func TestFastPath(t *testing.T) {
	for options, want := range map[string]model.FastPathSettings{
		"": {PinPath: model.DefaultPinPath, Lease: model.DefaultLease, MaxFlows: model.DefaultMaxFlows},
		"enabled = true\npin_path = /bpf/x\nlease = 0.1\nmax_flows = 1024\nuplink_xdp = true": {
			Enabled: true, PinPath: "/bpf/x", Lease: 100 * time.Millisecond, MaxFlows: 1024, UplinkXDP: true,
		},
	} {
		if got, err := load(t, "[fastpath]\n"+options).FastPath(); got != want || err != nil {
			t.Errorf("%q: got %+v, %v", options, got, err)
		}
	}
}

func TestLogging(t *testing.T) {
	for options, want := range map[string]Logging{
		"debug = true":                                    {Debug: true, Stderr: true},
		"log_dir = /log":                                  {File: "/log/agent.log"},
		"log_dir = /log\nlogfile = a":                     {File: "/log/a"},
		"log_dir = /log\nlog_file = /a":                   {File: "/a"},
		"log_file = a\nuse_journal = true":                {File: "a", Journal: true, Facility: 1},
		"use_syslog = true\nsyslog_log_facility = local3": {Syslog: true, Facility: 19},
	} {
		if got, err := load(t, "[DEFAULT]\n"+options).Logging("agent"); got != want || err != nil {
			t.Errorf("%q: got %+v, %v", options, got, err)
		}
	}
}

func TestRPC(t *testing.T) {
	got, err := load(t, `[DEFAULT]
transport_url = rabbit://u:p$$w@192.0.2.1//
amqp_auto_delete = true
[agent]
report_interval = 2.5
[oslo_messaging_notifications]
transport_url = rabbit://other/
[oslo_messaging_rabbit]
rabbit_use_ssl = true
kombu_ssl_ca_certs = /ca.pem
rabbit_quorum_queues = true
rabbit_quroum_max_memory_bytes = 5
`).RPC()
	want := RPC{
		TransportURL: "rabbit://u:p$w@192.0.2.1//", Exchange: "neutron",
		ResponseTimeout: time.Minute, MaxResponseTimeout: 10 * time.Minute, HeartbeatTimeout: time.Minute,
		ReportInterval: 2500 * time.Millisecond, AvailabilityZone: "nova", VhostUserSocketDir: "/var/run/openvswitch",
		Queues: Queues{AutoDelete: true, MaxMemoryBytes: 5, TransientTTL: 30 * time.Minute},
		TLS:    TLS{Enabled: true, CAFile: "/ca.pem"},
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Error(diff, err)
	}
}

func TestPasswordIsNeverShown(t *testing.T) {
	const url = "transport_url = rabbit://u:hunter2@192.0.2.1/\n"
	var shown bytes.Buffer
	for _, text := range []string{
		url,
		"[DEFAULT]\n  " + url,
		"[DEFAULT]\nrpc_response_timeout = 5\n  " + url,
		"[DEFAULT]\nhost = a\n  " + url,
		"[DEFAULT]\n" + url + "hunter2\n",
		"[DEFAULT]\n" + url + "  hunter2\n",
		"[DEFAULT]\ntransport_url = rabbit://u:a$hunter2@192.0.2.1/\n",
	} {
		config, err := Load(write(t, text))
		if err == nil {
			_, hostErr := config.Host()
			_, err = config.RPC()
			err = errors.Join(err, hostErr)
		}
		if err == nil {
			t.Errorf("%q was accepted", text)
		}
		fmt.Fprintln(&shown, err)
	}
	rpc, err := load(t, "[DEFAULT]\n"+url).RPC()
	if err != nil || !strings.Contains(string(rpc.TransportURL), "hunter2") {
		t.Fatal("the URL was not read:", err)
	}
	fmt.Fprintf(&shown, "%v %+v %#v %q", rpc, rpc, rpc, rpc.TransportURL)
	slog.New(slog.NewJSONHandler(&shown, nil)).Info("", "all", rpc, "url", rpc.TransportURL)
	if strings.Contains(shown.String(), "hunter2") {
		t.Errorf("the password is in:\n%s", &shown)
	}
}
