package l2

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

func TestReleaseIsLearnedFromPullsThatPushesPrompt(t *testing.T) {
	r := newSwitchRig(t, model.NoFirewall, false)
	port := func(version string) []fields {
		return []fields{{"versioned_object.version": version, "versioned_object.data": portObject(stranger, 1, "there", "ACTIVE").Fields}}
	}
	for _, step := range []struct {
		pushed, own string
		pulls       int
		want        model.Release
	}{
		{"1.7", "1.8", 1, model.Release2023_2},
		{"1.8", "1.8", 0, model.Release2023_2},
		{"1.9", "1.7", 1, model.Release2023_2},
		{"1.9", "1.10", 1, model.Release2024_2},
		{"1.11", "1.11", 0, model.Release2024_2},
	} {
		pulls := 0
		r.Exchange = func(_ context.Context, _ oslo.Request, result any) error {
			pulls++
			return json.Unmarshal(rpctest.ToJSON(port(step.own)), result)
		}
		push := fields{"event_type": "updated", "resource_list": port(step.pushed)}
		rpctest.Expect(t, "the error", r.hear(rpctest.Message{Topic: "neutron-vo-Port-" + step.pushed, Method: "push", Body: rpctest.ToJSON(push)}), nil)
		r.startReleaseProbe(t.Context())
		r.drain()
		u, _ := r.nextUpdate()
		rpctest.Expect(t, "the pulls after a push of "+step.pushed, pulls, step.pulls)
		rpctest.Expect(t, "the release after a push of "+step.pushed, u.Release, step.want)
	}
}

func TestPushInZedsVersionNeitherClearsNorHoldsUpAHint(t *testing.T) {
	port := func(version string, revision int, steering string) rpc.Object {
		o := portObject(vm, revision, "here", "ACTIVE")
		o.Version = version
		if steering != "" {
			hints := rpctest.Wrap(fields{"hints": `{"openvswitch": {"other_config": {"tx-steering": "` + steering + `"}}}`})
			o.Fields = slices.Concat([]byte(`{"hints":`), rpctest.ToJSON(hints), []byte(","), o.Fields[1:])
		}
		return o
	}
	rapid.Check(t, func(t *rapid.T) {
		n := newNode(t)
		n.ask(cache.PortQuery)(port("1.10", 1, "hash"))
		n.push(rpc.Port, "updated", port("1.7", 2, ""))
		expect := func(want model.TxSteering) {
			if got := n.vm().TxSteering; got != want {
				t.Fatalf("the hint is %q, want %q", got, want)
			}
		}
		expect("hash")
		last := rapid.SampledFrom([]string{"thread", "", "nonsense"}).Draw(t, "hint")
		pushes := []rpc.Object{port("1.10", 2, "hash"), port("1.7", 3, ""), port("1.10", 3, last)}
		for _, o := range rapid.Permutation(pushes).Draw(t, "order") {
			n.push(rpc.Port, "updated", o)
		}
		expect(map[string]model.TxSteering{"thread": "thread"}[last])
	})
}

func TestWithoutTrunksNothingIsAskedOrHeardOfThem(t *testing.T) {
	for _, off := range []bool{false, true} {
		r := newSwitchRig(t, model.NoFirewall, false)
		r.node.NoTrunks = off
		r.view = newView(r.cache, r.node)
		listens := slices.ContainsFunc(r.endpoints(), func(e oslo.Endpoint) bool { return strings.Contains(e.Topic, "SubPort") })
		w := walk{view: r.view, needed: map[cache.Query]bool{}}
		rpctest.Expect(t, "whether it listens", listens, !off)
		rpctest.Expect(t, "whether it asks", w.compose(&cache.Port{Local: true, Parent: true}, nil).incomplete, !off)
	}
}
