//go:build e2e && soak

package neutron

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/networks"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/admin"
	"shunt/lab"
	"shunt/lab/labtest"
)

// testFirstPortsTogether has three ports, since the server sends flood entries unasked only for a node's first two.
func (c outageCloud) testFirstPortsTogether() {
	const vni = 299
	server := c.gateways[1]
	c.start(server, stockDHCP)
	c.awaitAlive(server, stockDHCP)
	network := c.createNetwork(provider.CreateOptsExt{
		CreateOptsBuilder: networks.CreateOpts{}, Segments: []provider.Segment{{NetworkType: "vxlan", SegmentationID: vni}},
	}, true, "10.3.0.0/24")
	c.Must(agents.ScheduleDHCPNetwork(c.Context(), c.api, labtest.Value(c.agentID(server, stockDHCP))(c),
		agents.ScheduleDHCPNetworkOpts{NetworkID: network.id}).ExtractErr())
	var created []*ports.Port
	for range 3 {
		created = append(created, c.createPort(c.compute, network, ports.CreateOpts{SecurityGroups: &[]string{c.group}}))
	}

	// A stopped agent finds them all at once.
	var guests []*vm
	func() {
		agent := c.compute.running[shuntL2]
		c.Must(agent.Signal(syscall.SIGSTOP))
		defer func() { c.Must(agent.Signal(syscall.SIGCONT)) }()
		for _, port := range created {
			guests = append(guests, c.plug(c.compute, network, port))
		}
	}()
	for _, n := range []*node{c.compute, server} {
		c.AwaitThat(n.Name+" floods to the other node", func() error {
			flood := labtest.Value(n.Run(c.Context(), "ovs-ofctl", "-O", "OpenFlow13", "dump-flows", "br-tun", "table=22"))(c)
			return labtest.Contains(strings.ReplaceAll(flood, "->tun_id", ""), fmt.Sprintf("%#x,output:", vni))
		})
	}
	for _, v := range guests {
		c.lease(v, network)
	}
	c.awaitHits(c.compute, c.talk(guests[0], guests[1]).Exchange)
	c.stop(server, stockDHCP)
}

// testFastFlowFollowsMigration has a VM move between the gateways while the compute node sends to it.
func (c outageCloud) testFastFlowFollowsMigration() {
	from, to, network := c.gateways[0], c.gateways[1], c.router.first
	port := c.createPort(from, network, ports.CreateOpts{SecurityGroups: &[]string{c.group}})
	source := c.plug(from, network, port)
	c.awaitPortStatus(source, "ACTIVE")
	c.addSink(source.Namespace)
	f := c.openFlow(c.guest.Namespace, source.ip)
	c.awaitHits(c.compute, f.Exchange)

	path := "ports/" + port.ID
	var destination *vm
	c.withoutLoss(func() {
		c.request(http.MethodPost, path+"/bindings", fields{"binding": fields{"host": to.Name}}, nil)
		c.request(http.MethodPut, path, fields{"port": fields{"binding:profile": fields{"migrating_to": to.Name}}}, nil)
		destination = c.plug(to, network, port, func(spec *lab.VMSpec) { spec.Addresses, spec.Gateways = nil, nil })
		c.awaitPortState(to, port.ID, admin.PortUp)
	}, f)

	// Without traffic the flow's lease would run out by itself.
	stop := c.keepSending(f)
	c.Must(source.Netlink.LinkSetDown(labtest.Value(source.Link(lab.GuestNIC))(c)))
	arrived := c.addSink(destination.Namespace)
	c.Must(destination.AddAddress(lab.GuestNIC, source.Addresses...))
	c.request(http.MethodPut, path+"/bindings/"+to.Name+"/activate", nil, nil)
	c.AwaitThat("the flow reaches the destination", func() error { return labtest.Equal(arrived.early.Load() > 0, true) })
	stop()
	c.awaitHits(to, c.talk(c.guest, destination).Exchange)

	c.Must(source.Unplug(c.Context()))
	c.request(http.MethodDelete, path+"/bindings/"+from.Name, nil, nil)
	c.request(http.MethodPut, path, fields{"port": fields{"binding:profile": fields{}}}, nil)
	c.awaitPortStatus(destination, "ACTIVE")
}
