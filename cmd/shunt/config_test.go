package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestConfigPrintsWhatIsInForce(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{
		"neutron.conf": "[DEFAULT]\nhost = node1\ntransport_url = rabbit://u:hunter2@192.0.2.1/?ssl=1\n[nova]\npassword = hunter2\n" +
			"[agent]\nroot_helper = sudo -n\n",
		"agent.ini":    "[OVS]\nbridge_mappings = a:br-a, b:br-b\ntunnel_bridge = br-early\n",
		"d/site.conf":  "[ovs]\ntunnel_bridge = br-late\n",
		"cluster.yaml": "nodes: [{name: node1, tunnel_address: 192.0.2.7}]\nnetworks: [{name: n, type: gre, gre_key: 1}]\n",
	} {
		if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	args := strings.Fields("config --config-file neutron.conf --config-file=agent.ini --config-dir d --debug --topology cluster.yaml")
	text, err := runShunt(t, append(args, "--json")...)
	var got map[string]map[string]any
	if err != nil || json.Unmarshal([]byte(text), &got) != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	for option, want := range map[string]any{
		"default.transport_url":             "rabbit://u:****@192.0.2.1/?ssl=1",
		"default.debug":                     true,
		"default.log_file":                  nil,
		"ovs.bridge_mappings":               []any{"a:br-a", "b:br-b"},
		"ovs.tunnel_bridge":                 "br-late",
		"ovs.local_ip":                      "192.0.2.7",
		"agent.tunnel_types":                []any{"vxlan", "gre"},
		"agent.extensions":                  []any{},
		"agent.vxlan_udp_port":              4789.0,
		"oslo_messaging_rabbit.ssl":         true,
		"oslo_messaging_rabbit.processname": "neutron-openvswitch-agent",
	} {
		section, name, _ := strings.Cut(option, ".")
		if diff := cmp.Diff(want, got[section][name]); diff != "" {
			t.Errorf("%s: -want +got:\n%s", option, diff)
		}
	}

	readable, err := runShunt(t, args...)
	for _, want := range []string{
		`(?m)^\[ovs\]\n  bridge_mappings +\["a:br-a","b:br-b"\] +agent.ini:2\n  tunnel_bridge +"br-late" +d/site.conf:2$`,
		`root_helper +"sudo -n" +neutron.conf:7 \(without effect here\)`, `debug +true +command line`,
	} {
		if err != nil || !regexp.MustCompile(want).MatchString(readable) {
			t.Errorf("nothing matches %s (%v):\n%s", want, err, readable)
		}
	}
	if strings.Contains(text+readable, "hunter2") {
		t.Error("a password is shown")
	}
}
