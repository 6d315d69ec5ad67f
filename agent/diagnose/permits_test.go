package diagnose

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/maps"
)

func twoTiers(firewall model.Firewall, stateless bool) admin.Wiring {
	port := func(id model.PortID, group model.GroupID) admin.WiredPort {
		return admin.WiredPort{Port: &model.Port{ID: id, Owner: "compute:nova", PortSecurity: true, Groups: []model.GroupID{group}}}
	}
	tcp := func(id string, direction model.Direction, low, high uint16, remote model.AddressSetID) model.Rule {
		return model.Rule{ID: id, Direction: direction, Family: model.IPv4, Protocol: model.TCP, Ports: &model.PortRange{Min: low, Max: high}, RemoteSet: remote}
	}
	return admin.Wiring{
		Settings: model.SwitchSettings{Firewall: firewall},
		Ports:    []admin.WiredPort{port("web", "webs"), port("db", "dbs")},
		Groups: map[model.GroupID]*model.SecurityGroup{
			"webs": {ID: "webs", Rules: []model.Rule{tcp("ssh", model.Egress, 22, 22, ""), tcp("out", model.Egress, 1, 9999, "")}},
			"dbs": {ID: "dbs", Stateless: stateless, Rules: []model.Rule{
				tcp("admins", model.Ingress, 3306, 3306, "admins"), tcp("sql", model.Ingress, 3306, 3306, "webs"), tcp("back", model.Egress, 30000, 50000, ""),
			}},
		},
		AddressSets: map[model.AddressSetID][]model.Member{"webs": {{Prefix: netip.MustParsePrefix("10.0.0.1/32")}}},
	}
}

var query = model.Tuple{Protocol: model.TCP, Source: netip.MustParseAddrPort("10.0.0.1:40000"), Destination: netip.MustParseAddrPort("10.0.0.2:3306")}

func TestPermitsNameTheRulesOfTheOpening(t *testing.T) {
	const out, sql = "rule out of security group webs (egress of port web)", "rule sql of security group dbs (ingress of port db)"
	answer := model.Tuple{Protocol: model.TCP, Source: query.Destination, Destination: query.Source}
	stateful := NewPolicies(twoTiers(model.OVSFirewall, false))
	for name, c := range map[string]struct {
		got  []Permit
		want []string
	}{
		"first packet":      {stateful.Permits("web", "db", query, false), []string{out, sql}},
		"reply":             {stateful.Permits("db", "web", answer, true), []string{out, sql}},
		"opener elsewhere":  {stateful.Permits("", "db", query, false), []string{sql}},
		"reply to there":    {stateful.Permits("db", "", answer, true), []string{sql}},
		"no rule":           {stateful.Permits("db", "web", query, false), nil},
		"no firewall":       {NewPolicies(twoTiers(model.NoFirewall, false)).Permits("web", "db", query, false), nil},
		"no agent":          {NewPolicies(admin.Wiring{}).Permits("web", "db", query, false), nil},
		"stateless replier": {NewPolicies(twoTiers(model.OVSFirewall, true)).Permits("db", "web", answer, true), []string{out, "rule back of security group dbs (egress of port db)"}},
	} {
		if fmt.Sprint(c.got) != fmt.Sprint(c.want) {
			t.Errorf("%s: got %v, want %v", name, c.got, c.want)
		}
	}
}

func TestAConnectionKeepsItsRateWhenItsPeerBecomesKnown(t *testing.T) {
	const absent = 1 << 30
	flow := maps.Flow{
		Probe: maps.Probe{
			Input: maps.Place{Tunnel: model.NetworkVXLAN, Segment: 5001}, Output: maps.Place{Ifindex: absent},
			Protocol: model.TCP, Source: query.Source, Destination: query.Destination,
		},
		Packets: 100, Connection: &maps.Opened{Zone: 1, Tuple: query, State: maps.Established},
	}
	before := FlowSample{time.Unix(0, 0), []maps.Flow{flow}}
	if got := Talkers(before, FlowSample{time.Unix(1, 0), before.Flows}, nil)[0].From.String(); got != "vni 5001" {
		t.Errorf("an unknown peer is shown as %q", got)
	}
	flow.Input.Peer, flow.Packets = netip.MustParseAddr("192.0.2.2"), 110
	talkers := Talkers(before, FlowSample{time.Unix(1, 0), []maps.Flow{flow}}, []admin.Port{{ID: "db", Device: fmt.Sprint("if", absent)}})
	NewPolicies(twoTiers(model.OVSFirewall, false)).Annotate(talkers)
	if got := talkers[0]; got.PacketsPerSecond != 10 || got.Connection.State != "established" || len(got.AllowedBy) != 1 || got.AllowedBy[0].Rule != "sql" {
		t.Errorf("got %+v", got)
	}
}
