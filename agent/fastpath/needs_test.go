package fastpath

import (
	stdmaps "maps"
	"testing"

	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

func TestOnlyDevicesThatCanGainNeedHooks(t *testing.T) {
	const uplink, vxlan, geneve, leg1, leg2 = 1, 2, 3, 4, 5
	w := &written{networks: map[model.NetworkID]*writtenNetwork{}, node: node{
		exits: map[carrier]exit{
			{tunnels: model.NetworkVXLAN}: {nics: []maps.Ifindex{uplink}}, {tunnels: model.NetworkGeneve}: {nics: []maps.Ifindex{uplink}},
			{physicalNetwork: "public"}: {nics: []maps.Ifindex{leg1, leg2}},
		},
		devices: map[maps.Ifindex]loader.Role{
			uplink: loader.UplinkRole, vxlan: loader.TunnelRole, geneve: loader.TunnelRole, leg1: loader.PortRole, leg2: loader.PortRole,
		},
	}}
	w.node.uplink.Devices[maps.EncapsulationOf(model.NetworkVXLAN)], w.node.uplink.Devices[maps.EncapsulationOf(model.NetworkGeneve)] = vxlan, geneve
	s := &Switch{written: w, networks: map[model.NetworkID]Network{
		"tenant": {Segments: []model.Segment{{Type: model.NetworkVXLAN}}},
		"public": {Segments: []model.Segment{{Type: model.NetworkFlat, PhysicalNetwork: "public"}}},
	}}
	for _, c := range []struct {
		gaining model.NetworkID
		want    map[maps.Ifindex]loader.Role
	}{
		{"", nil},
		{"tenant", map[maps.Ifindex]loader.Role{uplink: loader.UplinkRole, vxlan: loader.TunnelRole}},
		{"public", map[maps.Ifindex]loader.Role{leg1: loader.PortRole, leg2: loader.PortRole}},
	} {
		for id := range s.networks {
			w.network(id).ports["slow"], w.network(id).ports["other"] = &writtenPort{}, &writtenPort{gains: id == c.gaining}
		}
		if got, _ := s.needs(); !stdmaps.Equal(got, c.want) {
			t.Errorf("with an accelerated port on %q, the devices are %v", c.gaining, got)
		}
	}
}
