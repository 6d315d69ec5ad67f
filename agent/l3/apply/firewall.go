package apply

import (
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/conntrack"
)

// cutConnections stops the open connections that firewall groups deny, which would otherwise pass as established.
//
// An entry that has been answered is marked. Without it, the next packet from the end that was called would open the
// connection again in the other direction, which the rules may allow.
func cutConnections(denied func(plan.Connection) bool) error {
	var table conntrack.Table
	defer table.Close()
	isDenied := func(e conntrack.Entry) bool { return denied(connectionOf(e)) }
	isCut := func(e conntrack.Entry) bool { return e.Mark&plan.CutMark != 0 }
	entries, err := table.Find(func(e conntrack.Entry) bool { return e.Expected || e.Helped || isCut(e) || isDenied(e) })
	// What a helper has admitted has met no rule. It follows the connection that asked for it, while that is known.
	masters := map[[2]netip.Addr]bool{}
	for _, e := range entries {
		if e.Helped && !e.Expected {
			masters[hostsOf(e)] = masters[hostsOf(e)] || isDenied(e)
		}
	}
	for i := 0; err == nil && i < len(entries); i++ {
		e := entries[i]
		cut, known := masters[hostsOf(e)]
		if !e.Expected {
			cut, known = isDenied(e), true
		}
		switch {
		case cut && !e.Replied:
			err = table.Delete(e)
		case known && cut != isCut(e):
			err = table.Update(e, conntrack.Change{Mark: e.Mark ^ plan.CutMark, MarkMask: plan.CutMark})
		}
	}
	return err
}

// hostsOf returns the real addresses of a connection's ends, whichever has opened it.
func hostsOf(e conntrack.Entry) [2]netip.Addr {
	a, b := e.Original.Source.Addr(), e.Reply.Source.Addr()
	if b.Less(a) {
		a, b = b, a
	}
	return [2]netip.Addr{a, b}
}
