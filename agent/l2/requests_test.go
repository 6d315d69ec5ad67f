package l2

import (
	"log/slog"
	"strings"
	"testing"

	"shunt/agent/model"
)

func TestARequestIsLoggedOnlyOnceItsRevocationIsComplete(t *testing.T) {
	var log strings.Builder
	a := &Agent{log: slog.New(slog.NewTextHandler(&log, nil)), desired: desiredState{synced: true}}
	r := &a.revocations
	expect := func(when, want string) {
		t.Helper()
		if _, got, _ := strings.Cut(strings.TrimSpace(log.String()), "request_id="); got != want {
			t.Errorf("%s: logged %q, want %q", when, got, want)
		}
		log.Reset()
	}
	revoke := func(request model.RequestID) {
		a.accept(model.SwitchUpdate{Requests: model.Requests{request}})
		a.revoke(&port{id: "p"})
	}

	revoke("req-1")
	a.logApplied(false)
	expect("after a pass that failed", "")
	r.written()
	r.begin()
	a.logApplied(true)
	expect("during its barrier", "")

	revoke("req-2")
	r.written()
	a.logApplied(true)
	a.finishRevocation(nil)
	r.begin()
	a.logApplied(true)
	expect("after the first barrier", "req-1")
	a.finishRevocation(nil)
	a.logApplied(true)
	expect("after the second barrier", "req-2")
	a.logApplied(true)
	expect("after an idle pass", "")

	a.accept(model.SwitchUpdate{Requests: model.Requests{"req-3"}})
	r.flowsChanged()
	r.begin()
	a.logApplied(true)
	expect("while cached flows may drop what it allows", "")
	a.finishRevocation(nil)
	a.logApplied(true)
	expect("after they have gone", "req-3")
}
