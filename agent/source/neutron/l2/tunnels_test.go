package l2

import (
	"errors"
	"net/netip"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/test/rpctest"
)

func TestForwardingEntries(t *testing.T) {
	const here, old, current = "10.91.0.1", "10.91.0.2", "10.91.0.3"
	mac := model.MAC{2, 5: 1}
	flood, first, second := fdbEntry{"00:00:00:00:00:00", "0.0.0.0"}, fdbEntry{mac.String(), "10.0.0.1"}, fdbEntry{mac.String(), "10.0.0.2"}
	tunnels := newTunnels(model.TunnelSettings{L2Population: true, LocalIP: netip.MustParseAddr(here)})
	f := newFDB()
	tunnels.networks["net"] = f
	change := func(added, removed fdbPeers, now cache.Moment) {
		t.Helper()
		additions, errAdded := added.decode(netip.MustParseAddr(here))
		removals, errRemoved := removed.decode(netip.MustParseAddr(here))
		if err := errors.Join(errAdded, errRemoved); err != nil {
			t.Fatal(err)
		}
		tunnels.change("net", additions, removals, now)
	}

	change(fdbPeers{here: {flood}, old: {flood, first}}, nil, 1)
	change(fdbPeers{current: {flood, first, second}}, nil, 2)
	change(nil, fdbPeers{old: {first}}, 3)
	rpctest.Expect(t, "after a migration", f.changed(), &model.Forwarding{
		Flood:   []netip.Addr{netip.MustParseAddr(old), netip.MustParseAddr(current)},
		Remotes: []model.RemotePort{{MAC: mac, IPs: []netip.Addr{netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")}, Peer: netip.MustParseAddr(current)}},
	})
	change(fdbPeers{current: {flood, second}}, nil, 5)
	rpctest.Expect(t, "after a repetition", f.changed(), nil)
	f.dropBefore(4)
	rpctest.Expect(t, "after a refresh", f.changed(), &model.Forwarding{
		Flood:   []netip.Addr{netip.MustParseAddr(current)},
		Remotes: []model.RemotePort{{MAC: mac, IPs: []netip.Addr{netip.MustParseAddr("10.0.0.2")}, Peer: netip.MustParseAddr(current)}},
	})
	heir := model.MAC{2, 5: 2}
	change(fdbPeers{current: {{heir.String(), second[1]}}}, nil, 6)
	rpctest.Expect(t, "after the address was given to another port", f.changed().Remotes, []model.RemotePort{
		{MAC: mac, Peer: netip.MustParseAddr(current)},
		{MAC: heir, IPs: []netip.Addr{netip.MustParseAddr(second[1])}, Peer: netip.MustParseAddr(current)},
	})
	change(nil, fdbPeers{current: {{heir.String(), second[1]}}}, 6)
	change(fdbPeers{here: {second}}, nil, 6)
	rpctest.Expect(t, "after the port came here", f.changed(), &model.Forwarding{Flood: []netip.Addr{netip.MustParseAddr(current)}})

	readable, err := fdbPeers{"::1": {flood}, old: {{"x", "y"}, flood}}.decode(netip.MustParseAddr(here))
	if err == nil {
		t.Error("bad entries were accepted")
	}
	tunnels.change("net", readable, nil, 7)
	rpctest.Expect(t, "beside bad entries", f.changed(), &model.Forwarding{Flood: []netip.Addr{netip.MustParseAddr(old), netip.MustParseAddr(current)}})
}

func TestPeerListKeepsWhatCameWhileItWasFetched(t *testing.T) {
	vxlan := func(peer string) model.Tunnel {
		return model.Tunnel{Type: model.NetworkVXLAN, Peer: netip.MustParseAddr(peer)}
	}
	gone, listed, late := vxlan("10.91.0.2"), vxlan("10.91.0.3"), vxlan("10.91.0.4")
	ofAnotherType := model.Tunnel{Type: model.NetworkGRE, Peer: gone.Peer}
	tunnels := newTunnels(model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN, model.NetworkGRE}})
	tunnels.add(gone, 1)
	tunnels.add(ofAnotherType, 1)
	tunnels.add(late, 3)
	tunnels.setPeers(model.NetworkVXLAN, []netip.Addr{listed.Peer}, 2)
	var u model.SwitchUpdate
	tunnels.update(&u)
	rpctest.Expect(t, "tunnels", u.Tunnels, map[model.Tunnel]bool{gone: false, ofAnotherType: true, listed: true, late: true})
	rpctest.Expect(t, "complete without GRE's list", tunnels.allListed(), false)
}

func TestDeletedEndpointLosesItsTunnel(t *testing.T) {
	r := newSwitchRig(t, model.NoFirewall, false)
	tunnel := model.Tunnel{Type: model.NetworkVXLAN, Peer: netip.MustParseAddr("10.91.0.12")}
	for _, verb := range []string{"update", "delete"} {
		body := rpctest.ToJSON(fields{"tunnel_ip": tunnel.Peer, "tunnel_type": tunnel.Type})
		rpctest.Expect(t, "the error", r.hear(rpctest.Message{Topic: "q-agent-notifier-tunnel-" + verb, Method: "tunnel_" + verb, Body: body}), nil)
		r.flush()
		rpctest.Expect(t, "the tunnel after tunnel_"+verb, r.peers[tunnel], verb == "update")
	}
}
