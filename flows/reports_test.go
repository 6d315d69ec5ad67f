package flows

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

func TestReportsChangeNoFateAndMissNoVerdict(t *testing.T) {
	all := policy.Rules{{Match: policy.Match{Family: model.IPv4}}, {Match: policy.Match{Family: model.IPv6}}}
	interest := Interest{Watched: policy.Port{Ingress: all, Egress: all}, Logged: policy.Port{Egress: all[:1]}, Dropped: []policy.Match{{}}}
	var openings, drops int
	rapid.Check(t, func(t *rapid.T) {
		n := drawHintedNode(t)
		n.denied = nil
		without := n.flows(0)
		with := slices.Clone(without)
		for _, p := range n.ports[:2] {
			for _, punt := range ReportPunts {
				with = append(with, interest.Flows(punt, p.OFPort)...)
			}
		}
		for _, packet := range policytest.Packets(t) {
			w, spoofed := n.enter(t, packet)
			for _, state := range slices.Concat(roleStates[:]...) {
				got, want := w.through(t, with, 0, state), w.through(t, without, 0, state)
				if !slices.Equal(got.Outputs, want.Outputs) || got.Commits != want.Commits {
					t.Fatalf("%+v in state %s meets %+v, and %+v without reports", w, state, got, want)
				}
				refusals := slices.DeleteFunc(slices.Clone(got.Reports), func(r Report) bool { return r.Reason == "" })
				switch allowed := len(got.Reports) - len(refusals); {
				case len(refusals) > 1 || (len(refusals) == 1) != (got.Outputs == nil), allowed > 2, allowed > 0 && !strings.Contains(string(state), "new"),
					spoofed && !slices.Equal(got.Reports, []Report{{Port: w.inPort, Direction: model.Egress, Reason: model.DropSpoofed}}),
					got.Commits > 0 && allowed == 0:
					t.Fatalf("%+v in state %s meets %+v", w, state, got)
				default:
					openings, drops = openings+allowed, drops+len(refusals)
				}
			}
		}
	})
	if openings == 0 || drops == 0 {
		t.Errorf("only %d openings and %d drops were reported", openings, drops)
	}
}
