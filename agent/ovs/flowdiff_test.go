package ovs

import (
	"slices"
	"testing"

	"shunt/flows"
)

func TestKeptFlowsAreListedOnlyIfTheyChange(t *testing.T) {
	const dump = ` cookie=0x1, duration=5.1s, table=2, n_packets=0, n_bytes=0, priority=0 actions=drop
 cookie=0x1, duration=5.1s, table=20, n_packets=3, n_bytes=90, priority=0 actions=resubmit(,22)
 cookie=0x1, duration=5.1s, table=20, n_packets=0, n_bytes=0, priority=2,dl_vlan=1 actions=output:2
 cookie=0x1, duration=5.1s, table=22, n_packets=0, n_bytes=0, priority=1,dl_vlan=1 actions=output:2
`
	changes, err := DiffFlows(t.Context(), "br-tun", dump, func(g FlowGroup) bool { return g.Table.HoldsForwarding() }, []flows.Entry{
		{Selector: "table=20,priority=0", Actions: "resubmit(,22)"},
		{Selector: "table=22,priority=0", Actions: "drop"},
		{Selector: "table=22,priority=1,dl_vlan=1", Actions: "output:3"},
	})
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, change := range changes {
		got = append(got, string(change.Action)+" "+change.Text)
	}
	slices.Sort(got)
	want := []string{
		"add table=22 priority=0 actions=drop",
		"add table=22 priority=1,dl_vlan=1 actions=output:3",
		"remove table=2 priority=0 actions=drop",
		"remove table=22 priority=1,dl_vlan=1 actions=output:2",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
