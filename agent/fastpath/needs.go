package fastpath

import (
	"shunt/loader"
	"shunt/maps"
)

func (s *Switch) updateNeeds() error {
	devices, metered := s.needs()
	s.written.hooks.setOthers(devices)
	return s.written.maps.SetMetersReceived(metered)
}

// needs returns the devices besides ports that are to have hooks, and whether any accelerated port has a meter on what it
// receives. A NIC or a tunnel device gains from hooks only while a network that it carries has an accelerated port.
func (s *Switch) needs() (devices map[maps.Ifindex]loader.Role, metered bool) {
	w := s.written
	devices = map[maps.Ifindex]loader.Role{}
	for id, n := range w.networks {
		gains := false
		for _, port := range n.ports {
			gains = gains || port.gains
			metered = metered || port.gains && port.Limits.MetersReceived()
		}
		if segments := s.networks[id].Segments; gains && len(segments) == 1 {
			for _, device := range w.node.devicesOf(carrierOf(segments[0])) {
				devices[device] = w.node.devices[device]
			}
		}
	}
	return devices, metered
}

// devicesOf returns the devices that a carrier's packets come in by.
func (n *node) devicesOf(of carrier) []maps.Ifindex {
	nics := n.exits[of].nics
	if device := n.uplink.Devices[maps.EncapsulationOf(of.tunnels)]; device != 0 {
		return append([]maps.Ifindex{device}, nics...)
	}
	return nics
}
