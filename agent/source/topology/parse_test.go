package topology

import (
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/model"
)

var byValue = cmp.Options{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.EquateEmpty()}

func sample(t testing.TB) string {
	t.Helper()
	text, err := os.ReadFile("testdata/cluster.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func mustParse(t testing.TB, text string) *File {
	t.Helper()
	file, err := Parse("f", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestMistakeGetsItsLineAndReason(t *testing.T) {
	for _, c := range []struct{ old, new, want string }{
		{"version: 1", "version: 2", "f:1: version: this build of Shunt reads version 1"},
		{"version: 1", "versions: 1", `f:1: unknown key "versions"; the keys here are: version, release, nodes`},
		{"name: node2", "name: node1", "f:4: nodes[1].name: node1 is already used on line 3"},
		{"192.0.2.2", "192.0.2.1", "f:4: nodes[1].tunnel_address: 192.0.2.1 is already used on line 3"},
		{"192.0.2.2", "192.0.2.256", `f:4: nodes[1].tunnel_address: "192.0.2.256" is not an address`},
		{", tunnel_address: 192.0.2.1", "", "f:19: ports[0].node: node1 needs a tunnel_address"},
		{"vni: 100", "vni: 16777216", "f:6: networks[0].vni: must be given, from 1 to 16777215"},
		{"vni: 100", "vni: 1.5", `f:6: networks[0].vni: "1.5" is not a decimal number`},
		{"vni: 100", "vni: 100, vlan: 5", "f:6: networks[0].vlan: does not apply to a vxlan network"},
		{"vni: 100", "vni: 100, mtu: 1000", "f:6: networks[0].mtu: must be from 1280"},
		{"type: vxlan", "type: gre", "f:6: networks[0].vni: does not apply to a gre network"},
		{"type: vxlan, vni: 100", "type: gre, gre_key: 4294967296", "f:6: networks[0].gre_key: \"4294967296\" is not a decimal number from 0 to 4294967295"},
		{"192.0.2.2", "\"2001:db8::2\"", "f:4: nodes[1].tunnel_address: no tunnel leads from 2001:db8::2 to 192.0.2.1"},
		{"admin_up: no", "qos: {dscp: 64}", "f:37: ports[2].qos.dscp: must be from 0 to 63"},
		{"admin_up: no", "qos: {ingress: {burst_kbits: 8}}", "f:37: ports[2].qos.ingress.burst_kbits: needs kbps"},
		{"admin_up: no", "qos: {egress: {kbps: 8}, min_kbps: 9}", "f:37: ports[2].qos.min_kbps: exceeds the egress limit"},
		{"admin_up: no", "subports: [{port: db1, vlan: 4095}]", "f:37: ports[2].subports[0].vlan: must be given, from 1 to 4094"},
		{"admin_up: no", "subports: [{port: db1, vlan: 1}, {port: db1, vlan: 2}]", "f:37: ports[2].subports[1].port: db1 is already used"},
		{"admin_up: no", "subports: [{port: db1, vlan: 1}, {port: db9, vlan: 1}]", "f:37: ports[2].subports[1].vlan: 1 is already used"},
		{"admin_up: no", "subports: [{port: web, vlan: 1}]", "f:37: ports[2].subports[0].port: web is on node1"},
		{"admin_up: no", "subports: [{port: db2, vlan: 1}]", "f:37: ports[2].subports[0].port: db2 has subports itself"},
		{"version: 1", "release: yoga", `f:1: release: "yoga" is not zed or a later release`},
		{"admin_up: no", "tx_steering: fast", "f:37: ports[2].tx_steering: must be hash or thread"},
		{"admin_up: no", "tx_steering: hash", "f:37: ports[2].tx_steering: needs a release of 2023.2 or later"},
		{"admin_up: no", `local_ips: [{address: "fd00::9"}]`, "f:37: ports[2].local_ips[0].address: must be an IPv4 address"},
		{"admin_up: no", "local_ips: [{address: 10.9.9.9, fixed_ip: 10.9.9.8}]", "f:37: ports[2].local_ips[0].fixed_ip: must be one of the port's"},
		{"admin_up: no", "local_ips: [{address: 10.9.9.9}, {address: 10.9.9.9}]", "f:37: ports[2].local_ips[1].address: 10.9.9.9 is already used"},
		{"type: vxlan", "type: stt", "f:6: networks[0].type: must be vxlan"},
		{"type: vlan, physical_network: physnet1, vlan: 010", "type: vxlan, vni: 100", "f:7: networks[1].vni: 100 is already used on line 6"},
		{"10.0.0.0/24", "10.0.0.1/24", "f:6: networks[0].subnets[0]: 10.0.0.1/24 has host bits set"},
		{"10.0.0.0/24", "10.0.0.0/24, 10.0.0.0/8", "f:6: networks[0].subnets[1]: 10.0.0.0/8 overlaps"},
		{"{direction: egress}", "{protocol: tcp}", "f:11: security_groups[0].rules[0].direction: must be ingress or egress"},
		{"{direction: egress}", "{direction: egress, ports: 80}", "f:11: security_groups[0].rules[0].ports: needs protocol"},
		{"8000-8099", "8099-8000", `f:12: security_groups[0].rules[1].ports: "8099-8000" is not a port`},
		{"8000-8099", "[80, 443]", "f:12: security_groups[0].rules[1].ports: must be a single value"},
		{"protocol: tcp", "protocol: tcp, family: ipv4", "f:12: security_groups[0].rules[1].remote_prefix: fd00::/64 does not fit an IPv4"},
		{"icmp_type: 128, ", "", "f:13: security_groups[0].rules[2].icmp_code: needs icmp_type"},
		{"icmp_type: 128", "icmp_type: 256", "f:13: security_groups[0].rules[2].icmp_type: \"256\" is not a decimal number from 0 to 255"},
		{"remote_group: db", "remote_group: dbs", `f:14: security_groups[0].rules[3].remote_group: security_groups has no entry called "dbs"`},
		{"remote_group: db", "remote_group: ", "f:14: security_groups[0].rules[3].remote_group: has no value"},
		{"remote_group: db", `remote_group: ""`, "f:14: security_groups[0].rules[3].remote_group: is empty"},
		{"remote_group: db", "remote_group: db, remote_prefix: 10.0.0.1", "f:14: security_groups[0].rules[3].remote_group: cannot be combined"},
		{"name: db1", `name: "a,actions=drop"`, `f:24: ports[1].name: "a,actions=drop" is not a name`},
		{"    mac: fa:16:3e:00:00:01\n", "", "f:17: ports[0].mac: must be given"},
		{"fa:16:3e:00:00:01", "01:00:5e:00:00:01", "f:20: ports[0].mac: must be given, as a unicast"},
		{"fa:16:3e:00:00:03", "FA:16:3E:00:00:02", "f:35: ports[2].mac: fa:16:3e:00:00:02 is already used on line 27"},
		{"[10.0.0.3]", "[10.0.0.2]", "f:36: ports[2].addresses[0]: 10.0.0.2 is already used on line 28"},
		{"[10.0.0.3]", "[10.0.1.3]", "f:36: ports[2].addresses[0]: 10.0.1.3 is in no subnet"},
		{"[10.0.0.3]", "10.0.0.3", "f:36: ports[2].addresses: must be a list"},
		{"admin_up: no", "admin_up: maybe", `f:37: ports[2].admin_up: "maybe" is neither true nor false`},
		{"admin_up: no", "name: db3", `f:37: ports[2]: key "name" is already given on line 34`},
		{"admin_up: no", "port_security: false", "f:37: ports[2].port_security: is off"},
		{"    name: db1", "    <<: *db\n    name: db1", "ports[1]: is merged into itself"},
		{"    network: blue", "\tnetwork: blue", "invalid YAML"},
		{"networks:", "---\nnetworks:", "f:5: a second YAML document"},
	} {
		_, err := Parse("f", []byte(strings.Replace(sample(t), c.old, c.new, 1)))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q for %q:\n got %v\nwant %s", c.new, c.old, err, c.want)
		}
	}
}

// A file that is caught half-written must not unbind every port.
func TestEmptyFileIsRefused(t *testing.T) {
	for _, text := range []string{"", "# nothing\n", "---\n", "{}", "nodes:\n"} {
		if _, err := Parse("f", []byte(text)); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestEditorsDoNotChangeTheMeaning(t *testing.T) {
	text := sample(t)
	for name, variant := range map[string]string{
		"CRLF":             strings.ReplaceAll(text, "\n", "\r\n"),
		"byte order mark":  "\ufeff" + text,
		"document markers": "---\n" + text + "---\n",
	} {
		if diff := cmp.Diff(mustParse(t, text), mustParse(t, variant), byValue); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
	}
}

func TestAliasesCannotExhaustMemory(t *testing.T) {
	text := "nodes: [{name: n}]\nsecurity_groups:\n- &g {name: g, rules: [&r {direction: egress}" +
		strings.Repeat(", *r", 5000) + "]}\n" + strings.Repeat("- *g\n", 5000)
	if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), "expands to more than") {
		t.Errorf("got %v", err)
	}
}

func TestManualsExamplesAreValid(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/reference/topology.md")
	if err != nil {
		t.Fatal(err)
	}
	examples := regexp.MustCompile("(?s)```yaml\n(version: .*?)```").FindAllSubmatch(manual, -1)
	if len(examples) == 0 {
		t.Fatal("the manual has no complete example")
	}
	for _, example := range examples {
		mustParse(t, string(example[1]))
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	f.Add(variedCluster)
	f.Add(routedTopology)
	f.Add("nodes: [{name: no}, {name: 'null'}, {name: 0x10}]")
	f.Add("&a {<<: [*a, *a], nodes: *a}")
	f.Add(`{"nodes": [{"name": "n"}], "ports": [null, [], 1]}`)
	f.Fuzz(func(t *testing.T, text string) {
		file, err := Parse("f", []byte(text))
		if err != nil {
			if !strings.HasPrefix(err.Error(), "f:") {
				t.Fatalf("the error names no file: %v", err)
			}
			return
		}
		for _, node := range file.Nodes {
			file.switchState(model.SwitchSettings{Host: node.Name, DistributedRouting: true})
			file.RoutersOn(node.Name)
		}
		written, err := file.Marshal()
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(file, mustParse(t, string(written)), byValue); diff != "" {
			t.Errorf("changed by being written and read again:\n%s", diff)
		}
	})
}

func TestSyntaxErrorsNameWhatPastingLeft(t *testing.T) {
	for text, want := range map[string]string{
		"nodes:\n\t- name: n\n":                 "line 2 is indented with a tab",
		"```yaml\nnodes: [{name: n}]\n```\n":    "line 1 is Markdown",
		"version:\u00a01\nnodes: [{name: n}]\n": "line 1 has a no-break space",
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}
