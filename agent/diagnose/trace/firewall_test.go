package trace

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
	"shunt/flows"
)

var (
	ingressAllowed = flows.Hit{Table: 82, Priority: 70, Match: "conj_id=1", Actions: []string{"resubmit(,92)"}}
	ingressRefused = flows.Hit{Table: 82, Actions: []string{"resubmit(,93)"}}
)

// explain traces a packet that has hit a flow of a port's ingress rules.
func explain(hit flows.Hit, first policy.Packet, sets policy.Sets, groups ...*model.SecurityGroup) Result {
	t := &tracer{node: &node{wiring: admin.Wiring{Groups: map[model.GroupID]*model.SecurityGroup{}, AddressSets: sets}}}
	port := admin.WiredPort{Port: &model.Port{ID: "port"}}
	for _, group := range groups {
		t.wiring.Groups[group.ID], port.Groups = group, append(port.Groups, group.ID)
	}
	t.explainRule(hit, port, first)
	return t.Result
}

func TestTraceNamesThePolicysRuleAndKeepsTheSwitchsVerdict(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		groups, sets := policytest.Groups(t), policytest.Sets(t)
		for _, first := range policytest.Packets(t) {
			want := policy.OfGroups(groups).Ingress.Evaluate(first, sets)
			allowed, refused := explain(ingressAllowed, first, sets, groups...), explain(ingressRefused, first, sets, groups...)
			if step := allowed.Steps[0]; allowed.Verdict != "" || step.Rule != want.ID || step.Group != want.Group || step.RemoteGroup != want.Source.Set {
				t.Fatalf("%+v meets %+v, but the trace says %+v", first, want, allowed)
			}
			if refused.Verdict != Dropped || refused.Steps[0].Rule != "" {
				t.Fatalf("%+v is refused, but the trace says %+v", first, refused)
			}
		}
	})
}

func TestTraceDoesNotGuessTheMACOfASenderElsewhere(t *testing.T) {
	sets := policy.Sets{"nodes": {{Prefix: netip.MustParsePrefix("0.0.0.0/0"), MAC: model.MAC{2, 5: 1}}}}
	group := &model.SecurityGroup{ID: "nodes", Rules: []model.Rule{{Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP, RemoteSet: "nodes"}}}
	first := policy.Packet{Source: netip.MustParseAddrPort("10.9.0.1:1"), Destination: netip.MustParseAddrPort("10.0.0.1:80"), SourceMAC: strangerMAC}
	for protocol, want := range map[model.Protocol]Verdict{model.TCP: Unknown, model.UDP: Dropped} {
		first.Protocol = protocol
		if got := explain(ingressRefused, first, sets, group); got.Verdict != want {
			t.Errorf("protocol %d: got %+v, want %s", protocol, got, want)
		}
	}
}
