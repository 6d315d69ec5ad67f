package iptables

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// RevokedMark is the bit of a connection's mark that has its packets dropped. Deleting the conntrack entry would not
// end the connection: the guest's next packet would make a new one, in which the revoked peer is only replying.
const RevokedMark uint32 = 1 << 23

// Verdict is what a port's chains do with the first packet of a connection.
type Verdict struct {
	Allowed bool
	// Purpose says what a fixed rule is for. If it is empty, the packet is allowed by the rule RuleID of Group, or
	// dropped for want of one.
	Purpose Purpose
	Group   model.GroupID
	RuleID  string
}

// Judge evaluates the rules of a filtered port.
type Judge struct {
	port   *HybridPort
	chains map[model.Family]map[string][]portRule
}

// Judge returns the port's judge. The port must be filtered.
func (p *HybridPort) Judge() Judge {
	return Judge{p, map[model.Family]map[string][]portRule{model.IPv4: p.chains(model.IPv4), model.IPv6: p.chains(model.IPv6)}}
}

// Verdict takes a packet through the port's chain for a direction.
func (j Judge) Verdict(direction model.Direction, o Opening) Verdict {
	chain := ingressChain
	if direction == model.Egress {
		chain = egressChain
	}
	rule := j.walk(j.port.chainName(chain), o)
	return Verdict{rule.target == allow, rule.purpose, rule.group, rule.id}
}

// walk relies on each chain's last rule, which has no condition.
func (j Judge) walk(chain string, o Opening) portRule {
	chains := j.chains[model.FamilyOf(o.Source.Addr())]
	for _, rule := range chains[chain] {
		switch {
		case !rule.matches(o, j.port.Sets):
		case chains[rule.target] == nil:
			return rule
		default:
			if decisive := j.walk(rule.target, o); decisive.target != allow {
				return decisive
			}
		}
	}
	return portRule{target: drop}
}

// permissions returns whether the rules allow a connection, for each direction that it may have. Conntrack does not
// record whether the guest opened it. The addresses tell, unless both or neither may be the guest's.
func (j Judge) permissions(o Opening) map[model.Direction]bool {
	port := j.port.Port
	claim := func(addr netip.Addr) int {
		switch {
		case slices.Contains(port.IPs, addr), addr == port.MAC.LinkLocal():
			return 2
		case slices.ContainsFunc(port.AddressPairs, func(pair model.AddressPair) bool { return pair.Prefix.Contains(addr) }):
			return 1
		}
		return 0
	}
	source, destination := claim(o.Source.Addr()), claim(o.Destination.Addr())
	allowed := map[model.Direction]bool{}
	for direction, possible := range map[model.Direction]bool{model.Egress: source >= destination, model.Ingress: destination >= source} {
		if possible {
			allowed[direction] = j.Verdict(direction, o).Allowed
		}
	}
	return allowed
}

// Revoked reports whether a connection in the port's zone should have RevokedMark. marked says whether it has. before
// is the judge from before the change, or nil. It matters only if the connection's direction is open and decides.
func (j Judge) Revoked(o Opening, marked bool, before *Judge) bool {
	now := j.permissions(o)
	if len(now) == 1 || now[model.Egress] == now[model.Ingress] {
		return !now[model.Egress] && !now[model.Ingress]
	}
	if before == nil {
		return marked
	}
	was, gained := before.permissions(o), false
	for direction, allowed := range now {
		if was[direction] && !allowed {
			return true
		}
		gained = gained || allowed && !was[direction]
	}
	return marked && !gained
}
