//go:build e2e

package l2_test

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/l2/zones"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/lab"
)

func TestRecordsOfHoldersStayFew(t *testing.T) {
	n := newNode(t)
	db := ovs.NewDB(n.ovsSettings())
	defer db.Close()
	n.Must(db.Connect(n.Deadline()))
	bridge := func() vswitch.Bridge {
		b, _ := db.Bridge(lab.ExternalBridge)
		return b
	}
	table := ovs.NewSwitchd(n.ovsSettings()).Conntrack(lab.ExternalBridge, n.Datapath)
	flusher := zones.NewFlusher(table)
	record := func() []string {
		var txn ovs.Txn
		flusher.Record(&txn, bridge())
		n.Must(db.Apply(n.Deadline(), &txn))
		return slices.Sorted(maps.Keys(bridge().ExternalIDs))
	}
	present, talking := netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("10.1.0.1")
	flusher.Take(7, "present", []netip.Addr{present})
	for addr, i := talking, 0; i < 300; addr, i = addr.Next(), i+1 {
		flusher.Take(7, "gone", []netip.Addr{addr})
	}
	if got := record(); len(got) != 301 {
		t.Fatalf("301 addresses have %d records", len(got))
	}

	// A UDP datagram from 10.1.0.1 to 10.2.0.2, which is committed and goes nowhere.
	n.run("ovs-ofctl", "packet-out", lab.ExternalBridge, "in_port=controller "+
		"packet=fa0000000002fa00000000010800"+"4500001c00000000401166cc0a0100010a020002"+"0009000900080000 actions=ct(commit,zone=7)")
	n.Must(flusher.Prune(n.Deadline(), func(id model.PortID, _ netip.Addr) bool { return id == "present" }))
	if got, want := record(), []string{"shunt-holder:7:10.1.0.1", "shunt-holder:7:2001:db8::1"}; !slices.Equal(got, want) {
		t.Errorf("the records are %q, want %q", got, want)
	}

	// A port that an agent without records has wired owns the connections of its address.
	for port, owes := range map[model.PortID]bool{"wired by another": false, "present": true, "new": true} {
		next := zones.NewFlusher(table)
		next.Restore(bridge(), []model.PortID{"wired by another", "present"})
		next.Take(7, port, []netip.Addr{talking})
		if got := next.Owes(7, []netip.Addr{talking}); got != owes {
			t.Errorf("port %q takes the address: a flush is due: %t", port, got)
		}
	}

	flusher.Close(7)
	if got := record(); len(got) > 0 {
		t.Errorf("a network that has left has the records %q", got)
	}
}
