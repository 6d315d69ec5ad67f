package flows

import (
	"net/netip"

	"shunt/agent/model"
)

// Punt is a purpose for which flows send packets to the agent. Such flows end in the punt's own tables, where each port
// that is served has a flow to the controller, behind a meter of its own.
type Punt uint8

// The punts.
const (
	PuntDHCP Punt = 1 + iota
	PuntDNS
)

var puntOf = map[TableID]Punt{tableDHCPv4: PuntDHCP, tableDHCPv6: PuntDHCP, tableDNS: PuntDNS}

// Punt returns the purpose of the packets that a table of the integration bridge sends to the agent, or zero.
func (t TableID) Punt() Punt { return puntOf[t] }

// puntMeterShift puts the meters of punts above any number that a stock agent gives to those of QoS.
const puntMeterShift = 20

// Meter returns the meter that limits what a port sends to the agent.
func (p Punt) Meter(port model.OFPort) MeterID { return MeterID(p)<<puntMeterShift | MeterID(port) }

// LimitsPunt reports whether the meter's number is among those that Punt.Meter returns.
func (id MeterID) LimitsPunt() bool { return id>>puntMeterShift != 0 }

// Flows returns those that send a port's packets to the agent. The meter drops only the agent's copy of a packet.
func (p Punt) Flows(port model.OFPort, metered bool) (flows []Flow) {
	toAgent := action("controller")
	if metered {
		toAgent = actionf("controller(meter_id=%d)", p.Meter(port))
	}
	for table, punt := range puntOf {
		if punt == p {
			flows = append(flows, flow(table, priorityPunt, match{inPort: port}, toAgent), flow(table, priorityDefault, match{}))
		}
	}
	return flows
}

var (
	dhcpTables  = map[model.Family]TableID{model.IPv4: tableDHCPv4, model.IPv6: tableDHCPv6}
	dhcpServers = map[model.Family]netip.Addr{model.IPv4: netip.MustParseAddr("255.255.255.255"), model.IPv6: netip.MustParseAddr("ff02::1:2")}
)

// DHCPRequests returns the flow that takes every request to all DHCP servers off the bridge, whoever has sent it.
func DHCPRequests(family model.Family) Flow {
	m := dhcpRequest(ipTypeOf(family))
	m.dst = host(dhcpServers[family])
	return flow(tableClassify, priorityToAgent, m, resubmit(dhcpTables[family]))
}

// DHCPRenewals returns the flow for the requests that a port sends straight to its IPv4 server.
func DHCPRenewals(p Port, server netip.Addr) Flow {
	m := dhcpRequest(ipv4)
	m.inPort, m.dst = p.OFPort, host(server)
	return flow(tableClassify, priorityToAgent, m, resubmit(tableDHCPv4))
}

// DNSQueries returns the flow for what a port sends to one of the forwarder's addresses.
func DNSQueries(p Port, forwarder netip.AddrPort) Flow {
	return flow(tableClassify, priorityToAgent, match{
		inPort: p.OFPort, ether: ipTypeOf(model.FamilyOf(forwarder.Addr())), protocol: model.UDP,
		dst: host(forwarder.Addr()), dstPort: exactly(forwarder.Port()),
	}, resubmit(tableDNS))
}
