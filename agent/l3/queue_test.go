package l3

import (
	"errors"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

var errAway = errors.New("the server is away")

type ids = []model.RouterID

func routersNamed(names ids) []*model.Router {
	var routers []*model.Router
	for _, id := range names {
		routers = append(routers, &model.Router{ID: id, AdminUp: true})
	}
	return routers
}

func TestANetworkNoticeFetchesItsRoutersAndThoseBeingFetched(t *testing.T) {
	q := newQueue()
	q.Entry("a").Learn(&model.Router{Interfaces: []model.RouterPort{{Network: "n"}}}, q.Now())
	q.Entry("b").Learn(&model.Router{}, q.Now())
	q.Entry("c").Learn(&model.Router{Gateway: &model.Gateway{RouterPort: model.RouterPort{Network: "n"}}}, q.Now())
	q.hear(model.RouterNotice{Changed: ids{"d"}})
	q.NextFetch(true, time.Now())
	q.hear(model.RouterNotice{Networks: []model.NetworkID{"n"}})
	chunk, _ := q.NextFetch(true, time.Now())
	slices.Sort(chunk)
	if want := (ids{"a", "c", "d"}); !slices.Equal(chunk, want) {
		t.Errorf("fetches %q, want %q", chunk, want)
	}
}
