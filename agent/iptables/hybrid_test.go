package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

const (
	webPortID  = "3f1c9a52-7be0-4c55-9d0e-0a1b2c3d4e5f"
	peersSetID = "8d2e6b14-55aa-4f0c-b1c7-99887766aabb"
)

func webPort(rules ...model.Rule) *HybridPort {
	return &HybridPort{
		ID: webPortID, Zone: 4097,
		Port: &model.Port{
			ID: webPortID, MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, 1}, PortSecurity: true,
			IPs: []netip.Addr{netip.MustParseAddr("10.0.0.1")},
		},
		Groups: []*model.SecurityGroup{{ID: "web", Rules: rules}},
		Sets:   map[model.AddressSetID][]netip.Prefix{peersSetID: {netip.MustParsePrefix("10.0.0.1/32"), netip.MustParsePrefix("10.0.0.2/32")}},
	}
}

var (
	anyOut    = model.Rule{Direction: model.Egress, Family: model.IPv4}
	peersIn   = model.Rule{Direction: model.Ingress, Family: model.IPv4, RemoteSet: peersSetID}
	highTCPIn = model.Rule{Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP, Ports: &model.PortRange{Min: 8000, Max: 8080}}
)

func assemble(ports ...*HybridPort) ruleset.Ruleset {
	var rules []PortRules
	for _, port := range ports {
		rules = append(rules, port.Compile(model.IPv4))
	}
	return Assemble(rules)
}

func TestHybridPortHasTheStockChains(t *testing.T) {
	portsWithoutTransport := model.Rule{Direction: model.Ingress, Family: model.IPv4, Protocol: 47, Ports: &model.PortRange{Min: 1, Max: 1}}
	rules := assemble(webPort(anyOut, peersIn, highTCPIn, highTCPIn, portsWithoutTransport))
	want := map[string][]string{
		"i3f1c9a52-7": {
			"-m connmark --mark 0x800000/0x800000 -j DROP",
			"-m state --state RELATED,ESTABLISHED -j RETURN",
			"-d 10.0.0.1/32 -p udp -m udp --sport 67 --dport 68 -j RETURN",
			"-d 255.255.255.255/32 -p udp -m udp --sport 67 --dport 68 -j RETURN",
			"-m set --match-set NIPv48d2e6b14-55aa-4f0c-b1c7- src -j RETURN",
			"-p tcp -m multiport --dports 8000:8080 -j RETURN",
			"-m state --state INVALID -j DROP",
			"-j neutron-openvswi-sg-fallback",
		},
		"o3f1c9a52-7": {
			"-s 0.0.0.0/32 -d 255.255.255.255/32 -p udp -m udp --sport 68 --dport 67 -j RETURN",
			"-j neutron-openvswi-s3f1c9a52-7",
			"-p udp -m udp --sport 68 --dport 67 -j RETURN",
			"-p udp -m udp --sport 67 --dport 68 -j DROP",
			"-m connmark --mark 0x800000/0x800000 -j DROP",
			"-m state --state RELATED,ESTABLISHED -j RETURN",
			"-j RETURN",
			"-m state --state INVALID -j DROP",
			"-j neutron-openvswi-sg-fallback",
		},
		"s3f1c9a52-7": {"-s 10.0.0.1/32 -m mac --mac-source fa:16:3e:00:00:01 -j RETURN", "-j DROP"},
	}
	for chain, want := range want {
		if diff := cmp.Diff(want, rules["filter"].Rules(hybridOwn+chain)); diff != "" {
			t.Errorf("%s: %s", chain, diff)
		}
	}
	if diff := cmp.Diff(map[string]model.Zone{"tap3f1c9a52-7b": 4097}, Zones(rules)); diff != "" {
		t.Error(diff)
	}
}

func TestHybridChangeCostsOnlyItsOwnRules(t *testing.T) {
	var ports []*HybridPort
	for i := range 100 {
		port := webPort(anyOut, peersIn)
		port.ID, port.Zone = model.PortID(fmt.Sprintf("port%03d", i)), model.Zone(5000+i)
		ports = append(ports, port)
	}
	all, fewer := assemble(ports...), assemble(slices.Delete(slices.Clone(ports), 50, 51)...)
	ports[50].Groups = nil
	for what, script := range map[string]string{
		"adding": DiffHybrid(fewer, all), "removing": DiffHybrid(all, fewer), "changing": DiffHybrid(all, assemble(ports...)),
	} {
		if script == "" {
			t.Errorf("%s a port writes nothing", what)
		}
		for line := range strings.Lines(script) {
			if line[0] != '*' && line != "COMMIT\n" && !strings.Contains(line, "port050") {
				t.Errorf("%s a port writes %s", what, line)
			}
		}
	}
}

