package l2

import (
	"log/slog"
	"slices"
	"strings"
	"testing"

	"shunt/agent/l2/apply"
	"shunt/agent/model"
	"shunt/agent/set"
)

func nothingHeld(model.PortID) bool { return false }

func TestAPortStaysSuspendedUntilAllOfItsPlanIsInForce(t *testing.T) {
	r := new(barriers)
	pass := func(written bool, held model.PortID) {
		r.wrote(apply.Result{Written: written, FlowsChanged: true}, func(id model.PortID) bool { return id == held })
		r.begin()
	}
	expect := func(when string, want ...model.PortID) {
		t.Helper()
		if got := set.Sorted(r.all()); !slices.Equal(got, want) {
			t.Errorf("%s: %v are suspended, want %v", when, got, want)
		}
	}
	r.staged.Add("local", "provider")
	pass(false, "")
	r.finish(nil)
	expect("while the integration bridge fails", "local", "provider")
	pass(true, "provider")
	r.finish(nil)
	expect("while a physical bridge fails", "provider")
	pass(true, "")
	expect("during the barrier that follows its write", "provider")
	r.finish(nil)
	expect("after that barrier")
}

func TestARequestIsLoggedOnlyOnceItsRevocationIsComplete(t *testing.T) {
	var log strings.Builder
	var requests requestLog
	r := new(barriers)
	endPass := func(complete bool) { requests.logApplied(slog.New(slog.NewTextHandler(&log, nil)), complete, r, 0) }
	expect := func(when, want string) {
		t.Helper()
		if _, got, _ := strings.Cut(strings.TrimSpace(log.String()), "request_id="); got != want {
			t.Errorf("%s: logged %q, want %q", when, got, want)
		}
		log.Reset()
	}
	revoke := func(request model.RequestID) {
		requests.unwritten.Add(request)
		r.staged.Add("p")
	}

	revoke("req-1")
	endPass(false)
	expect("after a pass that failed", "")
	r.wrote(apply.Result{Written: true}, nothingHeld)
	r.begin()
	endPass(true)
	expect("during its barrier", "")

	revoke("req-2")
	r.wrote(apply.Result{Written: true}, nothingHeld)
	endPass(true)
	r.finish(nil)
	r.begin()
	endPass(true)
	expect("after the first barrier", "req-1")
	r.finish(nil)
	endPass(true)
	expect("after the second barrier", "req-2")
	endPass(true)
	expect("after an idle pass", "")

	requests.unwritten.Add("req-3")
	r.wrote(apply.Result{Written: true, FlowsChanged: true}, nothingHeld)
	r.begin()
	endPass(true)
	expect("while cached flows may drop what it allows", "")
	r.finish(nil)
	endPass(true)
	expect("after they have gone", "req-3")
}
