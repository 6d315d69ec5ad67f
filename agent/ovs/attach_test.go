package ovs

import (
	"fmt"
	"slices"
	"testing"

	"shunt/agent/model"
)

func TestPortsThatGetANewDeviceAreNamed(t *testing.T) {
	row := func(id, port, rest string) string {
		return fmt.Sprintf(`%q: {"new": {"name": "tap", "external_ids": ["map", [["iface-id", %q]]], %s}}`, id, port, rest)
	}
	const open = `"ofport": 1, "ifindex": 7`
	for name, c := range map[string]struct {
		before, update string
		want           []model.PortID
	}{
		"deleted and added at once":  {row("a", "vm", open), `"a": {}, ` + row("b", "vm", open), []model.PortID{"vm"}},
		"given to another port":      {row("a", "vm", open), row("a", "other", open), []model.PortID{"other"}},
		"its device is back":         {row("a", "vm", `"ofport": -1`), row("a", "vm", open), []model.PortID{"vm"}},
		"its device was replaced":    {row("a", "vm", open), row("a", "vm", `"ofport": 1, "ifindex": 8`), []model.PortID{"vm"}},
		"opened for the first time":  {row("a", "vm", `"mtu": 1500`), row("a", "vm", open), nil},
		"its MTU changes":            {row("a", "vm", open), row("a", "vm", open+`, "mtu": 1400`), nil},
		"an internal port made anew": {row("a", "vm", open), row("a", "vm", `"type": "internal", "ofport": 1, "ifindex": 8`), nil},
	} {
		var changes Changes
		r := newReplica()
		for _, rows := range []string{c.before, c.update} {
			changes = Changes{}
			if err := r.apply([]byte(`{"Interface": {`+rows+`}}`), &changes); err != nil {
				t.Fatal(err)
			}
		}
		if !slices.Equal(changes.Attached, c.want) {
			t.Errorf("%s: got %v, want %v", name, changes.Attached, c.want)
		}
	}
}
