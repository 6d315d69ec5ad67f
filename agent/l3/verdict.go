package l3

import (
	"fmt"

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
	verdict := done.plan.Verdict
	except := func(format string, args ...any) {
		verdict = model.Unanimous(verdict, model.AccelerateExcept(fmt.Sprintf(format, args...)))
	}
	if done.Untuned != nil {
		except("TCP stays slow: %v", done.Untuned)
	}
	if reason := maps.SlowSNAT(done.plan.Router); reason != "" {
		except("SNAT and port forwarding stay slow: %s", reason)
	}
	return verdict
}
