package l3

import "shunt/agent/model"

// verdictOn says whether a router may be accelerated, and which of its traffic stays slow if so.
func verdictOn(done outcome) model.Verdict {
	switch {
	case done.err != nil:
		return model.StaySlow("the router has failed")
	// A distributed router's own namespace routes whichever node is primary.
	case done.backup && !done.plan.Router.Distributed:
		return model.StaySlow("this node is not its primary")
	case !done.Due.IsZero():
		return model.StaySlow("a change to it waits for keepalived")
	case done.Foreign != "":
		return model.StaySlow("its namespace has rules of another owner: " + done.Foreign)
	}
	if reason := slowSNATNamespace(done); reason != "" {
		return model.Unanimous(done.plan.Verdict, model.AccelerateExcept("its SNAT namespace stays slow: "+reason))
	}
	return done.plan.Verdict
}

func hasSNATNamespace(router *model.Router) bool {
	return router.Distributed && router.HostsSNAT && router.Gateway != nil
}

// slowSNATNamespace says why a distributed router's SNAT namespace is not accelerated, if it is here and is not.
func slowSNATNamespace(done outcome) string {
	switch {
	case !hasSNATNamespace(done.plan.Router):
		return ""
	case done.backup:
		return "this node is not its primary"
	case done.ForeignInSNAT != "":
		return "it has rules of another owner: " + done.ForeignInSNAT
	default:
		return ""
	}
}
