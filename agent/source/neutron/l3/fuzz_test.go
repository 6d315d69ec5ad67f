package l3

import (
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/test/rpctest"
)

func FuzzRouterMessages(f *testing.F) {
	c := rpctest.ReadConversation(f, "router")
	rpctest.AddSeeds(f, c)
	f.Fuzz(func(t *testing.T, which uint8, place uint16, text string) {
		r := newRouterRig(t, slices.Clone(c))
		before, built, err := r.compile()
		if err != nil || built != len(r.ids) {
			t.Fatalf("the conversation builds %d of %d routers: %v", built, len(r.ids), err)
		}
		m := &r.Conversation[int(which)%len(c)]
		var path string
		m.Body, path, _ = rpctest.Replace(m.Body, place, text)

		var refused bool
		if m.Topic != "" {
			refused = rpctest.Deliver(r.endpoints(), *m) != nil && !strings.Contains(path, "/allowed_address_pairs")
		} else {
			r.distributed.outdate(model.RouterNotice{FullSync: true})
			_, _ = r.RouterIDs(t.Context()) // Any outcome will do.
			_ = r.ResetHAPorts(t.Context())
		}
		notices := len(r.notices)
		after, _, err := r.compile()
		rpctest.ExpectNoInjection(t, text, before, after)
		if refused || r.Refused.Load() && err == nil {
			rpctest.Expect(t, "the routers after a bad "+m.Method+" at "+path, after, before)
			rpctest.Expect(t, "notices", notices, 0)
		}
	})
}
