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
