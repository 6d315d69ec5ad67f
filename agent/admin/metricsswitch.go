package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"shunt/agent/model"
)

// MapFill says how full one of the fast path's maps is.
type MapFill struct {
	Map               string
	Entries, Capacity int
}

var (
	ovsConnected     = gaugeReading("shunt_ovs_connected", "1 while the agent is connected to that daemon of Open vSwitch.", "daemon")
	limitedZones     = gaugeReading("shunt_conntrack_limited_zones", "Zones that are limited because the connection table is nearly full.")
	portsByState     = gaugeReading("shunt_ports", "Plugged ports, by their state in `shunt status`.", "state")
	acceleratedPorts = gaugeReading("shunt_accelerated_ports", "Ports that the fast path serves.")

	allDrops  = counterReading("shunt_drops_total", "Packets of the node's ports that were dropped.", "reason")
	portDrops = counterReading("shunt_port_drops_total", "The same for each port, from its first drop for that reason on.", "port", "reason")

	logRecords = counterReading("shunt_network_log_records_total", "Records for Neutron's logging API that were written, or left out.", "outcome")

	serviceUp      = gaugeReading("shunt_service_up", "1 while an extension that serves the node's guests is able to.", "extension")
	servicePorts   = gaugeReading("shunt_service_ports", "Ports that such an extension serves.", "extension")
	servicePackets = counterReading("shunt_service_packets_total", "Guests' packets that have reached the agent, by what became of them.", "extension", "outcome")

	fastPathEnabled = gaugeReading("shunt_fastpath_enabled", "1 while the fast path is loaded and switched on.")
	fastPathHits    = counterReading("shunt_fastpath_hits_total", "Packets that the fast path forwarded.")
	fastPathBytes   = counterReading("shunt_fastpath_bytes_total", "Bytes that the fast path forwarded.")
	fastPathMisses  = counterReading("shunt_fastpath_misses_total", "Packets that the fast path left to OVS.", "reason")
	fastPathLeases  = counterReading("shunt_fastpath_leases_total", "Leases granted to flows, renewals included.")
	fastPathFull    = counterReading("shunt_fastpath_cache_full_total", "Leases for which the flow cache had no room.")
	mapEntries      = gaugeReading("shunt_fastpath_map_entries", "Entries in use in an eBPF map.", "map")
	mapCapacity     = gaugeReading("shunt_fastpath_map_capacity", "Entries that an eBPF map can hold.", "map")

	openingEnabled = gaugeReading("shunt_fastpath_opening_enabled", "1 while new connections open in the fast path.")
	opened         = counterReading("shunt_fastpath_connections_opened_total", "Connections that opened in the fast path.")
	tableFull      = counterReading("shunt_fastpath_table_full_total", "First packets that took OVS because the table of connections had no room.")
	disagreements  = counterReading("shunt_fastpath_disagreements_total", "Opened connections that the self-check found OVS to refuse.")
)

var portStates = []PortState{PortWaiting, PortUnbound, PortDown, PortFailed, PortRevoking, PortUp}

// SwitchMetrics is the Collector of the L2 agent's metrics.
type SwitchMetrics struct {
	loopMetrics
	wiring prometheus.Histogram
}

// NewSwitchMetrics returns metrics that call status and fill at each scrape. fill is nil unless acceleration is
// configured, and the fast path's metrics are then absent, so that an alert on them spares nodes that do without.
func NewSwitchMetrics(status func() SwitchStatus, fill func() []MapFill) *SwitchMetrics {
	m := &SwitchMetrics{loopMetrics: newLoopMetrics()}
	m.wiring = m.histogram("shunt_port_wiring_duration_seconds", "Time from a port's appearance in OVSDB until it is up.")

	readStatus := patiently(status)
	m.registry.MustRegister(&reader{[]reading{
		sourceConnected, inSync, ovsConnected, limitedZones, portsByState, acceleratedPorts, serviceUp, servicePorts, servicePackets,
		allDrops, portDrops, logRecords,
		fastPathEnabled, fastPathHits, fastPathBytes, fastPathMisses, fastPathLeases, fastPathFull,
		openingEnabled, opened, tableFull, disagreements,
	}, func(s scrape) {
		status, ok := readStatus()
		if !ok {
			return
		}
		s.putStatus(status.Status)
		s.put(ovsConnected, oneIf(status.OVS.OVSDBServer), "ovsdb-server")
		s.put(ovsConnected, oneIf(status.OVS.VSwitchd), "ovs-vswitchd")
		s.put(limitedZones, float64(len(status.LimitedZones)))
		s.putPorts(status.Ports)
		s.putDrops(status)
		s.putNetworkLog(status.NetworkLog)
		s.putServices(status.Services)
		if fill != nil {
			s.putFastPath(status.FastPath)
		}
	}})
	if fill != nil {
		readFill := patiently(fill)
		m.registry.MustRegister(&reader{[]reading{mapEntries, mapCapacity}, func(s scrape) {
			fills, _ := readFill()
			for _, f := range fills {
				s.put(mapEntries, float64(f.Entries), f.Map)
				s.put(mapCapacity, float64(f.Capacity), f.Map)
			}
		}})
	}
	return m
}

// PortWired records how long a port took from its plug until it was up.
func (m *SwitchMetrics) PortWired(took time.Duration) { m.wiring.Observe(took.Seconds()) }

func (s scrape) putPorts(ports []Port) {
	counts, accelerated := map[PortState]float64{}, 0.0
	for _, port := range ports {
		counts[port.State]++
		accelerated += oneIf(port.Accelerated)
	}
	for _, state := range portStates {
		s.put(portsByState, counts[state], string(state))
	}
	s.put(acceleratedPorts, accelerated)
}

func (s scrape) putDrops(status SwitchStatus) {
	for _, reason := range model.DropReasons {
		s.put(allDrops, float64(status.Drops[reason]), string(reason))
	}
	for _, port := range status.Ports {
		for reason, count := range port.Drops {
			s.put(portDrops, float64(count), string(port.ID), string(reason))
		}
	}
}

func (s scrape) putServices(services []Service) {
	for _, service := range services {
		s.put(serviceUp, oneIf(service.Error == ""), service.Name)
		s.put(servicePorts, float64(service.Ports), service.Name)
		for outcome, count := range service.Packets {
			s.put(servicePackets, float64(count), service.Name, string(outcome))
		}
	}
}

func (s scrape) putFastPath(fast FastPath) {
	s.put(fastPathEnabled, oneIf(fast.Enabled))
	// The counters could not be read. A zero would pass for a reset, and their return for a burst of traffic.
	if len(fast.MissReasons) == 0 {
		return
	}
	s.put(fastPathHits, float64(fast.Hits))
	s.put(fastPathBytes, float64(fast.Bytes))
	s.put(fastPathLeases, float64(fast.Leases))
	s.put(fastPathFull, float64(fast.CacheFull))
	s.put(openingEnabled, oneIf(fast.Opening.Enabled))
	s.put(opened, float64(fast.Opening.Opened))
	s.put(tableFull, float64(fast.Opening.TableFull))
	s.put(disagreements, float64(fast.Opening.Disagreements))
	for reason, count := range fast.MissReasons {
		s.put(fastPathMisses, float64(count), reason)
	}
}

func (s scrape) putNetworkLog(log *NetworkLog) {
	if log != nil {
		s.put(logRecords, float64(log.Written), "written")
		s.put(logRecords, float64(log.LeftOut), "left_out")
	}
}
