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
	// A distributed router's local part routes whichever node is primary, and the fast path stands in for no other.
	case done.backup && !done.plan.Router.Distributed:
		return model.StaySlow("this node is not its primary")
	case done.Foreign != "":
		return model.StaySlow("its namespace has rules of another owner: " + done.Foreign)
	}
	verdict := model.Accelerate()
	except := func(format string, args ...any) {
		verdict = model.Unanimous(verdict, model.AccelerateExcept(fmt.Sprintf(format, args...)))
	}
	if done.Untuned != nil {
		except("TCP stays slow: %v", done.Untuned)
	}
	for _, floating := range done.plan.Router.FloatingIPs {
		if maps.RateLimited(floating.Limits) {
			except("floating IP %s stays slow: it has a rate limit", floating.Address)
		} else if floating.Placement == model.PlacedCentrally {
			except("floating IP %s stays slow: it is in the router's central part", floating.Address)
		}
	}
	if reason := maps.SlowSNAT(done.plan.Router); reason != "" {
		except("SNAT and port forwarding stay slow: %s", reason)
	}
	return verdict
}
