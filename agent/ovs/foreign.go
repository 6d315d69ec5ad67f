package ovs

import (
	"context"
	"fmt"
	"regexp"

	"shunt/flows"
)

var ruleCount = regexp.MustCompile(`\brules:\d+`)

// FlowsVersion returns a text that changes when a flow of any bridge does: at once if one is added or removed, and
// within about a second if one is replaced. It costs ovs-vswitchd next to nothing.
func (s *Switchd) FlowsVersion(ctx context.Context) (string, error) {
	memory, err := s.Call(ctx, "memory/show")
	if err != nil {
		return "", err
	}
	changes, err := s.Call(ctx, "coverage/read-counter", "rev_flow_table")
	return ruleCount.FindString(memory) + " " + changes, err
}

// DefaultFlowOnly stands for the cookie of a bridge that should have only the flow with which OVS makes it.
const DefaultFlowOnly flows.Cookie = 0

// CountForeignFlows returns the number of a bridge's flows that neither have the cookie nor were learned. A change
// while it counts may make that wrong, also negative.
func (s *Switchd) CountForeignFlows(ctx context.Context, bridge string, cookie flows.Cookie) (int, error) {
	counts, err := s.countFlows(ctx, bridge, flows.Cookies{}, flows.AllLearned(), cookie.Only())
	if err != nil {
		return 0, err
	}
	if cookie == DefaultFlowOnly {
		return counts[0] - 1, nil
	}
	return counts[0] - counts[1] - counts[2], nil
}

// RulesAllow reports whether the rule tables of a bridge allow a probe.
func (s *Switchd) RulesAllow(ctx context.Context, bridge string, probe flows.RuleProbe) (bool, error) {
	trace, err := s.Call(ctx, "ofproto/trace-packet-out", bridge, probe.Flow, probe.Actions)
	if err != nil {
		return false, fmt.Errorf("trace %s: %w", probe.Flow, err)
	}
	return regexp.MatchString(fmt.Sprintf(`(?m)^ *%d\. `, probe.Allowed), trace)
}
