package maps

import (
	"net/netip"
	"time"

	"shunt/bpf"
)

// Counters says what became of the packets that the input hooks saw.
type Counters struct {
	Hits, Misses uint64
	// MissReasons has every reason, also those that count zero.
	MissReasons map[string]uint64
	// Leases counts confirmed packets that earned their flow a lease, and CacheFull those that found no room.
	Leases, CacheFull uint64
}

// DecodeCounters adds up the counters of all CPUs.
func DecodeCounters(perCPU []bpf.ShuntCounters) Counters {
	sum := Counters{MissReasons: map[string]uint64{}}
	for _, cpu := range perCPU {
		sum.Hits += cpu.Hits
		sum.Leases += cpu.Leases
		sum.CacheFull += cpu.CacheFull
		for reason, count := range missReasons(&cpu.Misses) {
			sum.MissReasons[reason] += count
			sum.Misses += count
		}
	}
	return sum
}

func missReasons(m *bpf.ShuntMisses) map[string]uint64 {
	return map[string]uint64{
		"switched_off":        m.SwitchedOff,
		"not_ipv4":            m.NotIpv4,
		"multicast":           m.Multicast,
		"vlan_tag":            m.VlanTag,
		"malformed":           m.Malformed,
		"ip_options":          m.IpOptions,
		"fragment":            m.Fragment,
		"protocol":            m.Protocol,
		"service_port":        m.ServicePort,
		"tcp_control":         m.TcpControl,
		"tunnel_header":       m.TunnelHeader,
		"oversize":            m.Oversize,
		"ttl":                 m.Ttl,
		"no_headroom":         m.NoHeadroom,
		"agent_silent":        m.AgentSilent,
		"conntrack_settings":  m.ConntrackSettings,
		"unknown_input":       m.UnknownInput,
		"suspended":           m.Suspended,
		"foreign_source":      m.ForeignSource,
		"unknown_destination": m.UnknownDestination,
		"slow_destination":    m.SlowDestination,
		"no_route":            m.NoRoute,
		"contested":           m.Contested,
		"unconfirmed":         m.Unconfirmed,
		"renewal":             m.Renewal,
	}
}

// Reset is an accelerated TCP connection that one of its ends has reset.
type Reset struct {
	// Time is read from CLOCK_MONOTONIC.
	Time time.Duration
	// In is the RST as it entered the node and Out as it left. They are equal unless it crossed a router.
	In, Out Passage
	// Router is zero if it crossed none.
	Router Slot
}

// Passage is a TCP segment on one network.
type Passage struct {
	Network             NetworkKey
	Source, Destination netip.AddrPort
}

// DecodeReset reads an entry of the map "resets".
func DecodeReset(key bpf.ShuntFlowKey, value bpf.ShuntReset) Reset {
	in, out := key.Tuple, value.Output
	return Reset{
		Time:   time.Duration(value.Time),
		In:     Passage{NetworkKey(value.InputNetwork), endpoint(in.Source, in.SourcePort), endpoint(in.Destination, in.DestinationPort)},
		Out:    Passage{NetworkKey(value.OutputNetwork), endpoint(out.Source, out.SourcePort), endpoint(out.Destination, out.DestinationPort)},
		Router: Slot(value.RouterSlot),
	}
}

func endpoint(address [4]byte, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4(address), port)
}
