//go:build e2e

package l2_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
)

var (
	peer2, peer3 = netip.MustParseAddr("10.91.0.2"), netip.MustParseAddr("10.91.0.3")
	remote2      = model.RemotePort{MAC: model.MAC{0xfa, 5: 0x22}, Peer: peer2}
	remote3      = model.RemotePort{MAC: model.MAC{0xfa, 5: 0x33}, Peer: peer3}
)

func forwarding(network model.NetworkID, remotes ...model.RemotePort) map[model.NetworkID]*model.Forwarding {
	f := &model.Forwarding{Remotes: remotes}
	for _, remote := range remotes {
		f.Flood = append(f.Flood, remote.Peer)
	}
	return map[model.NetworkID]*model.Forwarding{network: f}
}

func TestEmptyPhysicalBridgeForwardsBeforeTheSourceStarts(t *testing.T) {
	n := newNode(t)
	n.run("ovs-vsctl", "set-fail-mode", lab.ExternalBridge, "secure")
	n.run("ovs-ofctl", "del-flows", lab.ExternalBridge)
	a := n.startAgent()
	if flows := n.flows(lab.ExternalBridge); !strings.Contains(flows, "priority=0 actions=NORMAL") {
		t.Errorf("the bridge has these flows:\n%s", flows)
	}
	if a.l2.Status().Sync.InSync {
		t.Error("in sync although the source has said nothing")
	}
}

func TestNothingIsSweptBeforeTheSourceHasCaughtUp(t *testing.T) {
	n := newNode(t)
	stays, leaves := n.plug(1, 100), n.plug(2, 200)
	first := n.startAgent()
	first.send(model.SwitchUpdate{
		Ports: answers(stays, leaves), Forwarding: forwarding(stays.Network, remote2, remote3), Synced: true, TunnelsSynced: true,
	})
	first.awaitSync(inSync)
	vlan, leftVLAN := first.port(stays.ID).LocalVLAN, first.port(leaves.ID).LocalVLAN
	first.stop()
	n.run("ovs-vsctl", "del-port", "tapvm2")
	arrives := n.plug(3, 300)
	all := func() string { return n.flows(lab.IntegrationBridge) + n.flows("br-tun") + n.flows(lab.ExternalBridge) }
	before := all()

	a := n.startAgent()
	a.send(model.SwitchUpdate{Ports: answers(stays), Forwarding: forwarding(stays.Network, remote2)})
	if after := all(); after != before {
		t.Fatalf("flows changed before the source was synced; before:\n%s\nafter:\n%s", before, after)
	}

	a.send(model.SwitchUpdate{Ports: answers(arrives), Synced: true})
	a.awaitEvents(stays.ID, model.PortPlugged, model.PortUp)
	if got := a.port(stays.ID).LocalVLAN; got != vlan {
		t.Errorf("the network moved from VLAN %d to %d", vlan, got)
	}
	if a.port(arrives.ID).LocalVLAN == leftVLAN {
		t.Errorf("a new network got VLAN %d, which the inherited flows gave to another", leftVLAN)
	}
	if flows := n.flows(lab.IntegrationBridge); strings.Contains(flows, leaves.MAC.String()) {
		t.Errorf("flows of the port that left are still there:\n%s", flows)
	}
	remains := func() string {
		return fmt.Sprintf("%d tunnels, %d admitted, %d flooded to, %d remote MACs",
			strings.Count(n.run("ovs-vsctl", "list-ports", "br-tun"), "vxlan-"),
			strings.Count(n.flows("br-tun", "table=0"), "resubmit(,4)"),
			strings.Count(n.flows("br-tun", "table=22"), "output:"),
			strings.Count(n.flows("br-tun", "table=20"), "dl_dst="))
	}
	if got := remains(); got != "2 tunnels, 2 admitted, 2 flooded to, 2 remote MACs" || a.l2.Status().Sync.InSync {
		t.Errorf("while entries may still arrive: %s; %+v", got, a.l2.Status().Sync)
	}

	a.send(model.SwitchUpdate{TunnelsSynced: true})
	a.awaitSync(inSync)
	if got := remains(); got != "1 tunnels, 1 admitted, 1 flooded to, 1 remote MACs" {
		t.Errorf("after the sweep: %s", got)
	}
}