func TestRespellUndoesWhatVersionsOfIptablesPrint(t *testing.T) {
	for saved, want := range map[string]string{
		"-p gre -j RETURN":  "-p 47 -j RETURN",
		"-p 6 -j RETURN":    "-p tcp -j RETURN",
		"-p icmpv6 -j DROP": "-p ipv6-icmp -j DROP",
		"-s ::10.0.0.1/128 -m mac --mac-sourceFA:16:3E:00:00:01 -j RETURN": "-s ::a00:1/128 -m mac --mac-source fa:16:3e:00:00:01 -j RETURN",
	} {
		rules := ruleset.Ruleset{"filter": {inputChain: {Rules: []string{saved}}, "INPUT": {Rules: []string{saved}}}}
		got := Respell(rules, map[string]model.Protocol{"gre": 47})["filter"]
		if got.Rules(inputChain)[0] != want || got.Rules("INPUT")[0] != saved {
			t.Errorf("%s became %s, and in another owner's chain %s", saved, got.Rules(inputChain), got.Rules("INPUT"))
		}
	}
}

func TestRevokedConnections(t *testing.T) {
	router := func(rules ...model.Rule) *HybridPort {
		port := webPort(rules...)
		port.Port.AddressPairs = []model.AddressPair{{MAC: port.Port.MAC, Prefix: netip.MustParsePrefix("0.0.0.0/0")}}
		return port
	}
	for _, test := range []struct {
		name, from, to string
		before, now    *HybridPort
		marked, want   bool
	}{
		{"a member's", "10.0.0.2", "10.0.0.1", nil, webPort(peersIn), false, false},
		{"a stranger's", "10.0.0.3", "10.0.0.1", nil, webPort(peersIn, anyOut), false, true},
		{"restored", "10.0.0.3", "10.0.0.1", nil, webPort(highTCPIn), true, false},
		{"the guest's own, which its membership does not allow", "10.0.0.1", "10.0.0.3", nil, webPort(peersIn), false, true},
		{"to a port that may use any source", "10.0.0.3", "10.0.0.1", nil, router(anyOut), false, true},
		{"in transit, with one direction lost", "10.0.0.3", "10.9.0.1", router(anyOut, highTCPIn), router(anyOut), false, true},
		{"in transit, with that direction restored", "10.0.0.3", "10.9.0.1", router(anyOut), router(anyOut, highTCPIn), true, false},
		{"in transit and revoked, after another change", "10.0.0.3", "10.9.0.1", router(anyOut, peersIn), router(anyOut), true, true},
		{"in transit and allowed, after another change", "10.0.0.3", "10.9.0.1", router(anyOut, peersIn), router(anyOut), false, false},
		{"in transit, after a restart", "10.0.0.3", "10.9.0.1", nil, router(anyOut), false, false},
	} {
		var before *Judge
		if test.before != nil {
			before = new(test.before.Judge())
		}
		opening := Opening{Protocol: model.TCP, Source: netip.MustParseAddrPort(test.from + ":40000"), Destination: netip.MustParseAddrPort(test.to + ":8000")}
		if got := test.now.Judge().Revoked(opening, test.marked, before); got != test.want {
			t.Errorf("a connection %s: revoked is %t", test.name, got)
		}
	}
}

func TestNamesFromUsersStayText(t *testing.T) {
	for _, id := range []model.PortID{"a b", "a+", "a\n-F", `a"`} {
		if Nameable(id) {
			t.Errorf("%q may stand in a rule", id)
		}
	}
	long := strings.Repeat("x", 40)
	names := map[string]bool{}
	for _, id := range []string{"web", "a b\n", long + "1", long + "2", peersSetID} {
		name := SetName(model.AddressSetID(id), model.IPv6)
		if names[name] || len(name) > 29 || !plainPattern.MatchString(name) || SetFamily(name) != model.IPv6 {
			t.Errorf("%q gives the ipset %q", id, name)
		}
		names[name] = true
	}
}

func TestSetMembersSplitsAPrefixOfNoLength(t *testing.T) {
	members := []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("10.0.0.9/24"), netip.MustParsePrefix("fd00::1/128")}
	if got := fmt.Sprint(SetMembers(members, model.IPv4)); got != "[0.0.0.0/1 10.0.0.0/24 128.0.0.0/1]" {
		t.Error(got)
	}
}
