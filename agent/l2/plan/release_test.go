package plan_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

func TestTunnelPortIsNamedAsTheReleaseDoes(t *testing.T) {
	const early, late, peer, spelt = "vxlan-pehtjzksi", "vxlan-qtfsbtdew", "2001:db8::2", "2001:DB8:0::2"
	type ports = map[string]model.OFPort
	for name, c := range map[string]struct {
		release model.Release
		peer    string
		have    ports
		want    string
	}{
		"none while the release is unknown":   {0, peer, nil, ""},
		"kept while the release is unknown":   {0, peer, ports{late: 9}, late},
		"new under Zed":                       {model.Zed, peer, nil, early},
		"new under 2024.2":                    {model.Release2024_2, peer, nil, late},
		"renamed":                             {model.Release2024_2, peer, ports{early: 9}, late},
		"a dead twin of the right name":       {model.Release2024_2, peer, ports{early: 9, late: 0}, late},
		"a dead twin of the wrong name":       {model.Release2024_2, peer, ports{early: 0, late: 9}, late},
		"a dead twin, in an unknown release":  {0, peer, ports{early: 9, late: 0}, early},
		"renamed by the peer's own spelling":  {model.Release2024_2, spelt, ports{"vxlan-7wcepsorv": 9}, "vxlan-yfon5k2uc"},
		"kept if that spelling has been lost": {model.Release2024_2, peer, ports{"vxlan-7wcepsorv": 9}, "vxlan-7wcepsorv"},
	} {
		n := newNode(model.NoFirewall)
		for port, number := range c.have {
			n.state.SeeInterface(port, vswitch.Interface{Name: port, Bridge: "br-tun", OFPort: number, Options: map[string]string{"remote_ip": c.peer}})
		}
		p := newPort(1, 0)
		n.plug(p.ID, 5)
		n.answer(p)
		n.state.Accept(model.SwitchUpdate{Forwarding: map[model.NetworkID]*model.Forwarding{p.Network: {Flood: []netip.Addr{netip.MustParseAddr(peer)}}}})
		n.pass()
		n.state.Accept(model.SwitchUpdate{Release: c.release})
		var names []string
		for step := range 6 {
			n.pass()
			names = nil
			sends, receives, table := false, false, fmt.Sprint(n.tables()["br-tun"])
			for port, iface := range n.state.Interfaces {
				if !strings.HasPrefix(port, "vxlan-") {
					continue
				}
				names = append(names, port)
				sends = sends || iface.Options["local_ip"] != "" && strings.Contains(table, fmt.Sprint("tun_id,output:", iface.OFPort))
				receives = receives || iface.Options["in_key"] == "flow" && strings.Contains(table, fmt.Sprint("in_port=", iface.OFPort, " "))
			}
			if c.want != "" && (!sends || !receives) {
				t.Errorf("%s: after step %d, the tunnel sends: %t, receives: %t", name, step, sends, receives)
			}
		}
		if got := strings.Join(names, " "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestSnoopingTakesOptionsThenTheNodeThenTheRelease(t *testing.T) {
	const flood, keepUnknown, marker = "mcast-snooping-flood", "mcast-snooping-disable-flood-unregistered", "shunt-igmp-options"
	for name, c := range map[string]struct {
		release model.Release
		option  *bool
		snoops  bool
		marked  string
		// want has the two keys and the marker.
		want string
	}{
		"unknown release":       {want: "//"},
		"Zed":                   {release: model.Zed, want: "true/false/"},
		"2023.2":                {release: model.Release2023_2, want: "true/false/"},
		"2024.1":                {release: model.Release2024_1, want: "false/true/"},
		"options":               {release: model.Release2024_1, option: new(true), want: "true/false/" + keepUnknown + " " + flood},
		"takeover":              {release: model.Release2024_1, snoops: true, want: "True/false/"},
		"takeover with options": {release: model.Zed, snoops: true, option: new(false), want: "false/true/" + keepUnknown + " " + flood},
		"an option is removed":  {release: model.Release2024_1, snoops: true, marked: flood, want: "false/false/"},
	} {
		n := newNode(model.NoFirewall)
		n.state.Settings.IGMP = model.IGMPSettings{Snooping: true, Flood: c.option, FloodUnregistered: c.option}
		n.state.Accept(model.SwitchUpdate{Release: c.release})
		n.state.SeeConfig(vswitch.System{}, []vswitch.Bridge{{
			Name: "br-int", Snooping: c.snoops, OtherConfig: map[string]string{keepUnknown: "false"}, ExternalIDs: map[string]string{marker: c.marked},
		}})
		patch := n.state.Interfaces["patch-tun"]
		patch.Port.OtherConfig = map[string]string{flood: "True"}
		n.state.SeeInterface(patch.Name, patch)
		rows := n.BridgeRows()
		bridge := rows.Bridges[0]
		got := rows.Ports[0].Config[flood] + "/" + bridge.Config[keepUnknown] + "/" + bridge.ExternalIDs[marker]
		if got != c.want || (bridge.Snooping != nil) != (c.release != 0) {
			t.Errorf("%s: got %s and snooping %v, want %s", name, got, bridge.Snooping, c.want)
		}
	}
}

func TestTxSteeringIsLeftAloneInReleasesWithoutHints(t *testing.T) {
	n, p := newNode(model.NoFirewall), newPort(1, 0)
	n.plug(p.ID, 5)
	n.answer(p)
	for release, want := range map[model.Release]map[string]string{model.Zed: nil, model.Release2023_2: {"tx-steering": ""}} {
		n.state.Accept(model.SwitchUpdate{Release: release})
		wired, _ := n.Tags(n.pass().Ports)
		if diff := cmp.Diff(want, wired.Tags[0].InterfaceConfig); diff != "" {
			t.Errorf("%s: %s", release, diff)
		}
	}
}
