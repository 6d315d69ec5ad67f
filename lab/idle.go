package lab

import (
	"errors"
	"strconv"
)

// IdleGuests is one namespace with the far ends of many ports. They have no addresses and send nothing, and are for
// measuring agents with more ports than there could be VMs.
type IdleGuests struct {
	ns   *Namespace
	node *Node
}

// NewIdleGuests returns guests that have no ports yet.
func (n *Node) NewIdleGuests() (*IdleGuests, error) {
	ns, err := n.NewNamespace("idle guests")
	if err != nil {
		return nil, err
	}
	return &IdleGuests{ns, n}, ns.Sysctl("net/ipv6/conf/default/disable_ipv6", "1")
}

// Prepare makes a veth for the Port and MAC of each spec. It returns the command that plugs them all into the
// integration bridge, so that the caller can time that alone.
func (g *IdleGuests) Prepare(specs ...VMSpec) (plug []string, err error) {
	plug = []string{"ovs-vsctl"}
	for _, spec := range specs {
		device := spec.deviceName("tap")
		ends := cable{{g.node.Namespace, device}, {g.ns, device}}
		if err := ends.addVeth(tenantMTU, g.node.Datapath); err != nil {
			return nil, err
		}
		if err := errors.Join(g.node.silence(device), g.node.SetLinkUp(device), g.ns.SetLinkUp(device)); err != nil {
			return nil, err
		}
		plug = append(plug, "--", "add-port", IntegrationBridge, device,
			"--", "set", "Interface", device, "external_ids:iface-id="+strconv.Quote(string(spec.Port)),
			"external_ids:iface-status=active", "external_ids:attached-mac="+strconv.Quote(spec.MAC.String()))
	}
	return plug, nil
}
