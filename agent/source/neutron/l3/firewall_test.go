package l3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/fwaas"
	"shunt/test/rpctest"
)

func wireGroup(id model.FirewallGroupID, recorded model.FirewallStatus, rules int, ports ...model.PortID) fwaas.Group {
	return fwaas.Group{
		FirewallGroup: &model.FirewallGroup{ID: id, AdminUp: true, Ingress: make([]model.FirewallRule, rules)}, Recorded: recorded, Ports: ports,
	}
}

// tableRig has two routers, each with one interface of its own name.
type tableRig struct {
	*firewallTable
	t *testing.T
}

func (r tableRig) fetch(id model.RouterID) *model.Router {
	return r.attach(&model.Router{ID: id, Interfaces: []model.RouterPort{{ID: model.PortID(id)}}})
}

func (r tableRig) apply(ids ...model.RouterID) {
	for _, id := range ids {
		r.applied(model.RouterOutcome{ID: id, Router: r.fetch(id)})
	}
}

// expect delivers the reports that are due.
func (r tableRig) expect(when string, want ...string) {
	r.t.Helper()
	var got []string
	for _, report := range r.due() {
		got = append(got, fmt.Sprint(report.id, " ", report.status))
		r.reported(report)
	}
	slices.Sort(got)
	rpctest.Expect(r.t, when, got, want)
}

func TestAGroupIsReportedOnceItIsInForce(t *testing.T) {
	r, now := tableRig{newFirewallTable(), t}, time.Now()
	r.apply("a", "b")
	rpctest.Expect(t, "routers", r.hear(wireGroup("g", fwaas.PendingCreate, 1, "a", "b", "elsewhere"), now), []model.RouterID{"a", "b"})
	r.hear(wireGroup("other", fwaas.PendingCreate, 1, "vm"), now)
	r.apply("a")
	r.expect("with one router behind")
	old := r.fetch("b")
	r.hear(wireGroup("g", fwaas.PendingUpdate, 2, "a", "b"), now)
	r.apply("a")
	r.applied(model.RouterOutcome{ID: "b", Router: old})
	r.expect("with an older version in force")
	r.applied(model.RouterOutcome{ID: "b", Router: r.fetch("b"), Failed: true})
	r.expect("after a failure", "g ERROR")
	r.apply("b")
	r.expect("once mended", "g ACTIVE")
	r.expect("again")

	rpctest.Expect(t, "routers without a change", len(r.hear(wireGroup("g", fwaas.PendingUpdate, 2, "a", "b"), now)), 0)
	r.expect("without a change", "g ACTIVE")

	r.hear(wireGroup("g", fwaas.PendingUpdate, 3, "a"), now)
	r.apply("b")
	r.applied(model.RouterOutcome{ID: "a", Router: r.fetch("a"), Backup: true})
	r.expect("after a port has left", "g ACTIVE")
	r.hear(wireGroup("g", fwaas.PendingUpdate, 4, "a"), now)
	r.applied(model.RouterOutcome{ID: "a", Router: r.fetch("a"), Backup: true})
	r.expect("on a backup")
	r.apply("a")
	r.expect("after its promotion", "g ACTIVE")

	r.hear(wireGroup("g", fwaas.PendingUpdate, 4), now)
	r.expect("before the last port is free")
	r.apply("a")
	r.expect("without a port", "g INACTIVE")

	r.hear(wireGroup("g", fwaas.PendingUpdate, 4, "a"), now)
	r.apply("a")
	r.hear(wireGroup("g", fwaas.PendingDelete, 4, "a"), now)
	r.expect("before the deletion")
	r.apply("a")
	r.expect("after it", "g PENDING_DELETE")
}

func TestAListingDoesNotUndoARecentCast(t *testing.T) {
	r, now := tableRig{newFirewallTable(), t}, time.Now()
	r.apply("a")
	r.hear(wireGroup("new", fwaas.PendingCreate, 1, "a"), now)
	stale := []fwaas.Group{wireGroup("old", model.FirewallActive, 1, "a")}
	rpctest.Expect(t, "changed routers", len(r.replace(stale, now.Add(commitTime/2))), 0)
	rpctest.Expect(t, "group", r.fetch("a").Interfaces[0].Firewall.ID, "new")
	rpctest.Expect(t, "changed routers", r.replace(stale, now.Add(2*commitTime)), []model.RouterID{"a"})
	rpctest.Expect(t, "group", r.fetch("a").Interfaces[0].Firewall.ID, "old")
	r.apply("a")
	r.expect("with the status on record")

	down := wireGroup("old", model.FirewallActive, 1, "a")
	down.AdminUp = false
	r.replace([]fwaas.Group{down, wireGroup("abandoned", fwaas.PendingUpdate, 1)}, now.Add(2*commitTime))
	r.apply("a")
	r.expect("after changes that were not cast", "abandoned INACTIVE", "old DOWN")
}

func TestNoRouterComesWithoutItsGroups(t *testing.T) {
	r := newRouterRig(t, rpctest.ReadConversation(t, "router"))
	open, err := r.Routers(t.Context(), r.ids)
	if err != nil {
		t.Fatal(err)
	}
	guarded := open[0].Interfaces[0].ID
	r.node.Extensions.Firewall = true
	groups, away := rpctest.ToJSON([]fields{{"id": rpctest.UUID(1), "ports": []model.PortID{guarded}}}), errors.New("no plugin")
	var failure error
	r.Exchange = func(ctx context.Context, request oslo.Request, result any) error {
		if request.Topic != fwaas.PluginTopic {
			return r.Answer(ctx, request, result)
		}
		if failure != nil {
			return failure
		}
		return json.Unmarshal(groups, result)
	}
	for range 2 {
		failure = away
		if routers, err := r.Routers(t.Context(), r.ids); !errors.Is(err, away) || routers != nil {
			t.Fatalf("without the groups, got %d routers and %v", len(routers), err)
		}
		failure = nil
		routers, err := r.Routers(t.Context(), r.ids)
		if err != nil || !slices.ContainsFunc(routers, func(router *model.Router) bool { return len(router.FirewallGroups()) == 1 }) {
			t.Fatalf("got %+v, %v", routers, err)
		}
		// A routine sync has lost no cast, so the groups that are known will do.
		failure = away
		r.notify(t.Context(), model.RouterNotice{FullSync: true})
		if _, err := r.Routers(t.Context(), r.ids); err != nil {
			t.Fatal(err)
		}
		r.resync(t.Context())
	}
}

func TestTheGroupOfAnUnreadableRouterFails(t *testing.T) {
	s := newSource(model.RouterSettings{Extensions: model.RouterExtensions{Firewall: true}}, rpctest.Quiet)
	r := tableRig{s.firewalls.firewallTable, t}
	router := r.attach(s.unreadable(&wireRouter{ID: "r", Interfaces: []wireRouterPort{{ID: "a"}}}, errors.New("bad MTU")))
	s.SetOutcome(model.RouterOutcome{ID: "r", Router: router, Failed: true})
	r.hear(wireGroup("g", fwaas.PendingUpdate, 1, "a"), time.Now())
	r.expect("reports", "g ERROR")
}
