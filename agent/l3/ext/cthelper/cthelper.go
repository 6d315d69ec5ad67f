// Package cthelper gives the connections to some ports a conntrack helper.
package cthelper

import (
	"fmt"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// confined are the helpers that read only the connections to their own port. Others, as those of SIP and H.323, also
// read related connections, whose ports are not known beforehand.
var confined = []string{"amanda", "ftp", "irc", "netbios-ns", "pptp", "sane", "snmp", "tftp"}

// Share is a plan.Extension. It is not uniform: a related connection must meet conntrack with its first packet, which
// may have any port.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Verdict: model.Accelerate()}
	helpers := in.Router.Services.Helpers
	if len(helpers) == 0 || in.Role == plan.Distributed {
		return share
	}
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		var chains []string
		for _, helper := range helpers {
			if family == model.IPv4 || !helper.IPv4Only {
				chain := fmt.Sprintf("cth-%.7s", helper.ID)
				share.AddRule(family, "raw", chain, "%s", plan.HelperRule(helper.HelperModule, helper.Port))
				chains = append(chains, chain)
			}
		}
		if len(chains) > 0 {
			share.AddRule(family, "raw", "PREROUTING", "-j %scth", plan.Owner.Prefix)
		}
		for _, chain := range slices.Compact(chains) {
			share.AddRule(family, "raw", "cth", "-j %s%s", plan.Owner.Prefix, chain)
		}
	}
	share.Verdict = model.AccelerateExcept("connections with a conntrack helper stay slow")
	for _, helper := range helpers {
		port := policy.Selector{Ports: &model.PortRange{Min: helper.Port, Max: helper.Port}}
		share.Excluded = append(share.Excluded, policy.Match{Protocol: helper.Protocol, Destination: port})
		if !slices.Contains(confined, helper.Name) {
			share.Verdict = model.StaySlow("its conntrack helper " + helper.Name + " may read connections on any port")
		}
	}
	return share
}
