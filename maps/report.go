package maps

import (
	"encoding/binary"
	"slices"

	"shunt/agent/model"
	"shunt/bpf"
)

// Audience is who wants to hear of the connections that open.
type Audience uint8

// The audiences, as in enum audience. A connection that both want is reported once, for the first.
const (
	ForLog Audience = iota
	ForWatch
	Audiences = len(bpf.ShuntInterests{}.Of)
)

// CompileInterests returns the entry that has a port's connections reported to each audience whose policy allows them, up
// to a rate. A policy of zero is none.
func CompileInterests(port model.OFPort, policies [Audiences]uint32, perSecond, burst uint32) (entry bpf.ShuntInterests) {
	for audience, policy := range policies {
		if of := &entry.Of[audience]; policy != 0 {
			of.Policy, of.Port, of.Reports = policy, uint32(port), budget(uint64(perSecond), uint64(burst))
		}
	}
	return entry
}

// DecodeReport puts the frame together as the port sends or receives it. The transport's checksum is left as it came.
func DecodeReport(r bpf.ShuntReport) model.FirstPacket {
	first := model.FirstPacket{Port: model.OFPort(r.Port), Direction: model.Ingress}
	if r.Egress {
		first.Direction = model.Egress
	}
	ether, ip := []byte{0x86, 0xdd}, r.Headers[:]
	if ip[0]>>4 == 4 {
		ether = []byte{0x08, 0x00}
		ip[8] -= r.Hops
		copy(ip[12:], r.Source[:])
		copy(ip[16:], r.Destination[:])
		setChecksum(ip[:20])
	} else {
		ip[7] -= r.Hops
	}
	first.Frame = slices.Concat(r.Macs[:], ether, ip[:min(int(r.Size), len(ip))])
	return first
}

func setChecksum(header []byte) {
	clear(header[10:12])
	var sum uint32
	for word := range slices.Chunk(header, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum+sum>>16))
}
