package l3

import (
	"maps"
	"net/netip"
	"testing"

	"shunt/agent/l3/apply"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

var floatingAddress = netip.MustParseAddr("203.0.113.10")

// withFloatingIP returns a router whose floating IP "f" leads to fixed, or without one if fixed is empty.
func withFloatingIP(fixed string, status model.FloatingIPStatus) *model.Router {
	r := &model.Router{ID: "r", Gateway: &model.Gateway{RouterPort: model.RouterPort{ID: "g", MAC: model.MAC{2}}}}
	if fixed != "" {
		r.FloatingIPs = []model.FloatingIP{{ID: "f", Address: floatingAddress, FixedIP: netip.MustParseAddr(fixed), Status: status}}
	}
	return r
}

func finishJob(t *testing.T, e *entry, want *model.Router, result apply.Result) {
	t.Helper()
	done := outcome{Result: result}
	if want != nil {
		var err error
		if done.plan, err = (plan.Compiler{Settings: &model.RouterSettings{}}).Compile(want, plan.Facts{}); err != nil {
			t.Fatal(err)
		}
	}
	e.noteFloatingIPs(want, done)
	e.built = done
}

func TestWhichStatusesAreReported(t *testing.T) {
	const active, down, failed = model.FloatingIPActive, model.FloatingIPDown, model.FloatingIPError
	type step struct {
		want   *model.Router
		result apply.Result
		// report is nil if there is to be no call.
		report statuses
	}
	ok := apply.Result{Translating: true}
	added := apply.Result{Translating: true, Added: []netip.Addr{floatingAddress}}
	retired := apply.Result{Translating: true, Retired: []netip.Addr{floatingAddress}}
	adopted := step{withFloatingIP("10.0.0.5", active), ok, nil}
	fresh := withFloatingIP("10.0.0.5", down)
	for name, steps := range map[string][]step{
		"new, then checked again":          {{fresh, added, statuses{"f": active}}, {fresh, ok, nil}},
		"come from another node":           {{adopted.want, added, statuses{"f": active}}},
		"wrong on the server":              {adopted, {fresh, ok, statuses{"f": active}}},
		"moved":                            {adopted, {withFloatingIP("10.0.0.6", active), ok, statuses{"f": active}}},
		"failed, then repaired":            {{adopted.want, apply.Result{}, statuses{"f": failed}}, {adopted.want, ok, statuses{"f": active}}},
		"removed at the second try":        {adopted, {withFloatingIP("", ""), apply.Result{}, nil}, {withFloatingIP("", ""), retired, statuses{"f": down}}},
		"removed while the agent was away": {{withFloatingIP("", ""), retired, statuses{}}},
		"its router removed":               {adopted, {nil, apply.Result{}, statuses{"f": down}}},
	} {
		e := new(entry)
		e.Notified = true
		for i, step := range steps {
			finishJob(t, e, step.want, step.result)
			if e.reports.Due != (step.report != nil) || !maps.Equal(e.reports.pending, step.report) {
				t.Errorf("%s, step %d: due %t with %v, want %v", name, i, e.reports.Due, e.reports.pending, step.report)
			}
			e.reports.Due, e.reports.pending = false, nil
		}
	}
}

func TestAFailedReportIsRepeatedUnlessOutdated(t *testing.T) {
	q := newQueue()
	e := q.Entry("r")
	e.reports.add("newer", model.FloatingIPDown)
	q.reported(e, statuses{"kept": model.FloatingIPActive, "newer": model.FloatingIPActive}, errAway)
	if want := (statuses{"kept": model.FloatingIPActive, "newer": model.FloatingIPDown}); !e.reports.Due || !maps.Equal(e.reports.pending, want) {
		t.Errorf("pending %v, want %v", e.reports.pending, want)
	}
}

func TestAFloatingIPThatChangedRoutersEndsUpActive(t *testing.T) {
	q := newQueue()
	finishJob(t, q.Entry("new"), withFloatingIP("10.0.0.5", model.FloatingIPActive), apply.Result{Translating: true})
	q.reported(q.Entry("old"), statuses{"f": model.FloatingIPDown}, nil)
	if got := q.Entry("new").reports.pending["f"]; got != model.FloatingIPActive {
		t.Errorf("after the old router's DOWN, the new one reports %q", got)
	}
}
