package flows

import (
	"slices"

	"shunt/agent/model"
)

// Whatever the integration bridge refuses ends in tableDropped, with the port in regPort and the reason in regRefusal.
// Each port has flows there that do nothing but count.

// TableDropped is the table whose flows count each port's drops.
const TableDropped = tableDropped

// refusal is a value of regRefusal.
type refusal uint32

const (
	refusedByRules refusal = 1 + iota
	refusedSource
	refusedState
)

var dropReasons = map[refusal]model.DropReason{
	0: model.DropUnbound, refusedByRules: model.DropNoRule, refusedSource: model.DropSpoofed, refusedState: model.DropInvalid,
}

// Priorities of tableDropped.
const (
	priorityCountReason  priority = 2
	priorityCountUnwired priority = 1
)

// refuse drops a packet on behalf of the port in regPort.
func refuse(why refusal) []action {
	return []action{actionf("set_field:%d->reg%d", why, regRefusal), resubmit(tableDropped)}
}

// refuseSender does so in the tables that come before regPort is set.
func refuseSender() []action {
	return slices.Insert(refuse(refusedSource), 0, actionf("move:NXM_OF_IN_PORT[]->%s", regPort.low16()))
}

// DropCounters returns the flows that count the drops of a plugged port. wired is zero unless it is wired.
func (b Integration) DropCounters(port model.OFPort, wired Port) []Flow {
	// A wired port keeps this flow, and with it the count of what it has sent before.
	flows := []Flow{flow(tableDropped, priorityCountUnwired, match{port: port})}
	for why := refusedByRules; why <= refusedState && wired.Port != nil; why++ {
		if why == refusedSource || b.Filters(wired) {
			flows = append(flows, flow(tableDropped, priorityCountReason, match{port: port, refusal: why}))
		}
	}
	return flows
}

// Registers are those of a packet, or those that a flow matches.
type Registers [16]uint32

// Port returns the port whose firewall has the packet.
func (r Registers) Port() model.OFPort { return model.OFPort(r[regPort]) }

// DropReason returns why a packet in TableDropped is there. It is empty for a value that no flow of this package sets.
func (r Registers) DropReason() model.DropReason { return dropReasons[refusal(r[regRefusal])] }

// Counted returns what a flow of TableDropped counts. ok is false unless it is one of DropCounters.
func Counted(rank uint16, matched Registers) (port model.OFPort, reason model.DropReason, ok bool) {
	port, reason = matched.Port(), matched.DropReason()
	return port, reason, port != 0 && reason != "" && (priority(rank) == priorityCountReason || priority(rank) == priorityCountUnwired)
}
