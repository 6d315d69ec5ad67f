package metadatapath

import (
	"encoding/binary"
	"hash/fnv"
	"maps"
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/flows"
)

// The keys of a port's other_config under which the stock agent records its alias.
const addressKey, macKey = "provider_ip", "provider_mac"

// quarantine is how long an address rests between two ports. Until then, flows or a proxy that is being replaced may
// still take it for the first one's.
const quarantine = 2 * drainTime

// aliases gives out the addresses of the range, apart from its first two and its last.
type aliases struct {
	settings *model.MetadataPathSettings
	// holders has the addresses that are in use, or resting.
	holders map[netip.Addr]holder
}

type holder struct {
	port model.PortID
	// free is when another port may have the address. It is zero while the address is in use.
	free time.Time
}

func newAliases(settings *model.MetadataPathSettings) aliases {
	return aliases{settings, map[netip.Addr]holder{}}
}

func (a aliases) release(alias flows.Alias, now time.Time) {
	maps.DeleteFunc(a.holders, func(_ netip.Addr, h holder) bool { return h.gone(now) })
	a.holders[alias.Address] = holder{a.holders[alias.Address].port, now.Add(quarantine)}
}

func (h holder) gone(now time.Time) bool { return !h.free.IsZero() && !now.Before(h.free) }

// take reports whether the port has got the address.
func (a aliases) take(id model.PortID, address netip.Addr, now time.Time) bool {
	h, held := a.holders[address]
	if held && h.port != id && !h.gone(now) || address.Compare(a.settings.Proxy().Addr()) <= 0 || !a.settings.Range.Contains(address.Next()) {
		return false
	}
	a.holders[address] = holder{port: id}
	return true
}

// adopt takes the alias that a port's other_config records, if that is free.
func (a aliases) adopt(id model.PortID, config map[string]string, now time.Time) (_ flows.Alias, found bool) {
	address, err := netip.ParseAddr(config[addressKey])
	if err != nil || !a.take(id, address, now) {
		return flows.Alias{}, false
	}
	mac, err := model.ParseMAC(config[macKey])
	if err != nil || mac.IsMulticast() {
		mac = a.macOf(address)
	}
	return flows.Alias{MAC: mac, Address: address}, true
}

// allocate starts at a hash of the port's ID, so that a dry run shows the alias that the agent will give.
func (a aliases) allocate(id model.PortID, now time.Time) (_ flows.Alias, found bool) {
	hash := fnv.New32a()
	hash.Write([]byte(id))
	first := binary.BigEndian.Uint32(a.settings.Range.Addr().AsSlice())
	size := uint32(1) << (32 - a.settings.Range.Bits())
	for i := range size {
		address := netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, first+(hash.Sum32()+i)%size)))
		if a.take(id, address, now) {
			return flows.Alias{MAC: a.macOf(address), Address: address}, true
		}
	}
	return flows.Alias{}, false
}

// macOf need not be unique, since no flow goes by it.
func (a aliases) macOf(address netip.Addr) model.MAC {
	mac := a.settings.BaseMAC
	copy(mac[4:], address.AsSlice()[2:])
	return mac
}
