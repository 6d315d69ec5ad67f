package config

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

func valuesAsJSON(t *testing.T, config *Config) map[string]map[string]any {
	t.Helper()
	values, err := config.Values()
	if err != nil {
		t.Fatal(err)
	}
	sections := map[string]map[string]any{}
	for _, v := range values {
		var decoded any
		text, err := json.Marshal(v.Value)
		if err != nil || json.Unmarshal(text, &decoded) != nil {
			t.Fatalf("%s: %v", v.Name, err)
		}
		if sections[v.Section] == nil {
			sections[v.Section] = map[string]any{}
		}
		sections[v.Section][v.Name] = decoded
	}
	return sections
}

func TestTransportURLIsShownWithoutItsPasswords(t *testing.T) {
	for url, want := range map[string]string{
		"rabbit://u:hunter2@a:1,v:hun@ter2@[::1]:2/cell?ssl=1": "rabbit://u:****@a:1,v:****@[::1]:2/cell?ssl=1",
		"rabbit://a:1,[::1]//":                                 "rabbit://a:1,[::1]//",
		"rabbit://u:hunter2/x@a/":                              mask,
		"rabbit://u:hunter2,x@a/":                              mask,
		"rabbit://u:a@hunter2,x@a/":                            mask,
		"rabbit://u:hunter2#x@a/":                              mask,
		"rabbit://u:hunter2":                                   mask,
		"u:hunter2@a":                                          mask,
	} {
		if got := valuesAsJSON(t, load(t, "[DEFAULT]\ntransport_url = "+url))["default"]["transport_url"]; got != want {
			t.Errorf("%s: got %v, want %s", url, got, want)
		}
	}
}

func TestNoValueShowsASecret(t *testing.T) {
	for _, text := range []string{
		"ha_vrrp_auth_password = hunter2",
		"ha_vrrp_auth_password = hunter2\nradvd_user = $ha_vrrp_auth_password",
		"ha_vrrp_auth_password = hunter2\ndebug = $ha_vrrp_auth_password",
		"log_dir = $nova.password\n[nova]\npassword = hunter2",
		"log_dir = /log\n  transport_url = rabbit://u:hunter2@a/",
		"transport_url = rabbit://u:x?hunter2@a/",
		"transport_url = rabbit://u:x?hunter2",
		"[agent]\nextensions = qos,\n  password: hunter2",
	} {
		values, err := load(t, "[DEFAULT]\n"+text).Values()
		if shown := fmt.Sprint(values, err); strings.Contains(shown, "hunter2") {
			t.Errorf("%q shows the secret: %v", text, err)
		}
	}
}

func TestOnlyAValueThatCountsMustHaveItsType(t *testing.T) {
	if got := valuesAsJSON(t, load(t, "[agent]\npolling_interval = soon"))["agent"]["polling_interval"]; got != nil {
		t.Errorf("got %v", got)
	}
	for _, line := range []string{"vxlan_udp_port = 65536", "dscp = high", "tunnel_csum = 2", "report_interval = nan"} {
		if _, err := load(t, "[agent]\n"+line).Values(); err == nil || !strings.Contains(err.Error(), "0.conf:2: [agent]") {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestQueryOfTheURLWinsOverTheSection(t *testing.T) {
	config := load(t, `[DEFAULT]
transport_url = rabbit://u:p@a/?ssl=1&ssl_ca_file=%2Fc%24a.pem&rabbit_stream_fanout=yes&heartbeat_rate=3&hostname=n1&ssl_key_file=
[oslo_messaging_rabbit]
ssl = false
ssl_key_file = /key
rabbit_transient_quorum_queue = true
rabbit_transient_queues_ttl = 60
rabbit_qos_prefetch_count = 50
rabbit_quorum_delivery_limit =
use_queue_manager = true
`)
	config.ActAs("agent")
	got, err := config.RPC()
	want := Queues{TransientQuorum: true, StreamFanout: true, TransientTTL: time.Minute, Owner: "n1:agent"}
	if err != nil || got.Queues != want || got.Prefetch != 50 || got.TLS != (TLS{Enabled: true, CAFile: "/c$a.pem", KeyFile: "/key"}) {
		t.Errorf("got %+v, %v", got, err)
	}
	for query, want := range map[string]string{
		"ssl=perhaps":                  "0.conf:2, in transport_url: [oslo_messaging_rabbit] ssl:",
		"sssl=1":                       "is not one of [oslo_messaging_rabbit]",
		"ssl=%zz":                      "malformed",
		"x@b/":                         "write ? as %3F",
		"rabbit_stream_fanout=1":       "needs rabbit_transient_quorum_queue",
		"rabbit_login_method=EXTERNAL": "needs ssl = true and ssl_cert_file",
	} {
		if _, err := load(t, "[DEFAULT]\ntransport_url = rabbit://a/?"+query).RPC(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", query, err, want)
		}
	}
}

func TestResourceProviders(t *testing.T) {
	node := model.SwitchSettings{Host: "n1", BridgeMappings: map[string]string{"a": "br-a", "b": "br-b"}}
	const base = `[ovs]
resource_provider_default_hypervisor = n1.example.test
resource_provider_hypervisors = br-b:other
resource_provider_bandwidths = br-a::1000,br-b
resource_provider_packet_processing_without_direction = :0,other:
resource_provider_inventory_defaults = allocation_ratio:1.5,max_unit:10
`
	got, err := load(t, base).ResourceProviders(node)
	want := model.ResourceProviders{
		Bandwidths:            map[string]model.DirectedCapacity{"br-a": {Ingress: new(1000)}, "br-b": {}},
		PacketRates:           map[string]model.DirectedCapacity{},
		UndirectedPacketRates: map[string]*int{"n1": new(0), "other": nil},
		BandwidthInventory:    map[string]float64{"allocation_ratio": 1.5, "max_unit": 10},
		PacketRateInventory:   map[string]float64{"allocation_ratio": 1, "min_unit": 1, "step_size": 1, "reserved": 0},
		Hypervisors:           map[string]string{"br-a": "n1.example.test", "br-b": "other", "rp_tunnelled": "n1.example.test"},
	}
	if diff := cmp.Diff(want, got); diff != "" || err != nil {
		t.Error(diff, err)
	}
	got, err = load(t, base+"resource_provider_bandwidths = tunnels:1:2\n[ml2]\ntunnelled_network_rp_name = tunnels").ResourceProviders(node)
	if got.Hypervisors["tunnels"] != "n1.example.test" || err != nil {
		t.Errorf("with a provider for tunnels, the hypervisors are %v (%v)", got.Hypervisors, err)
	}
	for line, want := range map[string]string{
		"bandwidths = br-c:1:1":                       `"br-c" is not a bridge of bridge_mappings`,
		"bandwidths = br-a:1":                         "NAME:EGRESS:INGRESS",
		"bandwidths = br-a:-1:":                       `"-1" is not a whole number`,
		"packet_processing_without_direction = n1,:5": `"n1" is listed twice`,
		"packet_processing_with_direction = :1:1":     "cannot be combined",
		"inventory_defaults = total:1":                `"total" is not one of`,
		"inventory_defaults = allocation_ratio:nan":   "allocation_ratio of 0 or more",
		"hypervisors = br-a":                          "KEY:VALUE",
	} {
		if _, err := load(t, base+"resource_provider_"+line).ResourceProviders(node); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
