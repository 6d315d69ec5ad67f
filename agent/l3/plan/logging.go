package plan

import (
	"cmp"
	"fmt"
	"slices"

	"shunt/agent/model"
)

// LogGroup is the NFLOG group of all rules that log. It is not the stock agent's 0, whose readers may outlive that agent.
const LogGroup = 21

// BeforeSNAT is a chain of the IPv4 table nat. If a share has rules in it, they see the first packet of each connection
// that is about to leave under the gateway's address.
const BeforeSNAT = "snat-log"

// SNATLogPoint names the point at which SNAT is logged.
const SNATLogPoint = "snat"

// FirewallLogPoint names the point at which one of a firewall's verdicts is logged for a device.
func FirewallLogPoint(device string, accepted bool) string {
	if accepted {
		return "accept-" + device
	}
	return "drop-" + device
}

// LogPoints returns, by name, the points of a namespace that a log asks for. Extensions make their rules.
func LogPoints(view *model.Router, role Role) map[string]model.LogPoint {
	points := map[string]model.LogPoint{}
	if logs := view.Services.SNATLogs; len(logs) > 0 && (role == Centralized || role == SNAT) {
		points[SNATLogPoint] = model.LogPoint{Router: view.ID, Accepted: true, Logs: logs}
	}
	for _, port := range FirewallPorts(view, role) {
		own := view.Services.FirewallLogs[port.Port]
		for _, accepted := range []bool{true, false} {
			logs := slices.DeleteFunc(slices.Clone(own.Logs), func(l model.Log) bool { return accepted && !l.Accepted || !accepted && !l.Dropped })
			if len(logs) > 0 {
				points[FirewallLogPoint(port.Device, accepted)] = model.LogPoint{Router: view.ID, Port: own.Interface, Accepted: accepted, Logs: logs}
			}
		}
	}
	return points
}

// LogTarget returns the end of a rule that logs packets at the point of that name.
//
// The rule's own limit bounds what a flood costs the agent and the other points. It is higher than the log's, so that
// the agent notices when records are left out.
func LogTarget(settings *model.RouterSettings, point string) string {
	// iptables keeps the time between two packets in units of 0.1 ms, and prints the rate that this comes to.
	const scale, maxBurst = 10000, 10000
	limits := cmp.Or(settings.NetworkLog, &model.NetworkLogSettings{RateLimit: model.MinLogRate, BurstLimit: model.MinLogBurst})
	interval := max(1, scale/(2*limits.RateLimit))
	return fmt.Sprintf("-m limit --limit %d/sec --limit-burst %d -j NFLOG --nflog-prefix %s --nflog-group %d",
		scale/interval, min(4*limits.BurstLimit, maxBurst), point, LogGroup)
}
