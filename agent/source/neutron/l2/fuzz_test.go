package l2

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/test/rpctest"
)

// leftOut matches the lists of which an entry that cannot be read is left out, while the others count.
var leftOut = regexp.MustCompile(`/(allowed_address_pairs|rules|addresses|fdb_entries)\b`)

// settledSwitch has a VM, which is a trunk's parent, and a distributed router's interface.
func settledSwitch(t rapid.TB, c rpctest.Conversation, firewall model.Firewall, l2population bool) *switchRig {
	r := newSwitchRig(t, firewall, l2population)
	r.Conversation = c
	plugged := []model.PortID{"0f46d04f-f508-4ecc-afe2-125269ad9207", "9d865e88-3bd5-42e5-8ada-622281dcc811"}
	for _, id := range plugged {
		r.set(id, model.PortPlugged)
	}
	r.resync()
	r.settle()
	if vm, router := r.ports[plugged[0]], r.ports[plugged[1]]; vm == nil || vm.Trunk == nil || router == nil || router.Subnets == nil {
		t.Fatalf("the conversation wires %+v and %+v", vm, router)
	}
	return r
}

func FuzzSwitchMessages(f *testing.F) {
	c := rpctest.ReadConversation(f, "switch")
	rpctest.AddSeeds(f, c)
	f.Fuzz(func(t *testing.T, which uint8, place uint16, text string) {
		i, firewall := int(which)%len(c), []model.Firewall{model.OVSFirewall, model.HybridFirewall}[len(text)%2]
		r := settledSwitch(t, slices.Clone(c), firewall, !strings.HasPrefix(c[i].Method, "tunnel_"))
		before, m := r.compile(), &r.Conversation[i]
		var path string
		m.Body, path, _ = rpctest.Replace(m.Body, place, text)

		var refused bool
		if m.Topic != "" {
			refused = r.hear(*m) != nil && !leftOut.MatchString(path)
		} else {
			r.resync()
			_, _ = r.ReportState(t.Context(), r.heartbeat()) // Any outcome will do.
		}
		r.settle()
		after := r.compile()
		rpctest.ExpectNoInjection(t, text, before, after)
		if refused || r.Refused.Load() {
			rpctest.Expect(t, "the node after a bad "+m.Method+" at "+path, after, before)
		}
	})
}
