package flows

import (
	"cmp"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

var update = flag.Bool("update", false, "rewrite the golden files")

var (
	firewalled = Integration{Firewall: model.OVSFirewall}
	userspace  = Integration{Firewall: model.OVSFirewall, Userspace: true}
	open       = Integration{Firewall: model.NoFirewall}

	vxlanNetwork  = Network{VLAN: 7, Segment: model.Segment{Type: model.NetworkVXLAN, ID: 5001}}
	greNetwork    = Network{VLAN: 10, Segment: model.Segment{Type: model.NetworkGRE, ID: 1<<32 - 1}}
	geneveNetwork = Network{VLAN: 11, Segment: model.Segment{Type: model.NetworkGeneve, ID: 5001}}
	vlanNetwork   = Network{VLAN: 8, Segment: model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "physnet", ID: 300}}
	flatNetwork   = Network{VLAN: 9, Segment: model.Segment{Type: model.NetworkFlat, PhysicalNetwork: "physnet"}}

	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func testMAC(n byte) model.MAC { return model.MAC{0xfa, 0x16, 0x3e, 0, 0, n} }

func vmPort(n byte, groups ...*model.SecurityGroup) Port {
	return Port{
		Port: &model.Port{
			MAC: testMAC(n), IPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, n})},
			Owner: "compute:nova", AdminUp: true, PortSecurity: true,
		},
		OFPort: model.OFPort(n), VLAN: vxlanNetwork.VLAN, SecurityGroups: groups,
	}
}

func rulesOf(b Integration, ids ConjunctionIDs, rules ...model.Rule) []Flow {
	return b.Rules(vmPort(11, &model.SecurityGroup{Rules: rules}), ids)
}

func members(prefixes ...string) (all []model.Member) {
	for _, text := range prefixes {
		all = append(all, model.Member{Prefix: prefix(text)})
	}
	return all
}

func pairedPort() Port {
	p := vmPort(11)
	p.IPs = append(p.IPs, addr("fd00::11"))
	p.AddressPairs = []model.AddressPair{{MAC: testMAC(99), Prefix: prefix("10.0.1.0/24")}}
	return p
}

var sampleRules = []model.Rule{
	{Direction: model.Egress, Family: model.IPv4},
	{Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP, Ports: &model.PortRange{Min: 22, Max: 22}, RemotePrefix: prefix("192.0.2.0/24")},
	{Direction: model.Ingress, Family: model.IPv6, Protocol: model.UDP, Ports: &model.PortRange{Min: 80, Max: 90}},
	{Direction: model.Ingress, Family: model.IPv4, Protocol: model.ICMP, ICMPType: new(uint8(8)), ICMPCode: new(uint8(0))},
	{Direction: model.Egress, Family: model.IPv6, Protocol: 112, RemotePrefix: prefix("ff02::12/128")},
	{Direction: model.Ingress, Family: model.IPv4, Protocol: model.SCTP, Ports: &model.PortRange{Min: 5000, Max: 5000}, RemoteSet: "web"},
	{Direction: model.Ingress, Family: model.IPv4, Protocol: model.SCTP, Ports: &model.PortRange{Min: 5000, Max: 5000}, RemoteSet: "db"},
}

