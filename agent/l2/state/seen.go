package state

import (
	"cmp"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
)

// Seen is what Open vSwitch holds.
type Seen struct {
	// Interfaces has those of all bridges, by name.
	Interfaces map[string]vswitch.Interface
	Bridges    map[string]vswitch.Bridge
	System     vswitch.System
	// InheritedForwarding says that the tunnel bridge holds an earlier agent's flows to remote ports. They stay until
	// TunnelsSynced.
	InheritedForwarding bool
}

// SeeConfig takes in the rows other than interfaces and ports.
func (s *State) SeeConfig(system vswitch.System, bridges []vswitch.Bridge) {
	s.System, s.Bridges, s.changes.Config = system, map[string]vswitch.Bridge{}, true
	for _, b := range bridges {
		s.Bridges[b.Name] = b
	}
}

// SeeInterface takes in an interface that has changed. iface is zero if it has gone.
func (s *State) SeeInterface(name string, iface vswitch.Interface) {
	if p := s.Ports[s.Interfaces[name].PortID()]; p != nil {
		delete(p.interfaces, name)
		s.chooseDevice(p)
	}
	set.Store(s.Interfaces, name, iface, iface.Name != "")
	s.changes.Interfaces.Add(name)

	id := iface.PortID()
	if id != "" && iface.Bridge == s.Settings.OVS.IntegrationBridge {
		s.Ports[id] = cmp.Or(s.Ports[id], &Port{ID: id})
		s.Ports[id].interfaces.Add(name)
	}
	// An interface on another bridge counts too: that of a trunk's parent says how its VM is plugged.
	if p := s.Ports[id]; p != nil {
		s.chooseDevice(p)
	}
}

// chooseDevice picks the interface that carries a port. There are several when one was left behind, and OVS gives
// the newest the highest number.
func (s *State) chooseDevice(p *Port) {
	p.Device = vswitch.Interface{}
	for name := range p.interfaces {
		if iface := s.Interfaces[name]; iface.Supersedes(p.Device) {
			p.Device = iface
		}
	}
	s.changes.Ports.Add(p.ID)
}

// InterfacesOf returns all interfaces of the integration bridge that claim to be a port.
func (s *State) InterfacesOf(id model.PortID) (all []vswitch.Interface) {
	if p := s.Ports[id]; p != nil {
		for name := range p.interfaces {
			all = append(all, s.Interfaces[name])
		}
	}
	return all
}

// Bridged reports whether a port is plugged through a Linux bridge. A trunk's parent has its veth in the trunk's bridge.
func (s *State) Bridged(p Port) bool {
	veth := p.ID.SwitchVeth()
	return p.Device.Name == veth || p.Device.Type == "patch" && s.Interfaces[veth].PortID() == p.ID
}

// SeeAttached notes that ports have got a new device.
func (s *State) SeeAttached(ids ...model.PortID) { s.changes.Attached.Add(ids...) }

// SeeVLANs notes the local VLANs that an earlier agent's flows name.
func (s *State) SeeVLANs(vlans set.Of[model.LocalVLAN]) { s.changes.VLANs.AddAll(vlans) }

// Assume takes it that the ports of rows have been made. A dry run needs it, because flows name ports by
// their numbers. A new port gets one that is free, and OVS may pick another.
func (s *State) Assume(rows vswitch.Rows) {
	// firstReservedPort is OFPP_MAX.
	const firstReservedPort model.OFPort = 0xff00
	for _, name := range rows.RemovedPorts {
		s.SeeInterface(name, vswitch.Interface{})
	}
	for _, spec := range rows.Ports {
		iface := s.Interfaces[spec.Name]
		if iface.Bridge != spec.Bridge {
			iface = vswitch.Interface{Name: spec.Name, Bridge: spec.Bridge, OFPort: 1, Port: vswitch.Port{Name: spec.Name}}
			for _, other := range s.Interfaces {
				if other.Bridge == spec.Bridge && other.OFPort < firstReservedPort {
					iface.OFPort = max(iface.OFPort, other.OFPort+1)
				}
			}
		}
		iface.Type, iface.Options = spec.Type, spec.Options
		s.SeeInterface(spec.Name, iface)
	}
}
