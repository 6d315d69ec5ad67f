package trace

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/model"
	"shunt/maps"
)

// missCauses says in words what the counters' names stand for.
var missCauses = map[string]string{
	"protocol":            "only TCP and UDP are accelerated, and ping without SNAT",
	"service_port":        "DHCP, FTP and TFTP are not accelerated",
	"conntrack_settings":  "conntrack could not be made to tolerate accelerated TCP",
	"agent_silent":        "an agent has shown no sign of life for a minute",
	"unknown_input":       "the place where it enters is not accelerated",
	"suspended":           "a policy on its way is changing",
	"foreign_source":      "the source does not belong to the place where it enters",
	"unknown_destination": "it stays slow until the next hop has been heard from",
	"slow_destination":    "its next hop or the place where it leaves is not accelerated",
	"excluded":            "its router has to see all of it, as for IPsec or a conntrack helper",
	"no_route":            "its route is not accelerated",
}

var openings = map[maps.Admission]Opening{maps.Opens: Opens, maps.Follows: Follows, maps.Answers: Answers, maps.Stateless: Stateless}

// refusals says in words why a connection does not open.
var refusals = map[maps.Admission]string{
	maps.OpeningStopped: "opening is off",
	maps.CrossesRouter:  "it crosses a router, and no path between its two addresses has a lease",
	maps.NoPaths:        "a port on its way has more to it than security groups",
	maps.ZoneNotReady:   "the agent has yet to read what conntrack has of its network",
	maps.MayBeTracked:   "conntrack may have this flow",
	maps.AnswersUnheard: "its answers may come through a port without hooks, such as a router's",
	maps.NoRule:         "the fast path's maps lack the rule that allows it, or under iptables_hybrid it does not use a port's fixed address",
	maps.NoRoom:         "the table of connections, or that of fragments, has no room",
	maps.Filtered:       "its router has to see its first packet, since not every firewall policy on its way allows it without a log",
	maps.TranslatedUDP:  "only TCP opens through SNAT and port forwarding",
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
	t.adoptPing()
	explanation, err := t.inspector.Explain(t.probe)
	switch miss := explanation.Miss; {
	case err != nil:
		return &FastPath{Unknown: true, Reason: err.Error()}
	case miss == "":
		return t.accelerated(explanation)
	case miss == "unknown_destination" && t.probe.DestinationMAC == strangerMAC:
		return &FastPath{Unknown: true, Reason: "that depends on the next hop's MAC; give it with --via"}
	default:
		reasons := append([]string{cmp.Or(missCauses[miss], miss)}, t.limits(ctx)...)
		return &FastPath{Miss: miss, Reason: strings.Join(reasons, "; ")}
	}
}

// adoptPing gives the probe of a ping the identifier and the type of one that has a lease, since a request names neither.
func (t *tracer) adoptPing() {
	p := &t.probe
	if p.Protocol != model.ICMP && p.Protocol != model.ICMPv6 {
		return
	}
	if flow, leased := find(t.cached, func(f maps.Flow) bool {
		return f.Protocol == p.Protocol && f.Input == p.Input && f.Source.Addr() == p.Source.Addr() && f.Destination.Addr() == p.Destination.Addr()
	}); leased {
		p.Source, p.Destination = flow.Source, flow.Destination
	}
}

func (t *tracer) accelerated(e maps.Explanation) *FastPath {
	fast := &FastPath{Accelerated: true, Leased: e.Leased, Opening: openings[e.Admission], NotOpening: refusals[e.Admission]}
	if e.Admission == maps.OpeningStopped {
		fast.NotOpening = cmp.Or(t.status.FastPath.Opening.Reason, fast.NotOpening)
	}
	if fast.Opening != "" {
		tuple := model.Tuple{Protocol: t.probe.Protocol, Source: t.probe.Source, Destination: t.probe.Destination}
		fast.PathLeased = e.PathLeased
		fast.AllowedBy = diagnose.NewPolicies(t.wiring).Permits(t.portAt(t.probe.Input), t.portAt(t.probe.Output), tuple, fast.Opening == Answers)
	}
	return fast
}

// portAt returns the port among the packet's ends that is at a place, if one is.
func (t *tracer) portAt(place maps.Place) model.PortID {
	port, _ := find(t.status.Ports, func(p admin.Port) bool {
		return slices.Contains(t.ends, p.ID) && portPlace(p) == place
	})
	return port.ID
}

// warnOfAnswer is for a packet that is dropped as a connection's first, but would pass as a reply.
func (t *tracer) warnOfAnswer() {
	source, destination := t.Packet.ends()
	opened := model.Tuple{Protocol: t.Packet.protocol(), Source: destination, Destination: source}
	if slices.ContainsFunc(t.cached, func(flow maps.Flow) bool {
		return flow.Connection != nil && !flow.Reply && flow.Connection.Tuple == opened &&
			flow.Output.Ifindex == t.probe.Input.Ifindex && flow.Output.Segment == t.probe.Input.Segment
	}) {
		t.Warnings = append(t.Warnings, fmt.Sprintf("this is the fate of a first packet; %s has a connection to %s open in the fast path, "+
			"whose replies need no rule of their own", destination, source))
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
