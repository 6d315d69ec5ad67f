package diagnose

import (
	"strings"
	"testing"

	"shunt/agent/model"
	neutronl3 "shunt/agent/source/neutron/l3"
)

func TestWhatAFirewallTakeoverWouldChange(t *testing.T) {
	allow := model.FirewallRule{Action: model.FirewallAllow, Family: model.IPv4, Protocol: model.TCP}
	deny := model.FirewallRule{Action: model.FirewallDeny, Family: model.IPv4}
	group := func(id model.FirewallGroupID, rules ...model.FirewallRule) *model.FirewallGroup {
		return &model.FirewallGroup{ID: id, AdminUp: true, Egress: rules}
	}
	ports := []neutronl3.FirewalledPort{
		{Router: "plain", Group: group("a", allow, allow, deny)},
		{Router: "plain", Group: group("a")},
		{Router: "distributed", Distributed: true, Group: group("a")},
		{Router: "two groups", Group: group("a")},
		{Router: "two groups", Group: group("b")},
		{Router: "repeating", Group: group("c", allow, deny, allow)},
	}
	for i, want := range []string{"", "", "filters nothing", "would be dropped", "would be dropped", "its first place"} {
		if got := firewallChange(ports[i], ports); !strings.Contains(got, want) || want == "" && got != "" {
			t.Errorf("%s: got %q, want %q", ports[i].Router, got, want)
		}
	}
}
