package diagnose

import (
	"fmt"
	"net/netip"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Permit names the rule by which a port allows a connection. Its JSON names are a public interface.
type Permit struct {
	Port      model.PortID    `json:"port"`
	Direction model.Direction `json:"direction"`
	Group     model.GroupID   `json:"security_group"`
	Rule      string          `json:"rule"`
	PortName  model.Name      `json:"port_name,omitempty"`
	GroupName model.Name      `json:"security_group_name,omitempty"`
}

func (p Permit) String() string {
	return fmt.Sprintf("rule %s of security group %s (%s of port %s)", p.Rule, model.Label(p.Group, p.GroupName), p.Direction, model.Label(p.Port, p.PortName))
}

// PolicyOf returns the policy that a port has from those of its groups that are known.
func PolicyOf(p admin.WiredPort, known map[model.GroupID]*model.SecurityGroup) policy.Port {
	return policy.OfGroups(p.SecurityGroupsIn(known))
}

// Policies finds the rules behind what the fast path allows. Its maps merge rules, and keep no names.
type Policies struct {
	ports map[model.PortID]policy.Port
	sets  policy.Sets
	names model.Names
	// decided spares most of a busy server's connections the search.
	decided map[question]policy.Rule
}

type question struct {
	port      model.PortID
	direction model.Direction
	first     policy.Packet
}

// NewPolicies returns the policies of the filtered ports in a wiring.
func NewPolicies(wiring admin.Wiring) Policies {
	p := Policies{ports: map[model.PortID]policy.Port{}, sets: wiring.AddressSets, names: wiring.Names, decided: map[question]policy.Rule{}}
	for _, port := range wiring.Ports {
		if wiring.Settings.Firewall != model.NoFirewall && port.Filtered() && !port.FirewallOnly {
			p.ports[port.ID] = PolicyOf(port, wiring.Groups)
		}
	}
	return p
}

// Permits returns the rules that let a packet pass from one port to another, the opener's first. A port is empty for
// an end that is elsewhere. reply says that the packet is from a connection's responder.
func (p Policies) Permits(from, to model.PortID, packet model.Tuple, reply bool) (permits []Permit) {
	ends := [2]question{{port: from, direction: model.Egress}, {port: to, direction: model.Ingress}}
	if reply {
		ends[0], ends[1] = ends[1], ends[0]
	}
	for _, q := range ends {
		rules, source, destination := p.ports[q.port], packet.Source, packet.Destination
		if reply && !rules.Stateless {
			q.direction, source, destination = q.direction.Opposite(), destination, source
		}
		// No rule of a security group looks at the source port.
		q.first = policy.Packet{Protocol: packet.Protocol, Source: netip.AddrPortFrom(source.Addr(), 0), Destination: destination}
		rule, known := p.decided[q]
		if !known {
			rule = rules.Rules(q.direction).Evaluate(q.first, p.sets)
			p.decided[q] = rule
		}
		if rule.Action == policy.Allow {
			permits = append(permits, Permit{q.port, q.direction, rule.Group, rule.ID, p.names.Ports[q.port], p.names.Groups[rule.Group]})
		}
	}
	return permits
}

// Annotate gives the talkers that are connections their rules.
func (p Policies) Annotate(talkers []Talker) {
	for i, t := range talkers {
		if t.Connection == nil {
			continue
		}
		packet := model.Tuple{Protocol: model.UDP, Source: t.Source, Destination: t.Destination}
		if t.Protocol == model.TCP.Name() {
			packet.Protocol = model.TCP
		}
		talkers[i].AllowedBy = p.Permits(t.From.Port, t.To.Port, packet, t.Connection.Reply)
	}
}