func TestGoldenFlows(t *testing.T) {
	ids := ConjunctionIDs{"web": 1, "db": 2}
	router, unsecured := vmPort(1), vmPort(2)
	router.Owner, unsecured.PortSecurity = "network:router_interface", false
	incoming, distributed := vmPort(11), vmPort(1)
	incoming.Incoming, distributed.Owner = true, model.OwnerDistributedInterface
	distributed.Subnets = []model.PortSubnet{{Prefix: prefix("10.0.0.0/24"), Gateway: true}}
	bridged := vmPort(11)
	bridged.Bridged = true
	permissive := Integration{Firewall: model.OVSFirewall, EtherTypes: []model.EtherType{0x4008, 0x0800, 0x8100}}
	direct, dvr := Integration{Firewall: model.HybridFirewall, EgressDirect: true}, Integration{Firewall: model.NoFirewall, Distributed: true}
	dvrMACs := model.DVRMACs{Local: model.MAC{0xfa, 0x16, 0x3f, 5: 1}, Remote: []model.MAC{{0xfa, 0x16, 0x3f, 5: 2}}}
	tunnel, dvrTunnel := Tunnel{Patch: 1, ARPResponder: true}, Tunnel{Patch: 1, Distributed: true}
	physical, dvrPhysical := Physical{Patch: 2}, Physical{Patch: 2, Distributed: true}
	peers := []netip.Addr{addr("192.0.2.2"), addr("192.0.2.3"), addr("192.0.2.4")}
	tunnels := Tunnels{peers[0]: 2, peers[1]: 3}
	remotes := []model.RemotePort{
		{MAC: testMAC(21), IPs: []netip.Addr{addr("10.0.0.21"), addr("fd00::21")}, Peer: peers[0]},
		{MAC: testMAC(22), IPs: []netip.Addr{addr("10.0.0.22")}, Peer: peers[2]},
	}
	networks := func(b Integration) []Flow {
		return slices.Concat(b.Network(vxlanNetwork, 1), b.Remotes(vxlanNetwork, 1, remotes),
			b.Network(vlanNetwork, 2), b.Network(flatNetwork, 2), b.Foreign(localPort))
	}

	for name, flows := range map[string][]Flow{
		"integration-base":     firewalled.Base(),
		"integration-networks": networks(firewalled),
		"port-filtered":        firewalled.portWithRules(pairedPort(), nil),
		"port-unfiltered":      slices.Concat(firewalled.portWithRules(router, nil), firewalled.portWithRules(unsecured, nil)),
		"rules-stateful":       rulesOf(firewalled, ids, sampleRules...),
		"rules-userspace":      rulesOf(userspace, ids, sampleRules...),
		"rules-stateless":      firewalled.portWithRules(vmPort(11, &model.SecurityGroup{Rules: sampleRules, Stateless: true}), ids),
		"hints":                slices.Concat(hinting.Hints(), hinting.pastConntrack(pairedPort()), rulesOf(hinting, ids, sampleRules...)),
		"address-sets": slices.Concat(
			firewalled.AddressSet(ids["web"], members("10.0.0.21/32", "fd00::21/128")),
			firewalled.AddressSet(ids["db"], members("10.0.0.21/32", "198.51.100.0/24"))),
		"address-set-macs": firewalled.AddressSet(ids["web"], []model.Member{{Prefix: prefix("0.0.0.0/0"), MAC: testMAC(21)}}),
		"no-firewall":      slices.Concat(open.Base(), networks(open), open.portWithRules(pairedPort(), nil), open.portWithRules(router, nil)),
		"tunnel": slices.Concat(tunnel.Base(), tunnel.Peer(model.NetworkVXLAN, 2), tunnel.Peer(model.NetworkVXLAN, 3), tunnel.Network(vxlanNetwork),
			tunnel.Peer(model.NetworkGRE, 4), tunnel.Network(greNetwork), tunnel.Peer(model.NetworkGeneve, 5), tunnel.Network(geneveNetwork),
			tunnel.Flood(vxlanNetwork, peers, tunnels), tunnel.Remotes(vxlanNetwork, remotes, tunnels)),
		"physical":        slices.Concat(physical.Base(), physical.Network(vlanNetwork), physical.Network(flatNetwork)),
		"port-incoming":   firewalled.portWithRules(incoming, nil),
		"ethertypes":      slices.Concat(permissive.Base(), permissive.portWithRules(vmPort(11), nil)),
		"egress-direct":   slices.Concat(direct.Base(), networks(direct), direct.portWithRules(bridged, nil), direct.portWithRules(router, nil)),
		"dvr-integration": slices.Concat(dvr.Base(), dvr.DVRMACs(dvrMACs), networks(dvr), dvr.portWithRules(distributed, nil), dvr.portWithRules(pairedPort(), nil)),
		"dvr-tunnel":      slices.Concat(dvrTunnel.Base(), dvrTunnel.DVRMACs(dvrMACs), dvrTunnel.Network(vxlanNetwork), Leaving(distributed, dvrMACs.Local)),
		"dvr-physical": slices.Concat(dvrPhysical.Base(), dvrPhysical.DVRMACs(dvrMACs),
			dvrPhysical.Network(Network{VLAN: distributed.VLAN, Segment: vlanNetwork.Segment}), Leaving(distributed, dvrMACs.Local)),
	} {
		t.Run(name, func(t *testing.T) {
			path, got := filepath.Join("testdata", name+".flows"), listing(flows)
			if *update {
				if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
					t.Fatal(err)
				}
			}
			want, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			if diff := gocmp.Diff(string(want), got); diff != "" {
				t.Errorf("flows differ from %s; review them and run with -update (-want +got):\n%s", path, diff)
			}
			checkWithOVS(t, path)
		})
	}
}

// listing gives flows in the order in which the switch tries them.
func listing(flows []Flow) string {
	var table Table
	table.Set("all", flows)
	rank := func(e Entry) (rank int) {
		var id, priority int
		_, _ = fmt.Sscanf(string(e.Selector), "table=%d,priority=%d", &id, &priority)
		return id<<16 - priority
	}
	entries := table.Entries()
	slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Compare(rank(a), rank(b)) })
	var text strings.Builder
	for _, entry := range entries {
		fmt.Fprintln(&text, entry)
	}
	return text.String()
}

// checkWithOVS also fails on warnings: ovs-ofctl only warns when it drops a field whose prerequisite is missing.
func checkWithOVS(t *testing.T, path string) {
	t.Helper()
	var complaints strings.Builder
	cmd := exec.CommandContext(t.Context(), "ovs-ofctl", "--protocols=OpenFlow14", "parse-flows", path)
	cmd.Stderr = &complaints
	if err := cmd.Run(); err != nil || complaints.Len() > 0 {
		t.Errorf("ovs-ofctl does not take %s as it is: %v\n%s", path, err, &complaints)
	}
}

func (b Integration) portWithRules(p Port, ids ConjunctionIDs) []Flow {
	return append(b.Port(p), b.Rules(p, ids)...)
}
