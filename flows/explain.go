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

// Serves returns the extension to which the flow hands the packet, if it does.
func (h Hit) Serves() string {
	switch {
	case h.Default():
		return ""
	case h.Table == tableToProxy:
		return "metadata_path"
	default:
		return map[Punt]string{PuntDHCP: "dhcp", PuntDNS: "dns_forwarder"}[h.Table.Punt()]
	}
}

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

// Allows reports whether the flow is one that the rules of security groups compile to.
func (h Hit) Allows() bool {
	return slices.ContainsFunc(ruleStages[:], func(s stage) bool {
		return h.Table == s.table && (priority(h.Priority) == priorityRule || priority(h.Priority) == priorityConjunction) &&
			slices.Equal(h.Actions, []string{string(resubmit(s.accept))})
	})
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
