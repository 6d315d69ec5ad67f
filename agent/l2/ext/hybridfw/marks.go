package hybridfw

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Mark holds the bits of a connection's mark that say what the rules have come to think of it since it opened.
//
// Deleting the conntrack entry would not end a revoked connection: the guest's next packet would make a new one, in
// which the revoked peer is only replying.
type Mark uint32

// MarkMask has every bit that the firewall uses.
const MarkMask Mark = 0x1f << 19

// markRevoked has all of a connection's packets dropped.
const markRevoked Mark = 1 << 23

// Conntrack records neither whether the guest has opened a connection nor any MAC. Where the answer hangs on those, the
// bits state a condition, and each packet settles it. They are keyed by the direction in which the connection opened.
var (
	// markRevokedIf has the packets dropped.
	markRevokedIf = map[model.Direction]Mark{model.Ingress: 1 << 22, model.Egress: 1 << 21}
	// markByMAC has them checked against the rules for the members that are known by MAC.
	markByMAC = map[model.Direction]Mark{model.Ingress: 1 << 20, model.Egress: 1 << 19}
)

func (m Mark) isSet() string { return fmt.Sprintf("-m connmark --mark %#x/%#[1]x", uint32(m)) }

var revoker = ruleset.Owner{Prefix: model.RevokedChain}

func revokedRules() ruleset.Table {
	rules := []string{
		fmt.Sprintf("-m connmark --mark 0x0/%#x -j RETURN", uint32(markRevoked|markRevokedIf[model.Ingress]|markRevokedIf[model.Egress])),
		"-i qbr+ " + markRevoked.isSet() + " -j " + drop,
	}
	entrance := map[model.Direction]string{model.Ingress: "qvb+", model.Egress: "tap+"}
	for _, direction := range []model.Direction{model.Ingress, model.Egress} {
		const format = "-i qbr+ -m physdev --physdev-in %s %s -m conntrack --ctdir %s -j " + drop
		rules = append(rules,
			fmt.Sprintf(format, entrance[direction], markRevokedIf[direction].isSet(), "ORIGINAL"),
			fmt.Sprintf(format, entrance[direction.Opposite()], markRevokedIf[direction].isSet(), "REPLY"))
	}
	return ruleset.Table{model.RevokedChain: {Rules: rules}, model.FilterTopChain: {Rules: []string{"-j " + model.RevokedChain}}}
}

// Mark returns the mark that a connection in the port's zone should have.
func (e Evaluator) Mark(first policy.Packet) (mark Mark) {
	allowed := false
	for _, direction := range e.directions(first) {
		switch verdict := e.Evaluate(direction, first); {
		case verdict.Action != policy.Allow:
			mark |= markRevokedIf[direction]
		case verdict.ByMAC:
			mark, allowed = mark|markByMAC[direction], true
		default:
			allowed = true
		}
	}
	if !allowed {
		return markRevoked
	}
	return mark
}

// directions returns those in which a connection may have opened. Its addresses tell, unless both or neither may be
// the guest's.
func (e Evaluator) directions(first policy.Packet) []model.Direction {
	port := e.port.Port
	claim := func(addr netip.Addr) int {
		switch {
		case slices.Contains(port.IPs, addr), addr == port.MAC.LinkLocal():
			return 2
		case slices.ContainsFunc(port.AddressPairs, func(pair model.AddressPair) bool { return pair.Prefix.Contains(addr) }):
			return 1
		}
		return 0
	}
	switch source, destination := claim(first.Source.Addr()), claim(first.Destination.Addr()); {
	case source > destination:
		return []model.Direction{model.Egress}
	case source < destination:
		return []model.Direction{model.Ingress}
	}
	return []model.Direction{model.Ingress, model.Egress}
}
