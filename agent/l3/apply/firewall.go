package apply

import (
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/set"
)

// cutConnections stops the open connections that firewall groups deny, which would otherwise pass as established.
//
// An entry of TCP is marked, and the others are deleted. Without its entry, the next segment from the end that was called
// would open the connection again in the other direction, which the rules may allow.
func cutConnections(denied func(plan.Connection) bool) error {
	var table conntrack.Table
	defer table.Close()
	isDenied := func(e conntrack.Entry) bool { return denied(connectionOf(e)) }
	entries, err := table.Find(func(e conntrack.Entry) bool { return e.Expected || e.Mark&plan.CutMark != 0 || isDenied(e) })
	// What a helper has admitted has met no rule, and ends with the connection that asked for it.
	var helped set.Of[[2]netip.Addr]
	for _, e := range entries {
		if e.Helped && !e.Expected && isDenied(e) {
			helped.Add(hostsOf(e))
		}
	}
	for i := 0; err == nil && i < len(entries); i++ {
		e := entries[i]
		switch cut := e.Expected && helped.Has(hostsOf(e)) || !e.Expected && isDenied(e); {
		case cut && (e.Original.Protocol != model.TCP || !e.Replied):
			err = table.Delete(e)
		case cut != (e.Mark&plan.CutMark != 0):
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
