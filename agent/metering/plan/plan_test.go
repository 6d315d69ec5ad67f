package plan

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

const saved = `*filter
:FORWARD ACCEPT [0:0]
:neutron-filter-top - [0:0]
:neutron-l3-agent-FORWARD - [0:0]
:neutron-meter-FORWARD - [0:0]
:neutron-meter-l-6a4c1f0e-9b2 - [0:0]
:neutron-meter-r-6a4c1f0e-9b2 - [0:0]
-A FORWARD -j neutron-filter-top
-A FORWARD -j neutron-meter-FORWARD
-A FORWARD -j neutron-l3-agent-FORWARD
-A neutron-meter-FORWARD -j neutron-meter-r-6a4c1f0e-9b2
-A neutron-meter-l-6a4c1f0e-9b2 -m comment --comment "shunt counter f0000000000000a1"
-A neutron-meter-r-6a4c1f0e-9b2 -s 192.0.2.0/24 -i qg-1 -j RETURN
-A neutron-meter-r-6a4c1f0e-9b2 -i qg-1 -j neutron-meter-l-6a4c1f0e-9b2
-A neutron-meter-r-6a4c1f0e-9b2 -s 10.0.0.0/8 -d 192.0.2.1/32 -o qg-1 -j neutron-meter-l-6a4c1f0e-9b2
COMMIT
`

func filterOf(t *testing.T, text string) ruleset.Table {
	t.Helper()
	rules, err := ruleset.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return rules["filter"]
}

func planned() Namespace {
	return Namespace{Device: "qg-1", Meters: map[Key]model.Meter{
		KeyOf("6a4c1f0e-9b27-4c55-8f10-000000000001"): {Counter: 0xf0000000000000a1, Rules: Ordered([]model.MeteringRule{
			{Direction: model.Egress, Source: netip.MustParsePrefix("10.0.0.0/8"), Destination: netip.MustParsePrefix("192.0.2.1/32")},
			{Direction: model.Ingress},
			{Direction: model.Ingress, Source: netip.MustParsePrefix("192.0.2.0/24"), Excluded: true},
		})},
	}}
}

func TestAPlanIsReadBack(t *testing.T) {
	if script, _ := planned().Diff(filterOf(t, saved)); script != "" {
		t.Errorf("would write:\n%s", script)
	}
	if got, exact := Read(filterOf(t, saved)); !exact || !reflect.DeepEqual(got, planned()) {
		t.Errorf("read %+v, exact: %t", got, exact)
	}
}

func TestOtherChainsAreNotTakenForAPlan(t *testing.T) {
	for name, edit := range map[string][2]string{
		"the stock agent's":   {` -m comment --comment "shunt counter f0000000000000a1"`, ""},
		"another condition":   {"-i qg-1 -j RETURN", "-i qg-1 -p tcp -j RETURN"},
		"a negation":          {"-s 192.0.2.0/24", "! -s 192.0.2.0/24"},
		"another target":      {"-j RETURN", "-j DROP"},
		"two devices":         {"-o qg-1", "-o qg-2"},
		"a mask with holes":   {"10.0.0.0/8", "10.0.0.0/255.0.255.0"},
		"no hook":             {"-A FORWARD -j neutron-meter-FORWARD\n", ""},
		"two hooks":           {"-A FORWARD -j neutron-l3", "-A FORWARD -j neutron-meter-FORWARD\n-A FORWARD -j neutron-l3"},
		"a rule in the first": {"COMMIT", "-A neutron-meter-FORWARD -s 10.0.0.1/32\nCOMMIT"},
	} {
		if _, exact := Read(filterOf(t, strings.Replace(saved, edit[0], edit[1], 1))); exact {
			t.Errorf("%s: taken for Shunt's", name)
		}
	}
}

func TestAChangedRuleLeavesTheCounterAlone(t *testing.T) {
	want := planned()
	want.Device = "qg-2"
	if script, _ := want.Diff(filterOf(t, saved)); !strings.Contains(script, "-o qg-2") || strings.Contains(script, ":neutron-meter-l-") {
		t.Errorf("would write:\n%s", script)
	}
}

func TestRemovalLeavesTheRoutersOwnRules(t *testing.T) {
	script, _ := Namespace{}.Diff(filterOf(t, saved))
	if strings.Count(script, "-X neutron-meter-") != 3 || strings.Contains(script, "filter-top") || strings.Contains(script, "l3-agent") {
		t.Errorf("would write:\n%s", script)
	}
}
