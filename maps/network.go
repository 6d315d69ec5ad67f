// Package maps compiles desired state into the entries of the fast path's maps, and decodes entries for people.
package maps

import (
	"crypto/sha256"
	"encoding/binary"
	"math"
	"net"

	"shunt/agent/model"
	"shunt/bpf"
)

// Ifindex is the kernel's number for a network device.
type Ifindex uint32

// Slot is the place of a port's, a segment's or a router's generation.
type Slot uint32

// NetworkKey stands for a network in the maps. Both agents derive it from the network's id, so they need not talk.
type NetworkKey uint64

// KeyOf returns the key of a network. It has 53 bits, which JSON tools that read bpftool's output keep intact.
func KeyOf(id model.NetworkID) NetworkKey {
	sum := sha256.Sum256([]byte(id))
	return NetworkKey(binary.BigEndian.Uint64(sum[:]) >> 11)
}

// Attachment is a way in and out of a network that has the fast path's hooks.
type Attachment struct {
	// Ifindex is zero for tunnels. VLAN is the tag of a trunk's subport.
	Ifindex Ifindex
	VLAN    model.SegmentID
	Slot    Slot
	// MTU is the largest IP packet of the network that fits through.
	MTU int
}

// Network is the part of one network that is on this node.
type Network struct {
	ID      model.NetworkID
	Segment model.Segment
	// Zone is zero unless connections open on the network.
	Zone model.Zone
	// Hybrid says that the firewall does not track connections in that zone, but in one for each port.
	Hybrid bool
	// Exit leads to other nodes. It is nil if traffic to and from them stays on OVS.
	Exit *Attachment
	// OtherLegs are the further NICs of an exit that is a bond. Hashed says that it chooses one for each connection.
	OtherLegs []Ifindex
	Hashed    bool
	Ports     []Port
	Remotes   []model.RemotePort
}

// Port is a wired port.
type Port struct {
	*model.Port
	// Filtered says that OVS checks the port's source addresses.
	Filtered bool
	// Zone is where the firewall tracks the port's connections, or zero. Userspace says that this is in the userspace
	// datapath's own conntrack.
	Zone      model.Zone
	Userspace bool
	// HasPaths says that nothing but its rules sets some of the packets between two MACs apart from others. Policy is
	// the id of those rules, or zero if the maps lack them.
	HasPaths bool
	Policy   uint32
	Limits   Limits
	// Device is nil if the port has no hooks.
	Device *Attachment
	// Transit lets flows bypass the port together with the router behind it.
	Transit bool
}

// NetworkEntries is what one network adds to the maps.
type NetworkEntries struct {
	Devices  map[bpf.ShuntAttachmentKey]bpf.ShuntDevice
	Sources  map[bpf.ShuntSourceKey]bool
	Budgets  map[bpf.ShuntAttachmentKey]bpf.ShuntBudgets
	Segments map[bpf.ShuntAttachmentKey]bpf.ShuntAttachment
	MACs     map[bpf.ShuntMacKey]bpf.ShuntOwner
	Zones    PortZones
}

// CompileNetwork returns a network's entries.
func CompileNetwork(network Network) NetworkEntries {
	key := KeyOf(network.ID)
	entries := NetworkEntries{
		Devices:  map[bpf.ShuntAttachmentKey]bpf.ShuntDevice{},
		Sources:  map[bpf.ShuntSourceKey]bool{},
		Budgets:  map[bpf.ShuntAttachmentKey]bpf.ShuntBudgets{},
		Segments: map[bpf.ShuntAttachmentKey]bpf.ShuntAttachment{},
		MACs:     map[bpf.ShuntMacKey]bpf.ShuntOwner{},
		Zones:    CompilePortZones(network),
	}
	if exit := network.Exit; exit != nil {
		for _, nic := range append([]Ifindex{exit.Ifindex}, network.OtherLegs...) {
			place := Place{Ifindex: nic, Segment: network.Segment.ID}
			if network.Segment.Type.Tunnelled() {
				place.Tunnel = network.Segment.Type
			}
			entries.Segments[place.key()] = exit.entry(key, network.Zone, !network.Hashed)
		}
	}

	gateways := gatewaysOf(network.Ports)
	for _, port := range network.Ports {
		if port.Device != nil {
			entries.addDevice(port, key, network.Zone)
		}
		for mac := range port.macs() {
			owner := port.owner(gateways)
			// Ports that share a MAC, as VRRP routers do, leave it to OVS to know which of them has it.
			if _, shared := entries.MACs[macKey(key, mac)]; shared {
				owner = bpf.ShuntOwner{Kind: bpf.ShuntOwnerKindOWNER_SLOW}
			}
			entries.MACs[macKey(key, mac)] = owner
		}
	}
	for _, remote := range network.Remotes {
		// During a migration a port is both here and there. OVS prefers the local one.
		if _, local := entries.MACs[macKey(key, remote.MAC)]; !local {
			entries.MACs[macKey(key, remote.MAC)] = bpf.ShuntOwner{Kind: bpf.ShuntOwnerKindOWNER_PEER, Peer: AddressOf(remote.Peer)}
		}
	}
	return entries
}

