package loader

import (
	"cmp"
	"errors"
	"net/netip"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// Switch writes the maps that the L2 agent owns.
type Switch struct {
	*Generations
	*Rules
	fastPath *FastPath
	devices  *table[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntDevice]
	budgets  *table[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntBudgets]
	sources  *table[model.NetworkID, bpf.ShuntSourceKey, bool]
	segments *table[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntAttachment]
	macs     *table[model.NetworkID, bpf.ShuntMacKey, bpf.ShuntOwner]
	zones    *table[model.NetworkID, bpf.ShuntPortZoneKey, bpf.ShuntPortZone]
	peers    *table[model.Tunnel, bpf.ShuntPlace, bool]
	dvrMACs  *table[struct{}, bpf.ShuntDvrMacKey, bool]
}

// Reset ends every lease, gives conntrack every connection, and empties the L2 agent's maps, which may hold what an earlier agent left. All traffic
// takes OVS until the returned Switch has been filled. An earlier Switch must not be used again.
func (f *FastPath) Reset() (*Switch, error) {
	kernel := f.collection.Maps
	s := &Switch{fastPath: f}
	var errs [9]error
	s.Generations, errs[0] = newGenerations(kernel[bpf.ShuntMapGenerations], kernel[bpf.ShuntMapTallies])
	// Hints need the maps, so those stay as they are if this fails.
	connections, err := f.Connections()
	if err == nil {
		err = releaseAll(connections)
	}
	if errors.Is(err, errInRouters) { // Routers keep their hooks, and only the L3 agent may be able to help.
		err = nil
	}
	if err := errors.Join(errs[0], err); err != nil {
		return nil, err
	}
	s.Rules, errs[0] = newRules(kernel)
	s.devices, errs[1] = newTable[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntDevice](kernel, bpf.ShuntMapDevices)
	s.segments, errs[2] = newTable[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntAttachment](kernel, bpf.ShuntMapSegments)
	s.macs, errs[3] = newTable[model.NetworkID, bpf.ShuntMacKey, bpf.ShuntOwner](kernel, bpf.ShuntMapMacs)
	s.peers, errs[4] = newTable[model.Tunnel, bpf.ShuntPlace, bool](kernel, bpf.ShuntMapPeers)
	s.dvrMACs, errs[5] = newTable[struct{}, bpf.ShuntDvrMacKey, bool](kernel, bpf.ShuntMapDvrMacs)
	s.sources, errs[6] = newTable[model.NetworkID, bpf.ShuntSourceKey, bool](kernel, bpf.ShuntMapFurtherSources)
	s.budgets, errs[7] = newTable[model.NetworkID, bpf.ShuntAttachmentKey, bpf.ShuntBudgets](kernel, bpf.ShuntMapBudgets)
	s.zones, errs[8] = newTable[model.NetworkID, bpf.ShuntPortZoneKey, bpf.ShuntPortZone](kernel, bpf.ShuntMapPortZones)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return s, nil
}

// Uplink is the device that carries the tunnels. The zero Uplink is none.
type Uplink struct {
	Ifindex maps.Ifindex
	// IP and MAC are this node's on the underlay. They may belong to a bridge that the device is in.
	IP  netip.Addr
	MAC model.MAC
	// Port is VXLAN's.
	Port uint16
	// Devices has the kernel's device for each encapsulation that has one.
	Devices [bpf.ShuntEncapsulationENCAPSULATIONS]maps.Ifindex
	// Shared says that the device carries flat or VLAN networks too.
	Shared bool
}

// SetUplink names the uplink.
func (s *Switch) SetUplink(uplink Uplink) error {
	node := &s.fastPath.node
	node.Uplink, node.LocalIp, node.LocalMac = uint32(uplink.Ifindex), maps.AddressOf(uplink.IP), uplink.MAC
	node.VxlanPort, node.UplinkShared, node.UnderlayIpv6 = uplink.Port, uplink.Shared, uplink.IP.Is6()
	for encapsulation, device := range uplink.Devices {
		node.TunnelDevices[encapsulation] = uint32(device)
	}
	return s.fastPath.writeNode()
}

// SetDVRMACs says under which MACs the nodes send what they have routed. Nil is for a node without distributed
// routing. It reports whether a MAC has gone or changed, and the caller then renews the segments' slots.
func (s *Switch) SetDVRMACs(macs *model.DVRMACs) (changed bool, err error) {
	node, entries := &s.fastPath.node, map[bpf.ShuntDvrMacKey]bool{}
	old := node.DvrMac
	if node.Distributed, node.DvrMac = macs != nil, (model.MAC{}); macs != nil {
		node.DvrMac = macs.Local
		for _, mac := range macs.Remote {
			entries[bpf.ShuntDvrMacKey{Mac: mac}] = true
		}
	}
	changed, err = s.dvrMACs.set(struct{}{}, entries)
	return changed || node.DvrMac != old, cmp.Or(s.fastPath.writeNode(), err)
}

// AllowTCP says whether TCP flows may get leases.
func (s *Switch) AllowTCP(allowed bool) error {
	s.fastPath.node.TcpAllowed = allowed
	return s.fastPath.writeNode()
}

// KeepAlive lets the programs grant leases for another minute.
func (s *Switch) KeepAlive() error {
	s.fastPath.node.AliveUntil = uint64(monotonic() + silenceLimit)
	return s.fastPath.writeNode()
}

// SetNetwork replaces a network's entries. It reports whether a MAC has gone or moved, or the segment has changed.
// Leases may then point the wrong way, and the caller renews the slots concerned. After ErrNoRoom it must
// set no entries and renew them all: a network's MACs are safe to serve only together.
func (s *Switch) SetNetwork(id model.NetworkID, entries maps.NetworkEntries) (moved bool, err error) {
	macsMoved, err := s.macs.set(id, entries.MACs)
	if err != nil {
		return false, err
	}
	segmentMoved, err := s.segments.set(id, entries.Segments)
	if err == nil {
		_, err = s.sources.set(id, entries.Sources)
	}
	if err == nil {
		_, err = s.budgets.set(id, entries.Budgets)
	}
	if err == nil {
		_, err = s.zones.set(id, entries.Zones)
	}
	if err == nil {
		_, err = s.devices.set(id, entries.Devices)
	}
	return macsMoved || segmentMoved, err
}

// SetTunnel adds or removes a tunnel. Leases of a removed one run on until their segment's slot is renewed.
func (s *Switch) SetTunnel(tunnel model.Tunnel, present bool) error {
	entries := map[bpf.ShuntPlace]bool{}
	if present {
		entries[maps.CompilePlace(maps.Place{Tunnel: tunnel.Type, Peer: tunnel.Peer})] = true
	}
	_, err := s.peers.set(tunnel, entries)
	return err
}

// RenewTransit ends the leases of all routed flows.
func (s *Switch) RenewTransit() error { return s.Renew(maps.Slot(bpf.ShuntSlotSLOT_TRANSIT)) }
