package trace

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// passage is a packet inside a router.
type passage struct {
	*tracer
	router *routerView
	rules  ruleset.Ruleset
	state  ruleset.Packet
	// redirected says that the packet is for the router, whatever its destination.
	redirected bool
}

// route takes the packet through a router, in the kernel's order. It returns the frame that comes out, or else sets
// the verdict.
func (t *tracer) route(ctx context.Context, entrance *leg) (frame, error) {
	router := entrance.router
	step := Step{Stage: StageRouter, Router: router.ID, Port: entrance.port.ID, Network: entrance.port.Network}
	if t.hops++; t.hops > maxHops {
		t.end(Dropped, step, "routing loop: it has been routed %d times", maxHops)
		return frame{}, nil
	}
	if router.ID != "" && !slices.Contains(t.crossed, router.ID) {
		t.crossed = append(t.crossed, router.ID)
	}
	t.step(step, "enters %s by %s", t.describeRouter(router), entrance.Name)
	rules, hidden, err := router.Rules(ctx, t.packet.family())
	if err != nil {
		return frame{}, err
	}
	if hidden != "" {
		t.Warnings = append(t.Warnings, fmt.Sprintf("%s has rules that were not consulted: %s", t.describeRouter(router), hidden))
	}
	p := passage{tracer: t, router: router, rules: rules, state: ruleset.Packet{In: entrance.Name, Protocol: t.packet.protocol()}}
	p.state.Source, p.state.Destination = t.packet.ends()
	if !p.passes("PREROUTING", "raw", "mangle", "nat") {
		return frame{}, nil
	}
	way, err := router.Route(&p.state)
	switch step = (Step{Stage: StageRouter, Router: router.ID}); {
	case err != nil:
		return frame{}, err
	case p.redirected || way.Local:
		if p.passes("INPUT", "mangle", "filter") {
			return frame{}, p.endAtRouter()
		}
	case way.Refusal != "":
		t.end(Dropped, step, "%s does not route %s: %s", t.describeRouter(router), t.packet, way.Refusal)
	default:
		return p.forward(ctx, way)
	}
	return frame{}, nil
}

func (p *passage) forward(ctx context.Context, way Way) (frame, error) {
	port, plugged := p.portOn(way.Leg.Name)
	step := Step{Stage: StageRouter, Router: p.router.ID, Port: port.ID, Network: port.Network}
	next := p.otherEnd(way.Leg.Name)
	if !plugged && next == nil {
		p.end(Unknown, step, "routed out of %s, which is no port of the integration bridge", way.Leg.Name)
		return frame{}, nil
	}
	if plugged {
		p.step(step, "routed to %s by %s, network %s", way.NextHop, way.Leg.Name, p.names.Network(port.Network))
	} else {
		p.step(step, "routed to %s by %s", way.NextHop, way.Leg.Name)
	}
	out, _ := p.wired(port.ID)
	toSNAT := out.Port != nil && out.Distributed() && way.Leg.Name == p.state.In && way.NextHop != p.packet.Destination
	p.state.Out = way.Leg.Name
	if !p.passes("FORWARD", "mangle", "filter") {
		return frame{}, nil
	}
	p.state.In = ""
	if !p.passes("POSTROUTING", "mangle", "nat") {
		return frame{}, nil
	}
	if next != nil {
		return p.route(ctx, next)
	}
	f := p.sendFrom(port, StageRouter)
	if p.Verdict != "" {
		return f, nil
	}
	if mac, resolved := way.Leg.Neighbours[way.NextHop]; resolved {
		f.to = p.locate(f.network, mac)
	} else if f.to = p.resolve(f.network, way.NextHop); !f.to.known() {
		f.to, f.nextHop = p.lookUp(ctx, f.network, way.NextHop, false), way.NextHop
	}
	if toSNAT && f.to.local() {
		p.slow = "it crosses both the router's namespace and its SNAT namespace on this node"
	}
	if slices.Contains(way.Leg.Silent, way.NextHop) {
		p.Warnings = append(p.Warnings, fmt.Sprintf("%s did not answer when %s last asked for its MAC", way.NextHop, p.describeRouter(p.router)))
	} else if !f.to.known() && f.to.absence == "" {
		p.step(Step{Stage: StageNextHop, Network: port.Network}, "the router has yet to ask for the MAC of %s; traced as unknown unicast", way.NextHop)
	}
	return f, nil
}

func (n *node) describeRouter(router *routerView) string {
	if router.Namespace == router.ID.Namespace() {
		return "router " + model.Label(router.ID, n.routerNames[router.ID])
	}
	return "namespace " + router.Namespace
}

// passes walks one chain of each table, and sets the verdict if the packet gets no further.
func (p *passage) passes(chain string, tables ...string) bool {
	for _, table := range tables {
		decision, err := p.rules.Walk(table, chain, &p.state)
		switch step := (Step{Stage: StageRouter, Router: p.router.ID}); {
		case err != nil:
			p.end(Unknown, step, "%s: %v", p.describeRouter(p.router), err)
		case decision.Drops() && plan.PurposeOf(decision) == plan.ForAddressScope:
			p.end(Dropped, step, "%s does not forward between networks of different address scopes", p.describeRouter(p.router))
		case table == "filter" && chain == "FORWARD" && p.explainRouterFirewall(decision):
		case decision.Drops():
			p.end(Dropped, step, "%s drops it by the iptables rule %s", p.describeRouter(p.router), decision)
		case decision.Target != "" && decision.Target != "ACCEPT":
			p.translated(decision)
		}
		if p.Verdict != "" {
			return false
		}
	}
	return true
}

func (p *passage) translated(decision ruleset.Decision) {
	cause := cmp.Or(string(plan.PurposeOf(decision)), "the iptables rule "+decision.String())
	if plan.PurposeOf(decision) == "" || decision.Target == "REDIRECT" {
		p.slow = cause + " is not accelerated"
	}
	step := Step{Stage: StageNAT, Router: p.router.ID}
	if decision.Target == "REDIRECT" {
		p.redirected = true
		p.step(step, "%s: redirected to the router", cause)
		return
	}
	before := p.packet
	p.packet.Source, p.packet.Destination = p.state.Source.Addr(), p.state.Destination.Addr()
	p.packet.DestinationPort = p.state.Destination.Port()
	step.Translated = new(p.packet)
	switch {
	case decision.Target == "SNAT":
		p.step(step, "%s: source %s becomes %s", cause, before.Source, p.packet.Source)
	case before.DestinationPort == p.packet.DestinationPort:
		p.step(step, "%s: destination %s becomes %s", cause, before.Destination, p.packet.Destination)
	default:
		_, was := before.ends()
		p.step(step, "%s: destination %s becomes %s", cause, was, p.state.Destination)
	}
}
