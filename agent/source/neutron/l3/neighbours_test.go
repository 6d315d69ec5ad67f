package l3

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/test/rpctest"
)

func TestNeighboursFollowTheirPorts(t *testing.T) {
	c := rpctest.ReadConversation(t, "router")
	server, r := newRouterServer(t, c), newRouterRig(t, c)
	calls := 0
	r.Exchange = func(ctx context.Context, request oslo.Request, result any) error {
		calls++
		return server.exchange(ctx, request, result)
	}
	neighbours := func() (text string) {
		routers, err := r.Routers(t.Context(), []model.RouterID{distributedID})
		if err != nil {
			t.Fatal(err)
		}
		for _, port := range routers[0].Interfaces {
			for _, n := range port.Neighbours {
				text += fmt.Sprintf("%d=%d ", n.Address.As4()[3], n.MAC[5])
			}
		}
		return strings.TrimSpace(text)
	}
	type pairs = map[byte]byte
	server.savePort(rpctest.UUID(1), &subnetPort{50, 1, pairs{60: 101}, true, "ovs"})
	last := neighbours()
	rpctest.Expect(t, "at first", last, "50=1 60=101")
	calls = 0
	for _, step := range []struct {
		name string
		id   int
		port *subnetPort
		want string
	}{
		{"a push that changes nothing", 1, &subnetPort{50, 1, pairs{60: 101}, true, "ovs"}, "50=1 60=101"},
		{"an unbound port owns the pair", 3, &subnetPort{60, 3, nil, true, "unbound"}, "50=1 60=101"},
		{"a second holder, with another's address too", 2, &subnetPort{51, 2, pairs{60: 102, 50: 102}, true, "ovs"}, "50=1 51=2 60=102"},
		{"it is disabled", 2, &subnetPort{51, 2, pairs{60: 102}, false, "ovs"}, "50=1 51=2 60=101"},
		{"the first is deleted", 1, nil, "51=2 60=102"},
		{"the address and the pair are replaced", 2, &subnetPort{52, 2, pairs{61: 2}, true, "ovs"}, "52=2 61=2"},
		{"the last holder is deleted", 2, nil, ""},
	} {
		if err := rpctest.Deliver(r.endpoints(), server.savePort(rpctest.UUID(step.id), step.port)); err != nil {
			t.Fatal(err)
		}
		rpctest.Expect(t, step.name+": the agent is told", len(r.notices) > 0, step.want != last)
		for range len(r.notices) {
			rpctest.Expect(t, step.name, (<-r.notices).Changed, []model.RouterID{distributedID})
		}
		last = neighbours()
		rpctest.Expect(t, step.name, last, step.want)
	}
	rpctest.Expect(t, "calls to the server", calls, 0)
	rpctest.Expect(t, "related routers to fetch", r.distributed.absent([]model.RouterID{distributedID, "other"}), []model.RouterID{"other"})
}
