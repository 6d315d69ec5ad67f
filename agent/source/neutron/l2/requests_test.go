package l2

import (
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

func expectRequests(t *testing.T, n *node, when string, want ...model.RequestID) {
	t.Helper()
	var u model.SwitchUpdate
	n.update(&u)
	if !slices.Equal(u.Requests, want) {
		t.Errorf("%s: the update names %q, want %q", when, u.Requests, want)
	}
}

func TestUpdatesNameOnlyTheRequestsThatChangeTheNode(t *testing.T) {
	n := wiredNode(t)
	pushPort := func(request model.RequestID, o rpc.Object) {
		n.hear(rpc.Port, "updated", o, request)
	}

	pushPort("req-elsewhere", portObject(stranger, 1, "there", "ACTIVE"))
	pushPort("req-same", portObject(neighbour, 2, "there", "DOWN", clients))
	expectRequests(t, n, "after pushes that change nothing here")

	pushPort("req-joins", portObject(stranger, 2, "there", "ACTIVE", clients))
	n.hear(rpc.SecurityGroupRule, "updated", ruleObject(fromAll), "req-rule")
	expectRequests(t, n, "after a new member and a new rule", "req-joins", "req-rule")

	pushPort("req-regroup", portObject(vm, 2, "here", "ACTIVE", web, clients))
	expectRequests(t, n, "while the port's new group is being pulled")
	n.pulled(cache.GroupQuery, []string{rpctest.UUID(clients)}, []rpc.Object{rpctest.NewObject(clients, 1, fields{"rules": []fields{}})}, n.cache.Tick())
	expectRequests(t, n, "once the group is there", "req-regroup")

	if len(n.requests) > 0 {
		t.Errorf("requests are left over: %v", n.requests)
	}
}
