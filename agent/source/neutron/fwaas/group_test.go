package fwaas

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/policy"
)

const (
	ruleID    = "0c5b1f0e-52a7-4f0a-8d0e-3f1d2a6b7c01"
	soundRule = `{"id": "` + ruleID + `", "action": "allow", "enabled": true, "ip_version": 4, "protocol": "tcp",
		"source_ip_address": "10.0.0.5/24", "destination_ip_address": null, "source_port": null, "destination_port": "80:89"}`
	allowAll = `{"id": "` + ruleID + `", "action": "allow", "enabled": true, "ip_version": 4}`
)

func decode(t *testing.T, rules ...string) Group {
	t.Helper()
	var g Group
	text := `{"id": "` + ruleID + `", "tenant_id": "p", "admin_state_up": true, "ingress_rule_list": [` + strings.Join(rules, ",") + `]}`
	if err := json.Unmarshal([]byte(text), &g); err != nil {
		t.Fatal(err)
	}
	return g
}

func TestASoundRule(t *testing.T) {
	g := decode(t, soundRule)
	want := []model.FirewallRule{{
		ID: ruleID, Action: model.FirewallAllow, Family: model.IPv4, Protocol: model.TCP,
		Source: netip.MustParsePrefix("10.0.0.0/24"), DestinationPorts: &model.PortRange{Min: 80, Max: 89},
	}}
	if !reflect.DeepEqual(g.Ingress, want) || g.Project != "p" {
		t.Errorf("got %+v", g.FirewallGroup)
	}
}

func TestARuleThatCannotBeUnderstoodDenies(t *testing.T) {
	web := policy.Packet{Protocol: model.TCP, Source: netip.MustParseAddrPort("10.0.0.5:1"), Destination: netip.MustParseAddrPort("10.1.0.5:80")}
	verdict := func(g Group, p policy.Packet) policy.Action {
		return policy.OfFirewall(g.FirewallGroup, model.Ingress).Evaluate(p, nil).Action
	}
	if verdict(decode(t, soundRule), web) != policy.Allow {
		t.Fatal("the sound rule does not allow")
	}
	for _, edit := range [][2]string{
		{`"allow"`, `"log"`}, {`true`, `null`}, {`: 4`, `: 5`}, {`: 4`, `: "4"`}, {`"tcp"`, `"tcp -j ACCEPT"`}, {`"tcp"`, `"icmp"`}, {`"tcp"`, `6`},
		{`"10.0.0.5/24"`, `"fd00::/8"`}, {`"10.0.0.5/24"`, `"10.0.0.5\n-A"`}, {`"80:89"`, `"89:80"`}, {`"80:89"`, `80`}, {`"80:89"`, `"80:70000"`},
		{ruleID, "a b"}, {soundRule, `"rule"`},
	} {
		g := decode(t, strings.Replace(soundRule, edit[0], edit[1], 1), allowAll)
		p := web
		if edit[1] == `"icmp"` {
			p.Protocol = model.ICMP
		}
		if g.Ingress[0].Invalid == "" || verdict(g, p) != policy.Deny {
			t.Errorf("with %s for %s the rule is %+v, and does not deny", edit[1], edit[0], g.Ingress[0])
		}
	}
	web.Source = netip.MustParseAddrPort("10.9.0.5:1")
	if verdict(decode(t, strings.Replace(soundRule, "80:89", "http", 1), allowAll), web) != policy.Allow {
		t.Error("a rule with bad ports denies other sources than its own")
	}
}
