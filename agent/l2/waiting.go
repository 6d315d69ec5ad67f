package l2

import (
	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/set"
)

// noteWaiting says what keeps the agent from being in sync. An error is not repeated.
func (a *Agent) noteWaiting(sync *admin.Sync) {
	var unanswered, unopened, unwritten []model.PortID
	var unsettled set.Of[model.PortID]
	unsettled.AddAll(a.reports.awaited)
	unsettled.AddAll(a.reports.due)
	unsettled.AddAll(a.state.Untaken())
	for _, id := range set.Sorted(unsettled) {
		switch p := a.state.Ports[id]; {
		case p != nil && p.Plugged() && !p.Answered:
			unanswered = append(unanswered, id)
		case p != nil && p.Plugged() && p.Device.OFPort == 0:
			unopened = append(unopened, id)
		default:
			unwritten = append(unwritten, id)
		}
	}
	label := a.state.Names.Port
	sync.Await(!a.state.Synced, "the source's first complete answer")
	admin.AwaitEach(sync, "the source to answer for port %s", unanswered, label)
	admin.AwaitEach(sync, "Open vSwitch to open the device of port %s", unopened, label)
	sync.Await(a.state.InheritedForwarding, "the source's tunnel peers and forwarding entries")
	if !a.state.Synced {
		return // Nothing else begins before that.
	}
	admin.AwaitEach(sync, "the bridges and conntrack to be brought up to date for port %s", unwritten, label)
	revoking := set.Sorted(a.barriers.all())
	admin.AwaitEach(sync, "Open vSwitch to drop the cached flows of port %s", revoking, label)
	sync.Await(len(revoking) == 0 && !a.barriers.idle(), "Open vSwitch to revalidate its cached flows")
	sync.Await(!a.fast.Idle(), "the fast path's maps and hooks to be written")
}
