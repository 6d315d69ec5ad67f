package vpn_test

import (
	"encoding/base64"
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l3/ext/vpn"
	"shunt/agent/l3/plan"
	"shunt/agent/linux/strongswan"
	"shunt/agent/model"
)

var update = flag.Bool("update", false, "rewrite the golden files")

var ip = netip.MustParseAddr

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func connection(id model.VPNConnectionID, peerSubnets ...string) model.VPNConnection {
	proposal := model.VPNProposal{Encryption: "aes-128", Integrity: "sha256", Group: "group14", Lifetime: time.Hour}
	return model.VPNConnection{
		ID: id, Service: "service", AdminUp: true, Key: "open sesame",
		Local: model.VPNEnd{Address: ip("203.0.113.2"), Subnets: prefixes("10.1.0.0/24")},
		Peer:  model.VPNEnd{Address: ip("198.51.100.7"), Subnets: prefixes(peerSubnets...)},
		IKE:   model.IKEPolicy{VPNProposal: proposal, Version: 2}, IPsec: model.IPsecPolicy{VPNProposal: proposal},
		DPD: model.DeadPeerDetection{Action: "hold", Interval: 30 * time.Second, Timeout: 2 * time.Minute},
	}
}

func port(id model.PortID, address string) model.RouterPort {
	return model.RouterPort{ID: id, MAC: model.MAC{0xfa, 0, 0, 0, 0, id[0]}, Addresses: prefixes(address), AdminUp: true}
}

func router(connections ...model.VPNConnection) *model.Router {
	return &model.Router{
		ID: "r1", AdminUp: true, Interfaces: []model.RouterPort{port("inside", "10.1.0.1/24")},
		Gateway: &model.Gateway{RouterPort: port("gateway", "203.0.113.2/24"), SNAT: true}, VPNConnections: connections,
	}
}

