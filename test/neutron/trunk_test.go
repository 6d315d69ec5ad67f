//go:build e2e

package neutron

import (
	"fmt"
	"net/http"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// plugIntoTrunk puts a VM on a trunk's bridge. With a VLAN, the bridge tags its frames as a guest's VLAN device would,
// which this kernel may lack. Without one it is the parent, plugged as os-vif does it.
func (s site) plugIntoTrunk(n *node, bridge string, network *network, port *ports.Port, vlan int) *vm {
	s.Helper()
	v := s.plug(n, network, port, func(spec *lab.VMSpec) { spec.Port = model.PortID(fmt.Sprint("vlan", vlan)) })
	argv := []string{"ovs-vsctl", "--may-exist", "add-br", bridge, "--", "set", "Bridge", bridge, "datapath_type=" + string(n.Datapath),
		"--", "add-port", bridge, v.Device}
	if vlan != 0 {
		argv = append(argv, fmt.Sprint("tag=", vlan))
	} else {
		argv = append(argv, "--", "set", "Interface", v.Device, "external_ids:iface-id="+port.ID,
			"external_ids:iface-status=active", fmt.Sprintf("external_ids:attached-mac=%q", port.MACAddress))
	}
	labtest.Value(n.Run(s.Context(), "ovs-vsctl", "del-port", v.Device))(s)
	labtest.Value(n.Run(s.Context(), argv...))(s)
	return v
}

func (c trio) testTrunk() {
	native, tagged := c.addNetwork(false, "10.1.0.0/24"), c.addNetwork(false, "10.2.0.0/24")
	nativePeer, taggedPeer := c.boot(c.stock, native, c.group), c.boot(c.stock, tagged, c.group)
	addPort := func(network *network) *ports.Port {
		return labtest.Value(ports.Create(c.Context(), c.api, ports.CreateOpts{NetworkID: network.id, SecurityGroups: &[]string{c.group}}).Extract())(c)
	}
	parentPort, firstPort, laterPort := addPort(native), addPort(tagged), addPort(tagged)
	subports := func(port *ports.Port, vlan int) []fields {
		return []fields{{"port_id": port.ID, "segmentation_type": "vlan", "segmentation_id": vlan}}
	}
	id := c.post("trunks", "trunk", fields{"port_id": parentPort.ID, "sub_ports": subports(firstPort, 11)})
	path, bridge := "trunks/"+id, lab.TrunkBridge(model.TrunkID(id))
	awaitActive := func() {
		c.AwaitThat("the trunk is ACTIVE", func() error {
			var reply struct{ Trunk struct{ Status string } }
			c.request(http.MethodGet, path, nil, &reply)
			return labtest.Equal(reply.Trunk.Status, "ACTIVE")
		})
	}

	c.Log("a VM boots on the trunk")
	c.request(http.MethodPut, "ports/"+parentPort.ID, fields{"port": fields{"binding:host_id": c.first.Name, "device_owner": "compute:nova"}}, nil)
	parent, first := c.plugIntoTrunk(c.first, bridge, native, parentPort, 0), c.plugIntoTrunk(c.first, bridge, tagged, firstPort, 11)
	awaitActive()
	c.awaitPortStatus(parent, "ACTIVE")
	c.awaitPortStatus(first, "ACTIVE")
	c.talk(parent, nativePeer)
	connection := c.talk(first, taggedPeer)

	c.Log("a subport is added")
	c.request(http.MethodPut, path+"/add_subports", fields{"sub_ports": subports(laterPort, 12)}, nil)
	later := c.plugIntoTrunk(c.first, bridge, tagged, laterPort, 12)
	c.awaitPortStatus(later, "ACTIVE")
	awaitActive()

	c.Log("the agent restarts")
	c.addSink(taggedPeer.Namespace)
	c.withoutLoss(func() { c.crash(c.first, shuntL2) }, c.openFlow(later.Namespace, taggedPeer.ip))

	c.Log("a subport is removed")
	c.request(http.MethodPut, path+"/remove_subports", fields{"sub_ports": subports(firstPort, 11)}, nil)
	c.awaitCut(first.Namespace, connection)
	awaitActive()
	c.talk(later, taggedPeer)
}
