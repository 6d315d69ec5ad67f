package hybridfw

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

const (
	webPortID  = "3f1c9a52-7be0-4c55-9d0e-0a1b2c3d4e5f"
	peersSetID = "8d2e6b14-55aa-4f0c-b1c7-99887766aabb"
)

func members(prefixes ...string) (all []model.Member) {
	for _, text := range prefixes {
		all = append(all, model.Member{Prefix: netip.MustParsePrefix(text)})
	}
	return all
}

func webPort(rules ...model.Rule) *Port {
	return &Port{
		ID: webPortID, Zone: 4097,
		Port: &model.Port{
			ID: webPortID, MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, 1}, PortSecurity: true,
			IPs: []netip.Addr{netip.MustParseAddr("10.0.0.1")},
		},
		Policy: policy.OfGroups([]*model.SecurityGroup{{ID: "web", Rules: rules}}),
		Sets:   policy.Sets{peersSetID: members("10.0.0.1/32", "10.0.0.2/32")},
	}
}

var (
	anyOut    = model.Rule{Direction: model.Egress, Family: model.IPv4}
	peersIn   = model.Rule{Direction: model.Ingress, Family: model.IPv4, RemoteSet: peersSetID}
	highTCPIn = model.Rule{Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP, Ports: &model.PortRange{Min: 8000, Max: 8080}}
)

func assemble(ports ...*Port) ruleset.Ruleset {
	var rules []PortRules
	for _, port := range ports {
		rules = append(rules, port.Compile(model.IPv4))
	}
	return Assemble(rules)
}

func TestWhatWasWrittenIsNotWrittenAgain(t *testing.T) {
	want := &Firewall{Rules: map[model.Family]ruleset.Ruleset{model.IPv4: assemble(webPort(anyOut))}}
	if have := want.Written(); !have.Holds(want) {
		t.Errorf("the next write would be\n%s", Diff(have.Rules[model.IPv4], want.Rules[model.IPv4]))
	}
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
		if diff := cmp.Diff(want, rules["filter"].Rules(chainPrefix+chain)); diff != "" {
			t.Errorf("%s: %s", chain, diff)
		}
	}
	if diff := cmp.Diff(map[string]model.Zone{"tap3f1c9a52-7b": 4097}, Zones(rules)); diff != "" {
		t.Error(diff)
	}
}

func TestHybridChangeCostsOnlyItsOwnRules(t *testing.T) {
	var ports []*Port
	for i := range 100 {
		port := webPort(anyOut, peersIn)
		port.ID, port.Zone = model.PortID(fmt.Sprintf("port%03d", i)), model.Zone(5000+i)
		ports = append(ports, port)
	}
	all, fewer := assemble(ports...), assemble(slices.Delete(slices.Clone(ports), 50, 51)...)
	ports[50].Policy = policy.Port{}
	for what, script := range map[string]string{
		"adding": Diff(written(fewer), all), "removing": Diff(written(all), fewer), "changing": Diff(written(all), assemble(ports...)),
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
		"-p gre -j RETURN":     "-p 47 -j RETURN",
		"-p ipencap -j RETURN": "-p 4 -j RETURN",
		"-p 6 -j RETURN":       "-p tcp -j RETURN",
		"-p icmpv6 -j DROP":    "-p ipv6-icmp -j DROP",
		"-s ::10.0.0.1/128 -m mac --mac-sourceFA:16:3E:00:00:01 -j RETURN": "-s ::a00:1/128 -m mac --mac-source fa:16:3e:00:00:01 -j RETURN",
	} {
		rules := ruleset.Ruleset{"filter": {inputChain: {Rules: []string{saved}}, "INPUT": {Rules: []string{saved}}}}
		got := Respell(rules, map[string]model.Protocol{"gre": 47, "ipencap": 4})["filter"]
		if got.Rules(inputChain)[0] != want || got.Rules("INPUT")[0] != saved {
			t.Errorf("%s became %s, and in another owner's chain %s", saved, got.Rules(inputChain), got.Rules("INPUT"))
		}
	}
}

func TestRevokedConnections(t *testing.T) {
	router := func(rules ...model.Rule) *Port {
		port := webPort(rules...)
		port.Port.AddressPairs = []model.AddressPair{{MAC: port.Port.MAC, Prefix: netip.MustParsePrefix("0.0.0.0/0")}}
		return port
	}
	cluster := func(rules ...model.Rule) *Port {
		port := router(rules...)
		port.Sets[peersSetID] = append(port.Sets[peersSetID], model.Member{Prefix: netip.MustParsePrefix("0.0.0.0/0"), MAC: model.MAC{2, 5: 2}})
		return port
	}
	for _, test := range []struct {
		name, from, to string
		port           *Port
		want           Mark
	}{
		{"a member's", "10.0.0.2", "10.0.0.1", webPort(peersIn), 0},
		{"a stranger's", "10.0.0.3", "10.0.0.1", webPort(peersIn, anyOut), markRevoked},
		{"restored", "10.0.0.3", "10.0.0.1", webPort(highTCPIn), 0},
		{"the guest's own, which its membership does not allow", "10.0.0.1", "10.0.0.3", webPort(peersIn), markRevoked},
		{"to a port that may use any source", "10.0.0.3", "10.0.0.1", router(anyOut), markRevoked},
		{"in transit, allowed one way", "10.0.0.3", "10.9.0.1", router(anyOut), markRevokedIf[model.Ingress]},
		{"in transit, allowed the other way", "10.0.0.3", "10.9.0.1", router(highTCPIn), markRevokedIf[model.Egress]},
		{"in transit, allowed both ways", "10.0.0.3", "10.9.0.1", router(anyOut, highTCPIn), 0},
		{"in transit, allowed neither way", "10.0.0.3", "10.9.0.1", router(), markRevoked},
		{"from a member's fixed address", "10.0.0.2", "10.0.0.1", cluster(peersIn), 0},
		{"from what may be a member's pod", "10.8.0.1", "10.0.0.1", cluster(peersIn), markByMAC[model.Ingress]},
		{"between pods", "10.8.0.1", "10.9.0.1", cluster(peersIn, anyOut), markByMAC[model.Ingress]},
	} {
		first := policy.Packet{Protocol: model.TCP, Source: netip.MustParseAddrPort(test.from + ":40000"), Destination: netip.MustParseAddrPort(test.to + ":8000")}
		if got := test.port.Evaluator().Mark(first); got != test.want {
			t.Errorf("a connection %s has the mark %#x, want %#x", test.name, got, test.want)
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
	if got := fmt.Sprint(SetMembers(members("0.0.0.0/0", "10.0.0.9/24", "fd00::1/128"), model.IPv4)); got != "[0.0.0.0/1 10.0.0.0/24 128.0.0.0/1]" {
		t.Error(got)
	}
}
