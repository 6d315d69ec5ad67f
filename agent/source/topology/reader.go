package topology

import (
	"slices"

	"shunt/agent/model"
)

// SwitchUpdate returns all that a SwitchSource would first tell the node, with these ports plugged.
func (f *File) SwitchUpdate(node model.SwitchSettings, plugged []model.PortID) model.SwitchUpdate {
	state := f.switchState(node)
	update := state.since(switchState{})
	for _, id := range plugged {
		update.Ports[id] = state.ports[id]
	}
	return update
}

// RoutersOn returns the routers of the node called host.
func (f *File) RoutersOn(host string) []*model.Router {
	var routers []*model.Router
	for i, nodes := range f.routerNodes() {
		if slices.Contains(nodes, host) {
			routers = append(routers, f.DesiredOn(&f.Routers[i], host))
		}
	}
	return routers
}
