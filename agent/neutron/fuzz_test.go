package neutron

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
)

// The targets replace one value of a real message, since random bytes are hardly ever JSON.

// oddValues are the replacements that fuzzing starts from. The empty one removes the value.
var oddValues = []string{
	"", "null", "{}", "[]", "[null]", "[{}]", `""`, "0", "-1", "65536", "true", "x\n-A FORWARD -j ACCEPT", "fe80::1%x,actions=normal",
	"0.0.0.0", "::/0", "::ffff:10.0.0.1", "00:00:00:00:00:00", "ff:ff:ff:ff:ff:ff", uuid(0),
}

// addSeeds spreads the odd values over the places of each message.
func addSeeds(f *testing.F, c conversation) {
	for i, m := range c {
		f.Add(uint8(i), uint16(0), "null")
		for j := range 4 {
			_, _, places := replace(m.Body, 0, "")
			f.Add(uint8(i), uint16(j*places/4+1), oddValues[(4*i+j)%len(oddValues)])
		}
	}
}

// replace puts text, as JSON if it is that and else as a string, in one place. Place 0 is the whole.
func replace(body json.RawMessage, place uint16, text string) (result json.RawMessage, path string, places int) {
	rewrite(body, func(_ string, value any) any { places++; return value })
	var replacement any = text
	if text == "" {
		replacement = absent{}
	} else if json.Valid([]byte(text)) {
		replacement = json.RawMessage(text)
	}
	left := places - int(place)%places
	result = rewrite(body, func(at string, value any) any {
		if left--; left != 0 {
			return value
		}
		path = at
		return replacement
	})
	return result, path, places
}

// plainValue could be an id, a number or an address.
var plainValue = regexp.MustCompile(`^[\w.:/-]*$`)

// expectNoInjection fails if text is in a command, unless it means nothing there or was there before.
func expectNoInjection(t *testing.T, text string, before, after compiled) {
	t.Helper()
	has := func(c compiled) bool { return strings.Contains(strings.Join(c.Commands, ""), text) }
	if has(after) && !has(before) && !plainValue.MatchString(strings.Trim(text, " ,=\n")) {
		t.Errorf("%q has become part of a command", text)
	}
}

// leftOut matches the lists of which an entry that cannot be read is left out, while the others count.
var leftOut = regexp.MustCompile(`/(allowed_address_pairs|rules|addresses|fdb_entries)\b`)

// settledSwitch has a VM, which is a trunk's parent, and a distributed router's interface.
func settledSwitch(t rapid.TB, c conversation, firewall model.Firewall, l2population bool) *switchRig {
	r := newSwitchRig(t, firewall, l2population)
	r.conversation = c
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
	c := readConversation(f, "switch")
	addSeeds(f, c)
	f.Fuzz(func(t *testing.T, which uint8, place uint16, text string) {
		i, firewall := int(which)%len(c), []model.Firewall{model.OVSFirewall, model.HybridFirewall}[len(text)%2]
		r := settledSwitch(t, slices.Clone(c), firewall, !strings.HasPrefix(c[i].Method, "tunnel_"))
		before, m := r.compile(), &r.conversation[i]
		var path string
		m.Body, path, _ = replace(m.Body, place, text)

		var refused bool
		if m.Topic != "" {
			refused = r.hear(*m) != nil && !leftOut.MatchString(path)
		} else {
			r.resync()
			_, _ = r.reportState(t.Context(), r.heartbeat()) // Any outcome will do.
		}
		r.settle()
		after := r.compile()
		expectNoInjection(t, text, before, after)
		if refused || r.refused.Load() {
			expect(t, "the node after a bad "+m.Method+" at "+path, after, before)
		}
	})
}

func FuzzRouterMessages(f *testing.F) {
	c := readConversation(f, "router")
	addSeeds(f, c)
	f.Fuzz(func(t *testing.T, which uint8, place uint16, text string) {
		r := newRouterRig(t, slices.Clone(c))
		before, built, err := r.compile()
		if err != nil || built != len(r.ids) {
			t.Fatalf("the conversation builds %d of %d routers: %v", built, len(r.ids), err)
		}
		m := &r.conversation[int(which)%len(c)]
		var path string
		m.Body, path, _ = replace(m.Body, place, text)

		var refused bool
		if m.Topic != "" {
			refused = deliver(r.endpoints(), *m) != nil
		} else {
			r.distributed.outdate(model.RouterNotice{FullSync: true})
			_, _ = r.RouterIDs(t.Context()) // Any outcome will do.
			_ = r.ResetHAPorts(t.Context())
		}
		notices := len(r.notices)
		after, _, err := r.compile()
		expectNoInjection(t, text, before, after)
		if refused || r.refused.Load() && err == nil {
			expect(t, "the routers after a bad "+m.Method+" at "+path, after, before)
			expect(t, "notices", notices, 0)
		}
	})
}
