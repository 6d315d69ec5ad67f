package topology_test

import (
	"fmt"
	"strings"
	"testing"

	"shunt/agent/source/topology"
)

const withVPN = `
nodes: [{name: node1, tunnel_address: 10.91.0.1}]
networks:
  - {name: blue, type: vxlan, vni: 1, subnets: [10.1.0.0/24, "fd00:1::/64"]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
routers:
  - name: r1
    node: node1
    interfaces: [{network: blue, addresses: [10.1.0.1, "fd00:1::1"]}]
    gateway: {network: public, addresses: [203.0.113.2]}
    vpn_connections:
      - name: office
        peer_address: 198.51.100.7
        peer_id: there.example
        peer_subnets: [10.2.0.0/24]
        psk: sesame
        ike: {version: 1}
`

func TestVPNConnections(t *testing.T) {
	file, err := topology.Parse("file", []byte(withVPN))
	if err != nil {
		t.Fatal(err)
	}
	c := file.Desired(file.Router("r1")).VPNConnections[0]
	if got, want := fmt.Sprintln(c.AdminUp, c.Passive, c.Local, c.Peer, string(c.Key), c.IKE, c.DPD), "true false {203.0.113.2  [10.1.0.0/24]} "+
		"{198.51.100.7 @there.example [10.2.0.0/24]} sesame {{aes-128 sha256 group14 1h0m0s} 1 false} {hold 30s 2m0s}\n"; got != want {
		t.Errorf("got  %swant %s", got, want)
	}
	file.RedactKeys()
	if text, err := file.Marshal(); err != nil || strings.Contains(string(text), "sesame") {
		t.Errorf("redacted, the file is (%v)\n%s", err, text)
	}
	for _, c := range []struct{ old, new, want string }{
		{"    gateway:", "    #", "needs a gateway"},
		{"psk: sesame", "", "pre-shared key is empty"},
		{"psk: sesame", "psk: [sesame]", "must be a single value"},
		{"psk: sesame", "psk: *sesame", "put it in quotes"},
		{"198.51.100.7", `"2001:db8::7"`, "has no IPv6 address"},
		{"there.example", `"there\nauto=add"`, "the identity"},
		{"[10.2.0.0/24]", "[]", "needs a local and a peer subnet"},
		{"version: 1", "version: 3", "neither v1 nor v2"},
		{"version: 1", "pfs: group1", `unknown PFS group "group1"`},
		{"version: 1", "lifetime: 59", "under 60 seconds"},
	} {
		_, err := topology.Parse("file", []byte(strings.Replace(withVPN, c.old, c.new, 1)))
		if text := fmt.Sprint(err); !strings.Contains(text, c.want) || strings.Contains(text, "sesame") {
			t.Errorf("with %q: %v, want %s", c.new, err, c.want)
		}
	}
}
