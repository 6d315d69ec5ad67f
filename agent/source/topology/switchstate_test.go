package topology

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

const variedCluster = `
nodes: [{name: a, tunnel_address: "2001:db8::1"}, {name: b, tunnel_address: "2001:db8::2"}]
networks:
  - {name: gre, type: gre, gre_key: 4294967295, subnets: [10.0.0.0/24]}
  - {name: geneve, type: geneve, vni: 1}
  - {name: vxlan, type: vxlan, vni: 1, mtu: 1450}
ports:
  - name: parent
    network: gre
    node: a
    mac: fa:16:3e:00:00:01
    qos: {egress: {kbps: 100, burst_kbits: 80}, ingress: {kpps: 2}, min_kbps: 10, dscp: 0}
    subports: [{port: child, vlan: 7}]
  - {name: child, network: geneve, node: a, mac: fa:16:3e:00:00:02}
  - {name: far, network: gre, node: b, mac: fa:16:3e:00:00:03}
routers:
  - {name: r, distributed: true, interfaces: [{network: gre, addresses: [10.0.0.1]}]}
`

func TestEveryFeatureReachesTheSwitch(t *testing.T) {
	file := mustParse(t, variedCluster)
	settings := func(host string) model.SwitchSettings {
		needs := file.Needs(host)
		return model.SwitchSettings{
			Host: host, Tunnels: model.TunnelSettings{Types: needs.TunnelTypes}, DistributedRouting: needs.DistributedRouting, QoS: needs.QoS,
		}
	}
	a, b := file.SwitchUpdate(settings("a"), []model.PortID{"parent"}), file.SwitchUpdate(settings("b"), nil)
	parent, peer := a.Ports["parent"], netip.MustParseAddr("2001:db8::2")
	for _, c := range []struct{ got, want any }{
		{parent.Segment, model.Segment{Type: model.NetworkGRE, ID: 1<<32 - 1}},
		{parent.QoS, model.QoS{Egress: model.QoSLimit{Kbps: 100, BurstKbits: 80}, Ingress: model.QoSLimit{Kpps: 2}, MinKbps: 10, MarkDSCP: true}},
		{parent.Trunk, &model.Trunk{ID: "parent", Subports: []model.Subport{{Port: "child", MAC: file.Port("child").MAC, VLAN: 7}}}},
		{a.Tunnels, map[model.Tunnel]bool{
			{Type: model.NetworkVXLAN, Peer: peer}: true, {Type: model.NetworkGRE, Peer: peer}: true, {Type: model.NetworkGeneve, Peer: peer}: true,
		}},
		// The router's port is on both nodes, so it is behind no tunnel.
		{a.Forwarding["gre"], &model.Forwarding{Flood: []netip.Addr{peer}, Remotes: []model.RemotePort{{MAC: file.Port("far").MAC, Peer: peer}}}},
		{a.DVRMACs, &model.DVRMACs{Local: b.DVRMACs.Remote[0], Remote: []model.MAC{b.DVRMACs.Local}}},
		{a.DVRMACs.Local != b.DVRMACs.Local, true},
		{[]int{file.Networks[0].EffectiveMTU(), file.Networks[1].EffectiveMTU(), file.Networks[2].EffectiveMTU()}, []int{1438, 1430, 1450}},
		{[]bool{file.Fits(settings("a")) == nil, file.Fits(model.SwitchSettings{Host: "b"}) == nil, settings("b").QoS}, []bool{true, false, false}},
	} {
		if diff := cmp.Diff(c.want, c.got, byValue); diff != "" {
			t.Errorf("-want +got:\n%s", diff)
		}
	}
}
