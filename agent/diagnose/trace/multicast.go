package trace

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

var (
	broadcastMAC     = model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	limitedBroadcast = netip.AddrFrom4([4]byte(broadcastMAC[:]))
)

// groupMAC returns the MAC of a multicast address or of the limited broadcast.
func groupMAC(addr netip.Addr) (mac model.MAC, isGroup bool) {
	switch b := addr.As16(); {
	case !addr.IsMulticast():
		return broadcastMAC, addr == limitedBroadcast
	case addr.Is4():
		return model.MAC{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}, true
	default:
		return model.MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}, true
	}
}

func isBroadcastOf(subnet netip.Prefix, addr netip.Addr) bool {
	hosts := ^uint32(0) >> subnet.Bits()
	return addr.Is4() && subnet.Contains(addr) && hosts > 1 && binary.BigEndian.Uint32(addr.AsSlice())&hosts == hosts
}

// spread has a step for each guest that OVS gives a copy to. No router forwards one. The packet counts as delivered if
// one of them gets it.
func (t *tracer) spread(f frame, trace *ovs.Trace) {
	t.slow = "multicast and broadcast are not accelerated"
	delivered, refused := false, false
	for _, port := range t.status.Ports {
		receiver, wired := t.wired(port.ID)
		if !wired || receiver.BelongsToRouter() || !slices.ContainsFunc(t.outlets(port.Device), trace.Reaches) || port.Network != f.network.ID {
			continue
		}
		f.to.port = port
		t.deliver(f, trace)
		delivered, refused = delivered || t.Verdict == Delivered, refused || t.Verdict == Dropped
		t.Verdict = ""
	}
	f.to = neighbour{mac: f.to.mac}
	switch t.leave(f, trace); {
	case delivered:
		t.Verdict = Delivered
	case t.Verdict != "":
	case refused:
		t.Verdict = Dropped
	default:
		t.strand(f, trace)
	}
}
