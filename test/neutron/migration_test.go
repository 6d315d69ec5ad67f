//go:build e2e

package neutron

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

func (s site) awaitPortState(n *node, id string, want admin.PortState) {
	s.Helper()
	s.AwaitThat(fmt.Sprintf("port %s is %s on %s", id, want, n.Name), func() error {
		for _, port := range labtest.Value(n.SwitchStatus(s.Context()))(s).Ports {
			if port.ID == model.PortID(id) {
				return labtest.Equal(port.State, want)
			}
		}
		return errors.New("the agent does not list it")
	})
}

// testLiveMigration makes Nova's calls, in Nova's order. The VM has a peer on a stock node, and one beside it.
func (c trio) testLiveMigration() {
	network := c.addNetwork(false, "10.1.0.0/24")
	port := c.createPort(c.first, network, ports.CreateOpts{SecurityGroups: &[]string{c.group}})
	source := c.plug(c.first, network, port)
	remote, neighbour := c.boot(c.stock, network, c.group), c.boot(c.first, network, c.group)
	c.awaitPortStatus(source, "ACTIVE")
	c.addSink(source.Namespace)
	c.awaitHits(c.first, c.talk(remote, source).Exchange)
	path := "ports/" + port.ID

	c.Log("the destination is wired while the VM runs on the source")
	var destination *vm
	c.withoutLoss(func() {
		c.request(http.MethodPost, path+"/bindings", fields{"binding": fields{"host": c.second.Name}}, nil)
		c.request(http.MethodPut, path, fields{"port": fields{"binding:profile": fields{"migrating_to": c.second.Name}}}, nil)
		// A paused VM has no address, and sends nothing.
		destination = c.plug(c.second, network, port, func(spec *lab.VMSpec) { spec.Addresses, spec.Gateways = nil, nil })
		c.awaitPortState(c.second, port.ID, admin.PortUp)
		c.awaitPortStatus(source, "ACTIVE")
	}, c.openFlow(remote.Namespace, source.ip), c.openFlow(neighbour.Namespace, source.ip))

	c.Log("the VM resumes, and its binding is activated")
	c.Must(source.Netlink.LinkSetDown(labtest.Value(source.Link(lab.GuestNIC))(c)))
	c.Must(destination.AddAddress(lab.GuestNIC, source.Addresses...))
	c.request(http.MethodPut, path+"/bindings/"+c.second.Name+"/activate", nil, nil)
	c.awaitPortState(c.first, port.ID, admin.PortUnbound)
	c.awaitPortStatus(destination, "ACTIVE")
	c.talk(remote, destination)
	c.talk(neighbour, destination)

	c.Log("the source is cleaned up")
	c.Must(source.Unplug(c.Context()))
	c.request(http.MethodDelete, path+"/bindings/"+c.first.Name, nil, nil)
	c.request(http.MethodPut, path, fields{"port": fields{"binding:profile": fields{}}}, nil)
	c.awaitPortStatus(destination, "ACTIVE")
	for _, peer := range []*node{c.first, c.stock} {
		c.AwaitThat(peer.Name+" sends only to the destination", func() error {
			tunnel := strings.TrimSpace(labtest.Value(peer.Run(c.Context(), "ovs-vsctl", "--bare", "--columns=ofport", "find", "Interface",
				"type=vxlan", fmt.Sprintf("options:remote_ip=%q", c.second.LocalIP)))(c))
			for flow := range strings.Lines(c.flows(peer, "br-tun")) {
				if strings.Contains(flow, "dl_dst="+port.MACAddress) && !strings.Contains(flow, "hard_timeout") {
					return labtest.Contains(flow, "output:"+tunnel+"\n")
				}
			}
			return errors.New("it has no forwarding entry for the port")
		})
	}
}