func macKey(network NetworkKey, mac model.MAC) bpf.ShuntMacKey {
	return bpf.ShuntMacKey{Network: uint64(network), Mac: mac}
}

func (a *Attachment) key() bpf.ShuntAttachmentKey {
	return Place{Ifindex: a.Ifindex, Segment: a.VLAN}.key()
}

func (a *Attachment) entry(network NetworkKey, zone model.Zone, hasPaths bool) bpf.ShuntAttachment {
	return bpf.ShuntAttachment{
		Network: uint64(network), Slot: uint32(a.Slot), Mtu: uint16(min(a.MTU, math.MaxUint16)), Zone: uint16(zone), HasPaths: hasPaths,
	}
}

func (p Port) macs() map[model.MAC]bool {
	macs := map[model.MAC]bool{p.MAC: true}
	for _, pair := range p.AddressPairs {
		macs[pair.MAC] = true
	}
	return macs
}

func (p Port) owner(gateways gateways) bpf.ShuntOwner {
	switch {
	case p.Device != nil:
		return bpf.ShuntOwner{Kind: bpf.ShuntOwnerKindOWNER_DEVICE, Device: p.Device.key(), GatewayMacs: gateways.macsFor(p.IPs)}
	case p.Transit:
		return bpf.ShuntOwner{Kind: bpf.ShuntOwnerKindOWNER_ROUTER}
	default:
		return bpf.ShuntOwner{Kind: bpf.ShuntOwnerKindOWNER_SLOW}
	}
}

func (e NetworkEntries) addDevice(p Port, network NetworkKey, zone model.Zone) {
	device := bpf.ShuntDevice{
		Attachment: p.Device.entry(network, zone, p.HasPaths), AnySource: !p.Filtered, Marks: p.QoS.MarkDSCP, Dscp: p.QoS.DSCP,
		Policy: p.Policy, SeveralMacs: len(p.macs()) > 1,
	}
	if p.Filtered {
		device.Zone = bpf.ShuntZone{Id: uint16(p.Zone), Userspace: p.Userspace && p.Zone != 0}
		for _, source := range p.Sources() {
			e.addSource(&device, source)
		}
	}
	if p.Limits != (Limits{}) {
		e.Budgets[p.Device.key()] = p.Limits.entry()
	}
	e.Devices[p.Device.key()] = device
}

// addSource puts a port's first sources into its own entry, where they are quickest to find.
func (e NetworkEntries) addSource(device *bpf.ShuntDevice, source model.AddressPair) {
	first := source.Prefix.Masked().Addr()
	if int(device.SourceCount) < len(device.Sources) {
		entry := &device.Sources[device.SourceCount]
		entry.Address, entry.Ipv6, entry.Mac = AddressOf(first), first.Is6(), source.MAC
		copy(entry.Mask[:], net.CIDRMask(source.Prefix.Bits(), first.BitLen()))
		device.SourceCount++
		return
	}
	const bitsBeforeAddress = 160
	key := bpf.ShuntSourceKey{
		PrefixLength: uint32(bitsBeforeAddress + source.Prefix.Bits()), Slot: device.Attachment.Slot, Network: device.Attachment.Network,
		Mac: source.MAC, Address: AddressOf(first),
	}
	if first.Is6() {
		key.Ipv6 = 1
	}
	device.HasFurtherSources, e.Sources[key] = true, true
}
