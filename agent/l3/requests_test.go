package l3

import (
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

func TestARequestBelongsToTheFirstDataAskedForAfterIt(t *testing.T) {
	q, ids := newQueue(), []model.RouterID{"r"}
	q.hear(model.RouterNotice{Changed: ids, Request: "req-before"})
	_, first := q.nextFetch(true, time.Now())
	q.hear(model.RouterNotice{Changed: ids, Request: "req-during"})
	_, second := q.nextFetch(true, time.Now())

	e := q.entry("r")
	if got := e.requestsUpTo(first); !slices.Equal(got, model.Requests{"req-before"}) {
		t.Errorf("the first fetch has %q", got)
	}
	e.forgetRequestsUpTo(first)
	if got := e.requestsUpTo(second); !slices.Equal(got, model.Requests{"req-during"}) {
		t.Errorf("the second fetch has %q", got)
	}
}
