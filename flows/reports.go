package flows

import (
	"shunt/agent/model"
	"shunt/agent/policy"
)

// While a port is logged or watched, flows above the usual ones send the agent the headers of its first packets and of its
// drops. Each notes in regReported that it has acted, and hands the packet back to its table, so it changes no verdict.

// The punts of reports. Each has a meter of its own for each port, so that a flood of one kind hides no other, and so that
// an operator who watches takes nothing from a log.
const (
	PuntLogged Punt = 16 + iota
	PuntWatched
	PuntDroppedEgress
	PuntDroppedIngress
)

// ReportPunts lists them.
var ReportPunts = []Punt{PuntLogged, PuntWatched, PuntDroppedEgress, PuntDroppedIngress}

// LimitsReports reports whether the meter is one of a punt of reports.
func (id MeterID) LimitsReports() bool { return id >= PuntLogged.Meter(0) }

// ReportController is the id of the connection that gets reports. They are kept from the one that answers DHCP.
const ReportController = 1

// ReportedBytes has room for IPv6 with a few extensions and TCP with all its options. OVS may send more.
const ReportedBytes = 160

// The bits of regReported. Between two local ports, a packet is reported for both.
const (
	reportedLeaving uint8 = 1 << iota
	reportedArriving
	reportedDropped
)

// These priorities are above all others of their tables: tableEgressPassed and tableDeliver, and then tableDropped.
const (
	priorityReportLogged  priority = 111
	priorityReportWatched priority = 110

	priorityReportEgress  priority = 11
	priorityReportIngress priority = 10
)

// Interest says which of a port's packets the agent wants.
type Interest struct {
	// Logged and Watched choose first packets, by the conditions of their rules. What meets both counts as logged. The
	// rules name no address set.
	Logged, Watched policy.Port
	// Dropped chooses refused packets. A condition without a family is met by any frame.
	Dropped []policy.Match
}

// Wants reports whether the interest needs a punt.
func (i Interest) Wants(punt Punt) bool {
	switch punt {
	case PuntLogged:
		return len(i.Logged.Ingress)+len(i.Logged.Egress) > 0
	case PuntWatched:
		return len(i.Watched.Ingress)+len(i.Watched.Egress) > 0
	default:
		return len(i.Dropped) > 0
	}
}

// Flows returns those of one punt, whose meter must exist.
func (i Interest) Flows(punt Punt, port model.OFPort) (flows []Flow) {
	report := func(table TableID, rank priority, once uint8, m match, chosen policy.Match) {
		m.port, m.unreported = port, once
		for _, m := range m.narrowed(chosen) {
			flows = append(flows, flow(table, rank, m,
				actionf("controller(id=%d,max_len=%d,meter_id=%d)", ReportController, ReportedBytes, punt.Meter(port)),
				actionf("set_field:%d/%[1]d->reg%d", once, regReported), resubmit(table)))
		}
	}
	openings := func(rules policy.Port, rank priority) {
		first := match{state: ctNew}
		if rules.Stateless {
			first = match{synchronizes: true}
		}
		for _, rule := range rules.Egress {
			report(egressRules.accept, rank, reportedLeaving, first, rule.Match)
		}
		for _, rule := range rules.Ingress {
			report(ingressRules.accept, rank, reportedArriving, first, rule.Match)
		}
	}
	switch punt {
	case PuntLogged:
		openings(i.Logged, priorityReportLogged)
	case PuntWatched:
		openings(i.Watched, priorityReportWatched)
	case PuntDroppedEgress:
		for _, chosen := range i.Dropped {
			report(tableDropped, priorityReportEgress, reportedDropped, match{inPort: port}, chosen)
		}
	case PuntDroppedIngress:
		for _, chosen := range i.Dropped {
			report(tableDropped, priorityReportIngress, reportedDropped, match{}, chosen)
		}
	}
	return flows
}

// narrowed returns the matches for those of m's packets that meet a condition, as far as OpenFlow can tell.
func (m match) narrowed(by policy.Match) (matches []match) {
	if by.Family == 0 {
		return []match{m}
	}
	m.ether, m.protocol, m.src, m.dst = ipTypeOf(by.Family), by.Protocol, by.Source.Prefix, by.Destination.Prefix
	m.icmpType, m.icmpCode = by.ICMPType, by.ICMPCode
	if by.Protocol == model.DCCP || by.Protocol == model.UDPLite {
		return []match{m}
	}
	for _, m.dstPort = range portMasks(by.Destination.Ports) {
		matches = append(matches, m)
	}
	return matches
}

// Report is what the flows say of a packet that they have sent to the agent.
type Report struct {
	Port      model.OFPort
	Direction model.Direction
	// Reason is empty for a packet that is allowed.
	Reason model.DropReason
	// ByGroup says that the port's firewall group has refused the packet, and Reply that it took it for one.
	ByGroup, Reply bool
}

// ReportOf returns the report of a packet that has come from a table, with its input port and its registers.
func ReportOf(table TableID, input model.OFPort, registers Registers) Report {
	report := Report{Port: registers.Port(), Direction: model.Ingress}
	if table == egressRules.accept || table == tableDropped && input == report.Port {
		report.Direction = model.Egress
	}
	if table == tableDropped {
		report.Reason = registers.DropReason()
		report.ByGroup, report.Reply = uint8(registers[regGroup])&refusedByGroup != 0, uint8(registers[regGroup])&refusedReply != 0
	}
	return report
}
