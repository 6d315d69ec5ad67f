package l3

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// TestAnExtensionReachesTheDiff also shows that the dry run foretells exactly what is then written.
func TestAnExtensionReachesTheDiff(t *testing.T) {
	var verdict model.Verdict
	port := 25
	config := testConfig(t)
	config.Extensions = []plan.Extension{func(plan.Input) plan.Share {
		share := plan.Share{Verdict: verdict}
		share.AddRule(model.IPv4, "filter", "FORWARD", "-p tcp -m tcp --dport %d -j DROP", port)
		return share
	}}
	want := &model.Router{ID: "r", AdminUp: true}
	dryRun := func(routers ...*model.Router) (changes []string, accelerated bool) {
		t.Helper()
		report, err := DryRun(t.Context(), config, func(context.Context, []model.RouterID) ([]*model.Router, error) { return routers, nil })
		if err != nil {
			t.Fatal(err)
		}
		for _, change := range report.Changes {
			changes = append(changes, fmt.Sprint(change.Action, " ", change.Kind, " ", change.Text))
		}
		return changes, len(report.Routers) == 1 && report.Routers[0].Accelerated
	}
	const rule = " rule iptables -t filter -A neutron-l3-agent-FORWARD -p tcp -m tcp --dport %d -j DROP"
	changes, accelerated := dryRun(want)
	if !slices.Contains(changes, "add"+fmt.Sprintf(rule, 25)) || accelerated || namespaces(t)() != "" {
		t.Errorf("accelerated: %t; namespaces: %q; changes: %q", accelerated, namespaces(t)(), changes)
	}

	agent, err := New(config, newMemorySource())
	if err != nil {
		t.Fatal(err)
	}
	defer agent.node.Close()
	commit := func(want *model.Router) {
		t.Helper()
		if done := agent.work(t.Context(), job{id: "r", namespace: agent.node.Router("r"), want: want}); done.err != nil {
			t.Fatal(done.err)
		}
	}
	commit(want)
	verdict, port = model.Accelerate(), 26
	changes, accelerated = dryRun(want)
	if !slices.Equal(changes, []string{"remove" + fmt.Sprintf(rule, 25), "add" + fmt.Sprintf(rule, 26)}) || !accelerated {
		t.Errorf("accelerated: %t; changes: %q", accelerated, changes)
	}
	commit(want)
	if changes, _ = dryRun(want); changes != nil {
		t.Errorf("left to do: %q", changes)
	}

	if changes, _ = dryRun(); !slices.Equal(changes, []string{"remove namespace qrouter-r"}) || namespaces(t)() != "qrouter-r" {
		t.Errorf("namespaces: %q; changes: %q", namespaces(t)(), changes)
	}
	commit(nil)
	if left := namespaces(t)(); left != "" {
		t.Errorf("left are %s", left)
	}
}
