package neutron

import (
	"errors"
	"net/netip"
	"testing"

	"shunt/agent/model"
)

func TestForwardingEntries(t *testing.T) {
	const here, old, current = "10.91.0.1", "10.91.0.2", "10.91.0.3"
	mac := model.MAC{2, 5: 1}
	flood, first, second := fdbEntry{"00:00:00:00:00:00", "0.0.0.0"}, fdbEntry{mac.String(), "10.0.0.1"}, fdbEntry{mac.String(), "10.0.0.2"}
	tunnels := newTunnels(model.TunnelSettings{L2Population: true, LocalIP: addr(here)})
	f := newFDB()
	tunnels.networks["net"] = f
	change := func(added, removed fdbPeers, now moment) {
		t.Helper()
		additions, errAdded := added.decode(addr(here))
		removals, errRemoved := removed.decode(addr(here))
		if err := errors.Join(errAdded, errRemoved); err != nil {
			t.Fatal(err)
		}
		tunnels.change("net", additions, removals, now)
	}

	change(fdbPeers{here: {flood}, old: {flood, first}}, nil, 1)
	change(fdbPeers{current: {flood, first, second}}, nil, 2)
	change(nil, fdbPeers{old: {first}}, 3)
	expect(t, "after a migration", f.changed(), &model.Forwarding{
		Flood:   []netip.Addr{addr(old), addr(current)},
		Remotes: []model.RemotePort{{MAC: mac, IPs: []netip.Addr{addr("10.0.0.1"), addr("10.0.0.2")}, Peer: addr(current)}},
	})
	change(fdbPeers{current: {flood, second}}, nil, 5)
	expect(t, "after a repetition", f.changed(), nil)
	f.dropBefore(4)
	expect(t, "after a refresh", f.changed(), &model.Forwarding{
		Flood:   []netip.Addr{addr(current)},
		Remotes: []model.RemotePort{{MAC: mac, IPs: []netip.Addr{addr("10.0.0.2")}, Peer: addr(current)}},
	})
	change(fdbPeers{here: {second}}, nil, 6)
	expect(t, "after the port came here", f.changed(), &model.Forwarding{Flood: []netip.Addr{addr(current)}})

	readable, err := fdbPeers{"::1": {flood}, old: {{"x", "y"}, flood}}.decode(addr(here))
	if err == nil {
		t.Error("bad entries were accepted")
	}
	tunnels.change("net", readable, nil, 7)
	expect(t, "beside bad entries", f.changed(), &model.Forwarding{Flood: []netip.Addr{addr(old), addr(current)}})
}

func TestPeerListKeepsWhatCameWhileItWasFetched(t *testing.T) {
	vxlan := func(peer string) model.Tunnel { return model.Tunnel{Type: model.NetworkVXLAN, Peer: addr(peer)} }
	gone, listed, late := vxlan("10.91.0.2"), vxlan("10.91.0.3"), vxlan("10.91.0.4")
	ofAnotherType := model.Tunnel{Type: model.NetworkGRE, Peer: gone.Peer}
	tunnels := newTunnels(model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN, model.NetworkGRE}})
	tunnels.add(gone, 1)
	tunnels.add(ofAnotherType, 1)
	tunnels.add(late, 3)
	tunnels.setPeers(model.NetworkVXLAN, []netip.Addr{listed.Peer}, 2)
	var u model.SwitchUpdate
	tunnels.update(&u)
	expect(t, "tunnels", u.Tunnels, map[model.Tunnel]bool{gone: false, ofAnotherType: true, listed: true, late: true})
	expect(t, "complete without GRE's list", tunnels.allListed(), false)
}
