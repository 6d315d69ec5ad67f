package reconcile

import (
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

func TestARequestBelongsToTheFirstDataAskedForAfterIt(t *testing.T) {
	q := newQueue()
	q.Changed("r", "req-before")
	_, first := q.NextFetch(true, time.Now())
	q.Changed("r", "req-during")
	_, second := q.NextFetch(true, time.Now())

	e := q.Entry("r")
	if got := e.RequestsUpTo(first); !slices.Equal(got, model.Requests{"req-before"}) {
		t.Errorf("the first fetch has %q", got)
	}
	e.ForgetRequestsUpTo(first)
	if got := e.RequestsUpTo(second); !slices.Equal(got, model.Requests{"req-during"}) {
		t.Errorf("the second fetch has %q", got)
	}
}