func compile(t *testing.T, r *model.Router, facts plan.Facts) *plan.Plan {
	t.Helper()
	facts.IPv6 = true
	p, err := plan.Compiler{Settings: &model.RouterSettings{}, Extensions: []plan.Extension{vpn.Share}}.Compile(r, facts)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func guards(ns *plan.Namespace) int {
	return len(ns.IPTables[model.IPv4]["mangle"].Rules("neutron-l3-agent-FORWARD"))
}

func TestFilesAndRules(t *testing.T) {
	groups, old, signed, down := connection("groups", "10.2.0.0/24", "10.3.0.9/16"), connection("old", "0.0.0.0/0"),
		connection("signed", "fd00:2::/64"), connection("down", "10.4.0.0/24")
	groups.Local.Subnets, groups.Local.ID, groups.Peer.ID = prefixes("10.1.0.0/24", "10.1.1.0/24"), "@here.example", "@admin@there.example"
	groups.IPsec.Encryption, groups.IPsec.Group, groups.DPD.Action = "aes-256-gcm-16", "group31", "disabled"
	old.IKE = model.IKEPolicy{VPNProposal: model.VPNProposal{Encryption: "3des", Integrity: "sha1", Group: "group5", Lifetime: time.Minute}, Version: 1, Aggressive: true}
	old.Passive, old.DPD.Action = true, "restart-by-peer"
	signed.Local = model.VPNEnd{Address: ip("2001:db8::2"), Subnets: prefixes("fd00:1::/64")}
	signed.Peer.Address, signed.IPsec.AH, signed.IPsec.Transport, signed.IPsec.Integrity = ip("2001:db8::7"), true, true, "aes-xcbc"
	down.AdminUp = false

	p := compile(t, router(groups, old, signed, down), plan.Facts{})
	share := vpn.Share(plan.Input{Router: p.Router})
	var got strings.Builder
	fmt.Fprintln(&got, strongswan.Config(p.IPsec))
	for _, c := range p.IPsec {
		fmt.Fprintln(&got, string(c.Secret), "# initiate:", c.Initiate)
	}
	for _, rule := range share.Rules {
		fmt.Fprintf(&got, "IPv%d %s %s %s\n", rule.Family, rule.Table, rule.Chain, rule.Text)
	}
	for _, match := range share.Excluded {
		fmt.Fprintln(&got, "slow:", match.Source.Prefix, match.Destination.Prefix)
	}
	const path = "testdata/connections.golden"
	if *update {
		if err := os.WriteFile(path, []byte(got.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, err := os.ReadFile(path)
	if diff := cmp.Diff(string(want), got.String()); err != nil || diff != "" {
		t.Errorf("%v; -want +got:\n%s", err, diff)
	}
	if !p.Verdict.Granted() || len(p.Warnings) > 0 {
		t.Errorf("the verdict is %q, with the warnings %q", p.Verdict.Reason(), p.Warnings)
	}
}

func TestTextAddsNoDirective(t *testing.T) {
	fields := map[string]func(*model.VPNConnection, string){
		"id":         func(c *model.VPNConnection, text string) { c.ID = model.VPNConnectionID("a" + text) },
		"peer id":    func(c *model.VPNConnection, text string) { c.Peer.ID = "@" + text },
		"local id":   func(c *model.VPNConnection, text string) { c.Local.ID = text },
		"peer":       func(c *model.VPNConnection, text string) { c.Peer.Address = ip("fe80::1").WithZone(text) },
		"encryption": func(c *model.VPNConnection, text string) { c.IKE.Encryption += text },
		"integrity":  func(c *model.VPNConnection, text string) { c.IPsec.Integrity += text },
		"group":      func(c *model.VPNConnection, text string) { c.IPsec.Group += text },
		"action":     func(c *model.VPNConnection, text string) { c.DPD.Action += text },
	}
	good := compile(t, router(connection("good", "10.2.0.0/24")), plan.Facts{})
	for _, text := range []string{"x\n    leftupdown=/bin/true", "x\n", "x\r", "x y", "x\t: PSK y", `x"`, `x\`, "x#", "x=y", "x\x00", "x\u2028", "include /x", "x{*}"} {
		for field, set := range fields {
			bad := connection("bad", "10.3.0.0/24")
			set(&bad, text)
			p := compile(t, router(bad, connection("good", "10.2.0.0/24")), plan.Facts{})
			if !cmp.Equal(p.IPsec, good.IPsec) || guards(&p.Namespace) != 4 {
				t.Errorf("%q as %s: the daemon gets %v, and there are %d guards", text, field, p.IPsec, guards(&p.Namespace))
			}
			if len(p.Warnings) != 1 || strings.ContainsAny(p.Warnings[0], "\n\r\x00") {
				t.Errorf("%q as %s: the warnings are %q", text, field, p.Warnings)
			}
		}
		c := connection("good", "10.2.0.0/24")
		c.Name, c.Key = model.Name(text), model.Secret(text)
		got := compile(t, router(c), plan.Facts{}).IPsec[0]
		if want := "203.0.113.2 198.51.100.7 : PSK 0s" + base64.StdEncoding.EncodeToString([]byte(text)); string(got.Secret) != want || !cmp.Equal(got.Options, good.IPsec[0].Options) {
			t.Errorf("%q as key and name gives %q and %q", text, string(got.Secret), got.Options)
		}
	}
}

func TestKeysAreNeverPrinted(t *testing.T) {
	p := compile(t, router(connection("a", "10.2.0.0/24")), plan.Facts{})
	values := []any{p.IPsec, p.Router.VPNConnections}
	encoded, err := json.Marshal(values)
	if err != nil {
		t.Fatal(err)
	}
	printed := fmt.Sprintf("%v %+v %#v %s %q %s", values, values, values, values, values, encoded)
	if strings.Contains(printed, "sesame") || strings.Contains(printed, "PSK") || !strings.Contains(printed, model.Redacted) {
		t.Error(printed)
	}
}

func TestWhereTheDaemonRuns(t *testing.T) {
	ha := func(r *model.Router) {
		r.HA, r.VRRP = true, &model.VRRP{Port: port("ha", "169.254.192.1/18"), ID: 1, Wired: true}
		r.VRRP.Port.Subnets = []model.Subnet{{Prefix: netip.MustParsePrefix("169.254.192.0/18")}}
	}
	for _, c := range []struct {
		name            string
		vary            func(*model.Router)
		primary         bool
		daemon, guarded string
	}{
		{"legacy", func(*model.Router) {}, false, "qrouter-r1", "qrouter-r1"},
		{"primary", ha, true, "qrouter-r1", "qrouter-r1"},
		{"backup", ha, false, "", "qrouter-r1"},
		{"with the SNAT namespace", func(r *model.Router) { r.Distributed, r.HostsSNAT = true, true }, false, "snat-r1", "snat-r1"},
		{"without it", func(r *model.Router) { r.Distributed = true }, false, "", ""},
		{"no gateway", func(r *model.Router) { r.Gateway = nil }, false, "", "qrouter-r1"},
		{"all down", func(r *model.Router) { r.VPNConnections[0].AdminUp = false }, false, "", ""},
	} {
		r := router(connection("a", "10.2.0.0/24"))
		c.vary(r)
		var daemon, guarded string
		for _, ns := range compile(t, r, plan.Facts{Connected: true, Running: true, Primary: c.primary}).Namespaces() {
			if len(ns.IPsec) > 0 {
				daemon += ns.Name
			}
			if guards(ns) > 0 {
				guarded += ns.Name
			}
		}
		if daemon != c.daemon || guarded != c.guarded {
			t.Errorf("%s: the daemon is in %q and the guards in %q, want %q and %q", c.name, daemon, guarded, c.daemon, c.guarded)
		}
	}
}

func TestTranslatedConnectionsToThePeerAreRevoked(t *testing.T) {
	revoked := compile(t, router(connection("a", "10.2.0.0/24")), plan.Facts{}).Revoked(nil)
	for _, c := range []struct {
		to, as string
		want   bool
	}{{"10.2.0.5:80", "203.0.113.2:999", true}, {"10.2.0.5:80", "10.1.0.5:999", false}, {"10.3.0.5:80", "203.0.113.2:999", false}} {
		to := netip.MustParseAddrPort(c.to)
		if got := revoked(plan.Connection{
			Source: netip.MustParseAddrPort("10.1.0.5:999"), NewSource: netip.MustParseAddrPort(c.as), Destination: to, NewDestination: to,
		}); got != c.want {
			t.Errorf("to %s as %s: revoked is %t", c.to, c.as, got)
		}
	}
}
