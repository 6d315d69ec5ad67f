package plan

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

func vxlanKey(vni model.SegmentID) networkKey {
	return networkKey{model.NetworkID(fmt.Sprint("net", vni)), model.Segment{Type: model.NetworkVXLAN, ID: vni}}
}

func taggedDevice(key networkKey, tag model.LocalVLAN) vswitch.Interface {
	n := network{id: key.id, Network: flows.Network{VLAN: tag, Segment: key.segment}}
	return vswitch.Interface{Port: vswitch.Port{Tag: tag, OtherConfig: n.portConfig()}}
}

func wantVLAN(t *testing.T, pool *vlanPool, key networkKey, want model.LocalVLAN, wantRecovered bool) {
	t.Helper()
	if vlan, recovered, err := pool.allocate(key); vlan != want || recovered != wantRecovered || err != nil {
		t.Errorf("%s got VLAN %d, recovered %t, error %v; want %d, %t", key.id, vlan, recovered, err, want, wantRecovered)
	}
}

func TestReleasedVLANRests(t *testing.T) {
	var pool vlanPool
	wantVLAN(t, &pool, vxlanKey(1), 1, false)
	pool.release(1)
	pool.recycle()
	wantVLAN(t, &pool, vxlanKey(2), 2, false)
}

func TestVLANsRunOut(t *testing.T) {
	var pool vlanPool
	pool.avoid(1)
	for vlan := model.LocalVLAN(2); vlan <= model.MaxLocalVLAN; vlan++ {
		wantVLAN(t, &pool, vxlanKey(model.SegmentID(vlan)), vlan, false)
	}
	wantVLAN(t, &pool, vxlanKey(1), 1, false)
	pool.release(77)
	if _, _, err := pool.allocate(vxlanKey(5000)); !errors.Is(err, errNoVLAN) {
		t.Errorf("a VLAN whose flows may still be there was handed out; error %v", err)
	}
	pool.recycle()
	wantVLAN(t, &pool, vxlanKey(5000), 77, false)
}

func TestVLANRecovery(t *testing.T) {
	var pool vlanPool
	pool.recover(map[string]vswitch.Interface{
		"kept":       taggedDevice(vxlanKey(1), 1),
		"kept too":   taggedDevice(vxlanKey(1), 1),
		"disputed":   taggedDevice(vxlanKey(2), 2),
		"disputing":  taggedDevice(vxlanKey(3), 2),
		"dead":       taggedDevice(vxlanKey(4), model.DeadVLAN),
		"renumbered": taggedDevice(networkKey{vxlanKey(5).id, vxlanKey(55).segment}, 3),
	}, "")
	wantVLAN(t, &pool, vxlanKey(2), 4, false)
	wantVLAN(t, &pool, vxlanKey(3), 5, false)
	wantVLAN(t, &pool, vxlanKey(4), 6, false)
	wantVLAN(t, &pool, vxlanKey(5), 7, false)
	wantVLAN(t, &pool, vxlanKey(1), 1, true)
}

func TestRecordsAreThoseOfTheStockAgent(t *testing.T) {
	for segment, stock := range map[model.Segment]map[string]string{
		{Type: model.NetworkVXLAN, ID: 268}: {
			"net_uuid": "n", "network_type": "vxlan", "physical_network": "None", "segmentation_id": "268", "tag": "4",
		},
		{Type: model.NetworkFlat, PhysicalNetwork: "external"}: {
			"net_uuid": "n", "network_type": "flat", "physical_network": "external", "tag": "4",
		},
	} {
		want := networkKey{"n", segment}
		if got, ok := recordedNetwork(stock); !ok || got != want {
			t.Errorf("%v is read as %v", stock, got)
		}
		for key, value := range taggedDevice(want, 4).Port.OtherConfig {
			if stock[key] != value {
				t.Errorf("%s: %s is written as %q, want %q", segment.Type, key, value, stock[key])
			}
		}
	}
}

func TestPortNamesAreThoseOfTheStockAgent(t *testing.T) {
	name := func(kind model.NetworkType, peer string, release model.Release) string {
		return tunnelName(model.Tunnel{Type: kind, Peer: netip.MustParseAddr(peer)}, vswitch.Interface{}, release)
	}
	for got, want := range map[string]string{
		name(model.NetworkVXLAN, "10.91.0.12", 0):                    "vxlan-0a5b000c",
		name(model.NetworkGeneve, "10.91.0.12", model.Release2024_2): "geneve-0a5b000c",
		name(model.NetworkVXLAN, "2001:db8::2", model.Zed):           "vxlan-pehtjzksi",
		name(model.NetworkGRE, "2001:db8::2", model.Release2024_1):   "gre-pehtjzksiqr",
		name(model.NetworkVXLAN, "2001:db8::2", model.Release2024_2): "vxlan-qtfsbtdew",
		patchName(innerPatchPrefix, "br-ex"):                         "int-br-ex",
		patchName(outerPatchPrefix, "br-provider-net"):               "phy-br-prcfc9c5",
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
