package l2

import (
	"reflect"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// gatherNames gives the update the names of all that the agent has, if one has changed. It has the ports' networks
// pulled for theirs, but nothing waits for that.
func (w *walk) gatherNames() {
	var names model.Names
	for id, p := range w.plugged {
		port := w.cache.Ports.Get(string(id))
		if port == nil {
			continue
		}
		putName(&names.Ports, id, port.Name)
		if p.sent == nil {
			continue
		}
		q := cache.NetworkQuery.For(string(p.sent.Network))
		if w.need(q) && w.cache.Touched[q] {
			w.settle(q, false)
		}
		if network := w.cache.Networks.Get(q.ID); network != nil {
			putName(&names.Networks, p.sent.Network, network.Name)
		}
	}
	// A remote group that no local port is in is not pulled for its name, since all its rules would come with it.
	for q := range w.needed {
		if group := w.cache.Groups.Get(q.ID); group != nil {
			putName(&names.Groups, model.GroupID(q.ID), group.Name)
		} else if group := w.cache.AddressGroups.Get(q.ID); group != nil {
			putName(&names.Groups, model.GroupID(q.ID), group.Name)
		}
	}
	if !reflect.DeepEqual(names, w.names) {
		w.names, w.update.Names = names, &names
	}
}

func putName[ID comparable](names *map[ID]model.Name, id ID, name model.Name) {
	if name != "" {
		put(names, id, name)
	}
}
