package maps

import (
	"net/netip"

	"shunt/agent/model"
	"shunt/bpf"
)

// Place is where a packet enters or leaves the node: a device, or a tunnel.
type Place struct {
	Ifindex Ifindex
	// Tunnel is empty for a device.
	Tunnel model.NetworkType `json:",omitempty"`
	// Segment is a tunnel's VNI or key, or the VLAN id on a physical network's NIC or a trunk's tap.
	Segment model.SegmentID
	Peer    netip.Addr
}

const vlanIDMask = 0x0fff

// tunnelTypes is indexed by the programs' encapsulations.
var tunnelTypes = [bpf.ShuntEncapsulationENCAPSULATIONS]model.NetworkType{
	bpf.ShuntEncapsulationENCAP_VXLAN:  model.NetworkVXLAN,
	bpf.ShuntEncapsulationENCAP_GENEVE: model.NetworkGeneve,
	bpf.ShuntEncapsulationENCAP_GRE:    model.NetworkGRE,
}

// EncapsulationOf returns the programs' number for a type of tunnel, or zero for another type of network.
func EncapsulationOf(kind model.NetworkType) bpf.ShuntEncapsulation {
	for encapsulation, known := range tunnelTypes {
		if known == kind {
			return bpf.ShuntEncapsulation(encapsulation)
		}
	}
	return bpf.ShuntEncapsulationENCAP_NONE
}

// CompilePlace returns a place as the maps hold it.
func CompilePlace(p Place) bpf.ShuntPlace {
	key := p.key()
	return bpf.ShuntPlace{Ifindex: key.Ifindex, Segment: key.Id, Peer: AddressOf(p.Peer)}
}

func (p Place) key() bpf.ShuntAttachmentKey {
	if p.Tunnel != "" {
		return bpf.ShuntAttachmentKey{Ifindex: -int32(EncapsulationOf(p.Tunnel)), Id: uint32(p.Segment)}
	}
	return bpf.ShuntAttachmentKey{Ifindex: int32(p.Ifindex), Id: uint32(p.Segment)}
}

// DecodeAttachmentKey returns the place of an entry of the maps "devices" and "segments".
func DecodeAttachmentKey(key bpf.ShuntAttachmentKey) Place {
	if key.Ifindex >= 0 {
		return Place{Ifindex: Ifindex(key.Ifindex), Segment: model.SegmentID(key.Id & vlanIDMask)}
	}
	// An entry that was read while it was written may hold any number.
	return Place{Tunnel: tunnelTypes[uint32(-key.Ifindex)%uint32(len(tunnelTypes))], Segment: model.SegmentID(key.Id)}
}

func decodePlace(entry bpf.ShuntPlace) Place {
	place := DecodeAttachmentKey(bpf.ShuntAttachmentKey{Ifindex: entry.Ifindex, Id: entry.Segment})
	if place.Tunnel != "" {
		place.Peer = decodePeer(entry.Peer)
	}
	return place
}

// outputOf returns where a plan sends its packets.
func outputOf(plan *bpf.ShuntPlan) Place {
	if plan.Encapsulation == 0 {
		return decodePlace(bpf.ShuntPlace{Ifindex: int32(plan.Ifindex), Segment: uint32(plan.VlanTag)})
	}
	return decodePlace(bpf.ShuntPlace{Ifindex: -int32(plan.Encapsulation), Segment: plan.Tunnel.Vni, Peer: plan.Tunnel.Destination})
}
