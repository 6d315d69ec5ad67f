package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

func TestOptionsOfLaterReleases(t *testing.T) {
	const options = `[agent]
extensions = fdb,local_ip
tunnel_csum = false
[ovs]
trunk_enabled = false
qos_meter_bandwidth = true
[securitygroup]
permitted_ethertypes = 0X4008,0x88B5
[LOCAL_IP]
static_nat = true
[FDB]
shared_physical_device_mappings = a:eth1, a:eth2, b:eth3
`
	got, err := load(t, options).Switch()
	if err != nil || !got.LocalIPs || !got.StaticNAT || !got.NoTrunks || !got.MeterBandwidth || !got.Tunnels.NoChecksum {
		t.Errorf("got %+v, %v", got, err)
	}
	if diff := cmp.Diff(map[string][]string{"a": {"eth1", "eth2"}, "b": {"eth3"}}, got.SharedNICs) +
		cmp.Diff([]model.EtherType{0x4008, 0x88b5}, got.PermittedEtherTypes); diff != "" {
		t.Error(diff)
	}
	for mappings, want := range map[string]string{"": "must be set", "eth1": "PHYSICAL_NETWORK:DEVICE", "a:eth1,b:eth1": "listed twice"} {
		if _, err := load(t, options+"shared_physical_device_mappings = "+mappings).Switch(); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: got %v, want %s", mappings, err, want)
		}
	}
}

func TestNodeServicesRefuseWhatTheyCannotUse(t *testing.T) {
	const on = "[agent]\nextensions = dhcp,dns_forwarder,metadata_path\n"
	settings, err := load(t, on).Switch()
	if err != nil || settings.BridgeMappings["meta"] != "br-meta" || settings.MetadataPath.Proxy().String() != "240.0.0.1:80" || len(settings.DNSForwarder.Addresses) != 2 {
		t.Fatalf("the defaults are %+v: %v", settings, err)
	}
	for _, setting := range []string{
		"[DEFAULT] base_mac = 01:00:00:00:00:00", "[dns_forwarder] upstream_dns_server_ports = 192.0.2.53",
		"[dns_forwarder] client_dns_server_ports = 0.0.0.0:53", "[metadata] provider_cidr = 240.0.0.0/31", "[metadata] provider_cidr = fd00::/16",
		"[metadata] nova_metadata_host = nova check", "[ovs] bridge_mappings = public:br-meta",
	} {
		name, _, _ := strings.Cut(setting, " = ")
		if _, err := load(t, on, strings.Replace(setting, "] ", "]\n", 1)).Switch(); err == nil || !strings.Contains(err.Error(), name+":") {
			t.Errorf("%s gives the error %v", setting, err)
		}
	}
}
