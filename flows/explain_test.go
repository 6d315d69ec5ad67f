package flows

import (
	"fmt"
	"testing"

	"shunt/agent/model"
)

func TestRuleBehind(t *testing.T) {
	tcp := func(id string, low, high uint16, remote model.AddressSetID) model.Rule {
		return model.Rule{
			ID: id, Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP,
			Ports: &model.PortRange{Min: low, Max: high}, RemoteSet: remote,
		}
	}
	port := Port{Port: &model.Port{}, OFPort: 11, SecurityGroups: []*model.SecurityGroup{
		{ID: "a", Rules: []model.Rule{tcp("ssh", 22, 22, "admins"), tcp("range", 80, 90, "")}},
		{ID: "b", Rules: []model.Rule{tcp("other", 3306, 3306, "others"), tcp("db", 3306, 3306, "admins")}},
	}}
	ids := ConjunctionIDs{"admins": 7, "others": 8}
	for _, test := range []struct {
		hit  Hit
		port uint16
		want string
	}{
		{Hit{Table: 82, Priority: 75, Match: "ct_state=-rel-rpl-inv+trk,tcp,reg5=0xb,tp_dst=0x50/0xfff8"}, 81, "a range"},
		{Hit{Table: 82, Priority: 75, Match: "ct_state=-rel-rpl-inv+trk,tcp,reg5=0xb,tp_dst=81"}, 81, ""},
		{Hit{Table: 82, Priority: 70, Match: "conj_id=7"}, 3306, "b db"},
		{Hit{Table: 82, Priority: 70, Match: "conj_id=7"}, 22, "a ssh"},
		{Hit{Table: 72, Priority: 70, Match: "conj_id=7"}, 22, ""},
	} {
		var got string
		if group, rule, ok := RuleBehind(test.hit, Opening{Family: model.IPv4, Protocol: model.TCP, Port: test.port}, port, ids); ok {
			got = fmt.Sprint(group.ID, " ", rule.ID)
		}
		if got != test.want {
			t.Errorf("%s: got %q, want %q", test.hit, got, test.want)
		}
	}
}
