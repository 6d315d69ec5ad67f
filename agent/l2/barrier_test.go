package l2

import (
	"log/slog"
	"strings"
	"testing"

	"shunt/agent/l2/apply"
	"shunt/agent/model"
)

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
	r.wrote(apply.Result{Written: true})
	r.begin()
	endPass(true)
	expect("during its barrier", "")

	revoke("req-2")
	r.wrote(apply.Result{Written: true})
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
	r.wrote(apply.Result{Written: true, FlowsChanged: true})
	r.begin()
	endPass(true)
	expect("while cached flows may drop what it allows", "")
	r.finish(nil)
	endPass(true)
	expect("after they have gone", "req-3")
}