func TestTunnelToAPeerThatIsSpeltDifferentlyIsKept(t *testing.T) {
	const inherited = "vxlan-abcdefghi"
	n := newNode(t)
	port := n.plug(1, 100)
	n.run("ovs-vsctl", "add-br", "br-tun", "--", "set", "Bridge", "br-tun", "datapath_type="+string(n.Datapath),
		"--", "add-port", "br-tun", inherited, "--", "set", "Interface", inherited, "type=vxlan", `options:remote_ip="2001:0DB8::2"`,
		`options:local_ip="2001:db8::1"`, "options:in_key=flow", "options:out_key=flow")
	a := n.startAgent(func(s *model.SwitchSettings) { s.Tunnels.LocalIP = netip.MustParseAddr("2001:db8::1") })
	remote := model.RemotePort{MAC: remote2.MAC, Peer: netip.MustParseAddr("2001:db8::2")}
	a.send(model.SwitchUpdate{Ports: answers(port), Forwarding: forwarding(port.Network, remote), Synced: true, TunnelsSynced: true})
	a.awaitSync(inSync)
	ports, flood := n.run("ovs-vsctl", "list-ports", "br-tun"), n.flows("br-tun", "table=22")
	if ports != "patch-int\n"+inherited || !strings.Contains(flood, "output:"+n.run("ovs-vsctl", "get", "Interface", inherited, "ofport")) {
		t.Errorf("the bridge has the ports %q, and floods by\n%s", ports, flood)
	}
}

func TestFailingPortDelaysNoOther(t *testing.T) {
	n := newNode(t)
	good, unmapped, rival := n.plug(1, 100), n.plug(2, 200), n.plug(3, 100)
	unmapped.Segment = model.Segment{Type: model.NetworkFlat, PhysicalNetwork: "elsewhere"}
	rival.Network = "rival"
	a := n.startAgent()
	a.send(model.SwitchUpdate{Ports: answers(good, unmapped, rival), Synced: true, TunnelsSynced: true})
	a.awaitEvents(good.ID, model.PortPlugged, model.PortUp)
	for id, cause := range map[model.PortID]string{unmapped.ID: `"elsewhere" is not in bridge_mappings`, rival.ID: "in use by network net100"} {
		a.awaitEvents(id, model.PortPlugged, model.PortDown)
		if port := a.port(id); port.State != admin.PortFailed || !strings.Contains(port.Error, cause) {
			t.Errorf("status is %+v, want a failure with %q", port, cause)
		}
	}
	if state := a.l2.Status().Sync; state.InSync || state.Error == "" {
		t.Errorf("status hides the failures: %+v", state)
	}

	// Nothing tells the agent that the segment has become free for the rival.
	n.run("ovs-vsctl", "del-port", "tapvm1", "--", "del-port", "tapvm2")
	a.awaitEvents(good.ID, model.PortUnplugged)
	a.awaitEvents(rival.ID, model.PortUp)
	a.awaitSync(inSync)
}

func TestOnlyLostPermissionsWaitForRevalidation(t *testing.T) {
	n := newNode(t)
	user, bystander := n.plug(1, 100, "group"), n.plug(2, 100)
	var members []model.Member
	for i := range 2000 {
		members = append(members, model.Member{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 2, byte(i >> 8), byte(i)}), 32)})
	}
	withMembers := func(count int) map[model.AddressSetID][]model.Member {
		return map[model.AddressSetID][]model.Member{"set": members[:count]}
	}
	a := n.startAgent()
	a.send(model.SwitchUpdate{
		Ports: answers(user, bystander), AddressSets: withMembers(1), Synced: true, TunnelsSynced: true,
		Groups: map[model.GroupID]*model.SecurityGroup{
			"group": {Rules: []model.Rule{{Direction: model.Ingress, Family: model.IPv4, RemoteSet: "set"}}},
		},
	})
	a.awaitEvents(user.ID, model.PortPlugged, model.PortUp)
	a.awaitSync(inSync)
	n.run("ovs-appctl", "vlog/set", "unixctl:console:dbg")
	waits := func() int { return strings.Count(n.VSwitchd.Log(), "received request revalidator/wait") }

	added := n.plug(3, 100, "group")
	a.awaitEvents(added.ID, model.PortPlugged)
	a.send(model.SwitchUpdate{Ports: answers(added), AddressSets: withMembers(2000)})
	for _, port := range []*model.Port{added, user} {
		if state := a.port(port.ID).State; state != admin.PortUp {
			t.Errorf("one pass after a new port and new members, %s is %s", port.ID, state)
		}
	}
	if got := strings.Count(n.flows(lab.IntegrationBridge), "1/2)"); got != 2*2000 {
		t.Errorf("2000 members have %d flows", got)
	}

	// The node as a whole is in sync only when no cached flow drops what is now allowed.
	a.awaitSync(inSync)
	before := waits()

	a.send(model.SwitchUpdate{Ports: answers(user), AddressSets: withMembers(1999)})
	if state := a.port(bystander.ID).State; state != admin.PortUp {
		t.Errorf("a port that does not use the set is %s", state)
	}
	a.awaitEvents(user.ID, model.PortUp)
	if got := waits() - before; got != 2 {
		t.Errorf("the port was reported up after %d waits for the revalidators, want 2", got)
	}
	a.awaitSync(inSync)
}
