package l3

import (
	"shunt/agent/model"
	"shunt/maps"
)

// verdictOn says whether a router may be accelerated, and which of its traffic stays slow if so.
func verdictOn(done outcome) model.Verdict {
	switch {
	case done.err != nil:
		return model.StaySlow("the router has failed")
	// A distributed router's own namespace routes whichever node is primary, and the fast path stands in for no other.
	case done.backup && !done.plan.Router.Distributed:
		return model.StaySlow("this node is not its primary")
	case !done.Due.IsZero():
		return model.StaySlow("a change to it waits for keepalived")
	case done.Foreign != "":
		return model.StaySlow("its namespace has rules of another owner: " + done.Foreign)
	}
	if reason := maps.SlowSNAT(done.plan.Router); reason != "" {
		return model.Unanimous(done.plan.Verdict, model.AccelerateExcept("SNAT and port forwarding stay slow: "+reason))
	}
	return done.plan.Verdict
}
