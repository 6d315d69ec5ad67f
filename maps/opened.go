package maps

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

// State is how far an opened connection has come.
type State = bpf.ShuntState

// The states of a connection.
const (
	Closed       = bpf.ShuntStateSTATE_CLOSED
	Reset        = bpf.ShuntStateSTATE_RESET
	SynSent      = bpf.ShuntStateSTATE_SYN_SENT
	SynReceived  = bpf.ShuntStateSTATE_SYN_RECEIVED
	Established  = bpf.ShuntStateSTATE_ESTABLISHED
	HalfClosed   = bpf.ShuntStateSTATE_HALF_CLOSED
	UDPUnreplied = bpf.ShuntStateSTATE_UDP_UNREPLIED
	UDPReplied   = bpf.ShuntStateSTATE_UDP_REPLIED
	UDPStream    = bpf.ShuntStateSTATE_UDP_STREAM
)

// firstRouterZone follows the zones of networks.
const firstRouterZone = model.Zone(bpf.ShuntZoneRangeFIRST_ROUTER_ZONE)

// RouterZone returns the zone that stands for the namespace of the router in a slot.
func RouterZone(slot Slot) model.Zone { return firstRouterZone + model.Zone(slot) }

// IsRouterZone tells such a zone from a network's.
func IsRouterZone(zone model.Zone) bool { return zone >= firstRouterZone }

// Opened is a connection that the programs track themselves.
type Opened struct {
	Zone model.Zone
	// Tuple is that of the first packet. In a router's zone, it has the fixed address where a floating IP is translated.
	model.Tuple
	State State
	// HandedOver says that conntrack has the connection too, and Due that it has to be written there.
	HandedOver, Due bool
	// PickedUp says that the router's conntrack has made an entry of its own, from a packet in mid-connection.
	PickedUp bool `json:",omitempty"`
	// OutsidePort is set if the router's conntrack has chosen a translation, for SNAT or port forwarding. With the one
	// address of FloatingIPs, it is what that end is known by outside.
	OutsidePort uint16 `json:",omitempty"`
	// Unheard says that a TCP connection's SYN has had no SYN-ACK.
	Unheard bool `json:"-"`
	// Age is the time since the first packet, Idle that since the last, and Tracked what is left of conntrack's entry.
	Age, Idle, Tracked time.Duration
	// Unanswered says that data waits for its ACK, and WindowClosed that the last segment allowed no more.
	Unanswered, WindowClosed bool
	// The opener comes first in each pair. Generations are those of the ports or segments at the ends, or zero.
	Generations, Packets [2]uint32
	Bytes                [2]uint64
	// FloatingIPs takes the place of Generations in a router's zone.
	FloatingIPs [2]netip.Addr `json:",omitzero"`
}

// IsOpen reports whether a TCP connection has neither been closed by both ends nor been reset.
func (c Opened) IsOpen() bool { return c.State > Reset }

// IsBound reports whether a router's conntrack has chosen the connection's translation.
func (c Opened) IsBound() bool { return c.OutsidePort != 0 }

// Outside returns what one end is known by beyond a router's gateway, or zero if it is not translated.
func (c Opened) Outside(end int) netip.AddrPort {
	if !c.FloatingIPs[end].IsValid() {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(c.FloatingIPs[end], cmp.Or(c.OutsidePort, [2]netip.AddrPort{c.Source, c.Destination}[end].Port()))
}

// Coarse returns a time that was read from CLOCK_MONOTONIC, or a duration, in the programs' unit.
func Coarse(t time.Duration) uint32 { return uint32(t >> coarseShift) }

// DecodeOpened reads an entry of the table. now is read from CLOCK_MONOTONIC.
func DecodeOpened(status bpf.ShuntStatus, entry *bpf.ShuntConnection, now time.Duration) Opened {
	key, flags := &entry.Key, bpf.ShuntStatusFlag(status.Flags)
	c := Opened{
		Zone: model.Zone(key.Zone), State: State(status.State),
		Tuple: model.Tuple{
			Protocol:    model.Protocol(key.Protocol),
			Source:      netip.AddrPortFrom(decodeAddress(key.Source, key.Ipv6), key.SourcePort),
			Destination: netip.AddrPortFrom(decodeAddress(key.Destination, key.Ipv6), key.DestinationPort),
		},
		HandedOver: flags&bpf.ShuntStatusFlagSTATUS_HANDED_OVER != 0, Due: flags&bpf.ShuntStatusFlagSTATUS_DUE != 0,
		Age: Since(entry.OpenedAt, now), Idle: Since(status.Seen, now),
		Unanswered:   int32(entry.Sent[0]-entry.Acknowledged[1]) > 0 || int32(entry.Sent[1]-entry.Acknowledged[0]) > 0,
		WindowClosed: flags&bpf.ShuntStatusFlagSTATUS_WINDOW_CLOSED != 0,
		PickedUp:     flags&bpf.ShuntStatusFlagSTATUS_PICKED_UP != 0,
		Unheard:      entry.Sent[1] == 0 && entry.Acknowledged[0] == 0,
		Packets:      entry.Packets, Bytes: entry.Bytes,
	}
	for end, word := range entry.Generation {
		if !IsRouterZone(c.Zone) {
			c.Generations[end] = word
		} else if word != 0 {
			c.FloatingIPs[end] = netip.AddrFrom4([4]byte(binary.NativeEndian.AppendUint32(nil, word)))
		}
	}
	if flags&bpf.ShuntStatusFlagSTATUS_BOUND != 0 {
		c.OutsidePort = uint16(entry.TrackedUntil)
	} else if c.HandedOver {
		c.Tracked = time.Duration(max(0, int32(entry.TrackedUntil-Coarse(now)))) << coarseShift
	}
	return c
}

// CompileImport returns the input of the program shunt_import, for a UDP connection that conntrack has.
func CompileImport(c Opened, now time.Duration) bpf.ShuntImport {
	return bpf.ShuntImport{
		Tuple: compileTuple(c.Protocol, c.Source, c.Destination), Zone: uint32(c.Zone), TrackedUntil: Coarse(now + c.Tracked),
		Status: bpf.ShuntStatus{Seen: Coarse(now - c.Idle), State: uint8(c.State), Flags: uint8(bpf.ShuntStatusFlagSTATUS_HANDED_OVER)},
	}
}

func compileTuple(protocol model.Protocol, source, destination netip.AddrPort) bpf.ShuntTuple {
	return bpf.ShuntTuple{
		Source: AddressOf(source.Addr()), SourcePort: source.Port(),
		Destination: AddressOf(destination.Addr()), DestinationPort: destination.Port(),
		Protocol: uint8(protocol), Ipv6: source.Addr().Is6(),
	}
}
