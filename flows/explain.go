package flows

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
)

// Hit is a flow that a packet matched, as ofproto/trace prints it.
type Hit struct {
	Table    TableID
	Priority uint16
	Match    string
	Actions  []string
}

func (h Hit) String() string {
	return fmt.Sprintf("table=%d,priority=%d%s actions=%s",
		h.Table, h.Priority, strings.TrimSuffix(","+h.Match, ","), strings.Join(h.Actions, ","))
}

// Refuses reports whether the flow ends the packet's way.
func (h Hit) Refuses() bool {
	return slices.Equal(h.Actions, []string{"drop"}) || slices.Contains(h.Actions, string(resubmit(tableDropped)))
}

// Default reports whether the flow is the one for packets that nothing else in its table matches.
func (h Hit) Default() bool { return h.Priority == 0 && h.Match == "" }

// ChecksSource reports whether the flow is part of anti-spoofing.
func (h Hit) ChecksSource() bool { return h.Table == tableEgress || h.Table == tableMACSpoof }

// StopsDHCPServer reports whether the flow is the one that keeps guests from answering DHCP requests.
func (h Hit) StopsDHCPServer() bool {
	return h.Refuses() && slices.ContainsFunc(ipTypes[:], func(ip etherType) bool { return h.matches(dhcpReply(ip)) })
}

func (h Hit) matches(m match) bool { return slices.Equal(terms(h.Match), terms(m.String())) }

// Direction says which of a port's rules the flow's table holds. It is empty for any other table.
func (h Hit) Direction() model.Direction {
	return map[TableID]model.Direction{tableEgressRules: model.Egress, tableIngressRules: model.Ingress}[h.Table]
}

// SelectsPort returns the port to whose firewall the flow hands the packet, or zero.
func (h Hit) SelectsPort() (port model.OFPort) {
	for _, a := range h.Actions {
		var value model.OFPort
		var reg register
		if _, err := fmt.Sscanf(a, "set_field:%v->reg%d", &value, &reg); err == nil && reg == regPort {
			port = value
		}
	}
	return port
}

// Opening is what rules see of a connection's first packet, apart from its addresses.
type Opening struct {
	Family   model.Family
	Protocol model.Protocol
	// Port is the destination port.
	Port               uint16
	ICMPType, ICMPCode uint8
}

// RuleBehind compiles the port's rules one by one, and returns the first that yields the flow that the packet hit.
func RuleBehind(hit Hit, packet Opening, p Port, ids ConjunctionIDs) (*model.SecurityGroup, model.Rule, bool) {
	for _, group := range p.SecurityGroups {
		for _, rule := range group.Rules {
			alone := p
			alone.SecurityGroups = []*model.SecurityGroup{{Stateless: p.stateless(), Rules: []model.Rule{rule}}}
			for _, f := range ruleFlows(alone, ids) {
				// Of a conjunction OVS shows only the id, which all rules with that remote set share.
				if rule.RemoteSet != "" && f.match.covers(packet) {
					f.match = match{conjunction: ids[rule.RemoteSet]}
				}
				if f.table == hit.Table && f.priority == hit.Priority && hit.matches(f.match) {
					return group, rule, true
				}
			}
		}
	}
	return nil, model.Rule{}, false
}

// covers reports whether the rule clause of a conjunction matches the packet.
func (m match) covers(packet Opening) bool {
	return m.state != ctReply && m.ether == ipTypeOf(packet.Family) &&
		(m.protocol == model.AnyProtocol || m.protocol == packet.Protocol) &&
		packet.Port&m.dstPort.mask == m.dstPort.value &&
		(m.icmpType == nil || *m.icmpType == packet.ICMPType) && (m.icmpCode == nil || *m.icmpCode == packet.ICMPCode)
}

// terms makes matches comparable, in whatever order and base they were printed.
func terms(text string) []string {
	var all []string
	for term := range strings.SplitSeq(strings.TrimPrefix(text, ","), ",") {
		parts := strings.FieldsFunc(term, func(r rune) bool { return r == '=' || r == '/' })
		for i, part := range parts {
			if number, err := strconv.ParseUint(part, 0, 64); err == nil {
				parts[i] = strconv.FormatUint(number, 10)
			}
		}
		all = append(all, strings.Join(parts, " "))
	}
	slices.Sort(all)
	return all
}
