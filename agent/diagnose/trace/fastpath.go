package trace

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"shunt/agent/admin"
)

// missCauses says in words what the counters' names stand for.
var missCauses = map[string]string{
	"protocol":            "only TCP and UDP are accelerated",
	"service_port":        "DHCP, FTP and TFTP are not accelerated",
	"conntrack_settings":  "conntrack could not be made to tolerate accelerated TCP",
	"agent_silent":        "an agent has shown no sign of life for a minute",
	"unknown_input":       "the place where it enters is not accelerated",
	"suspended":           "a policy on its way is changing",
	"foreign_source":      "the source does not belong to the place where it enters",
	"unknown_destination": "it stays slow until the next hop has been heard from",
	"slow_destination":    "its next hop or the place where it leaves is not accelerated",
	"no_route":            "its route is not accelerated",
}

// askFastPath runs the fast path's prediction. A prediction earns a lease only if the slow path then does the same,
// so what the trace has seen a router do can overrule it.
func (t *tracer) askFastPath(ctx context.Context) *FastPath {
	switch {
	case !t.status.FastPath.Enabled:
		return &FastPath{Reason: "the fast path is off: " + t.status.FastPath.Reason}
	case t.slow != "":
		return &FastPath{Reason: t.slow}
	case len(t.crossed) > 1:
		return &FastPath{Reason: "it crosses more than one router"}
	case t.inspectErr != nil:
		return &FastPath{Unknown: true, Reason: t.inspectErr.Error()}
	}
	explanation, err := t.inspector.Explain(t.probe)
	switch miss := explanation.Miss; {
	case err != nil:
		return &FastPath{Unknown: true, Reason: err.Error()}
	case miss == "":
		return &FastPath{Accelerated: true, Leased: explanation.Leased}
	case miss == "unknown_destination" && t.probe.DestinationMAC == strangerMAC:
		return &FastPath{Unknown: true, Reason: "that depends on the next hop's MAC; give it with --via"}
	default:
		reasons := append([]string{cmp.Or(missCauses[miss], miss)}, t.limits(ctx)...)
		return &FastPath{Miss: miss, Reason: strings.Join(reasons, "; ")}
	}
}

// limits returns what the agents say against accelerating the ports and routers on the packet's way.
func (t *tracer) limits(ctx context.Context) (limits []string) {
	for _, id := range t.ends {
		if port, _ := find(t.status.Ports, func(p admin.Port) bool { return p.ID == id }); port.Reason != "" {
			limits = append(limits, fmt.Sprintf("port %s: %s", id, port.Reason))
		}
	}
	for _, id := range t.crossed {
		status, err := admin.Query[admin.RoutingStatus](ctx, t.runDir, admin.L3)
		router, _ := find(status.Routers, func(r admin.Router) bool { return r.ID == id })
		if err != nil {
			router.Reason = err.Error()
		}
		if router.Reason != "" {
			limits = append(limits, fmt.Sprintf("router %s: %s", id, router.Reason))
		}
	}
	return limits
}
