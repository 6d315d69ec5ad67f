package netdev

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"

	"shunt/agent/model"
)

// PolicingFilter returns a u32 filter that polices the packets which match key. The zero key matches all. Packets within
// the limit go on to the next filter.
func PolicingFilter(place netlink.FilterAttrs, key netlink.TcU32Key, policer model.Policer) *netlink.U32 {
	police := netlink.NewPoliceAction()
	// This MTU admits the largest packet that segmentation offload makes.
	police.Rate, police.Burst, police.Mtu = policer.BytesPerSecond, policer.BurstBytes, 64<<10
	police.ExceedAction, police.NotExceedAction = netlink.TC_POLICE_SHOT, netlink.TC_POLICE_UNSPEC
	return &netlink.U32{
		FilterAttrs: place, ClassId: netlink.MakeHandle(0, 1), Actions: []netlink.Action{police},
		Sel: &netlink.TcU32Sel{Flags: nl.TC_U32_TERMINAL, Keys: []netlink.TcU32Key{key}},
	}
}

// Policing describes a u32 filter that has one key and a policer.
type Policing struct {
	model.Policer
	// Address is what the key matches, at Offset in the IP header.
	Address netip.Addr
	Offset  int32
	// Continues says that packets within the limit go on to the next filter.
	Continues bool
}

// PolicingOf reports whether a filter is of that kind.
func PolicingOf(filter netlink.Filter) (Policing, bool) {
	u32, ok := filter.(*netlink.U32)
	if !ok || u32.Sel == nil || len(u32.Sel.Keys) != 1 {
		return Policing{}, false
	}
	police, key := u32.Police, u32.Sel.Keys[0]
	if police == nil && len(u32.Actions) == 1 {
		police, _ = u32.Actions[0].(*netlink.PoliceAction)
	}
	if police == nil {
		return Policing{}, false
	}
	return Policing{
		Policer: model.Policer{BytesPerSecond: police.Rate, BurstBytes: police.Burst},
		Address: Addr(binary.BigEndian.AppendUint32(nil, key.Val)), Offset: key.Off,
		Continues: police.NotExceedAction == netlink.TC_POLICE_UNSPEC,
	}, true
}

// Is reports whether PolicingFilter could have made the filter from want. It allows for the burst's rounding: the kernel
// keeps it as a time, and gives it back in whole microseconds.
func (p Policing) Is(want model.Policer) bool {
	slack := 2*int64(want.BytesPerSecond)/1e6 + 2
	difference := int64(p.BurstBytes) - int64(want.BurstBytes)
	return p.Continues && p.BytesPerSecond == want.BytesPerSecond && max(difference, -difference) <= slack
}

// OwnProgram is the name of the fast path's filters, some of which share a qdisc with policers.
const OwnProgram = "shunt"

// IsOwnProgram reports whether a filter is one of those.
func IsOwnProgram(filter netlink.Filter) bool {
	program, ok := filter.(*netlink.BpfFilter)
	return ok && strings.HasPrefix(program.Name, OwnProgram)
}
