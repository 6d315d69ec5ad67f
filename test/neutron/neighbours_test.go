//go:build e2e

package neutron

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab/labtest"
)

// awaitNeighbours waits until the permanent entries of a router's namespace, in 10.1.0.64/26, are exactly those given.
func (s site) awaitNeighbours(n *node, router string, want ...string) {
	s.Helper()
	s.AwaitThat(fmt.Sprint("the neighbours are ", want), func() error {
		text, err := n.Run(s.Context(), "ip", "-n", "qrouter-"+router, "neighbour", "show", "nud", "permanent", "to", "10.1.0.64/26")
		var got []string
		for line := range strings.Lines(text) {
			words := strings.Fields(line)
			got = append(got, words[0]+" "+words[slices.Index(words, "lladdr")+1])
		}
		slices.Sort(got)
		return errors.Join(err, labtest.Equal(fmt.Sprint(got), fmt.Sprint(want)))
	})
}

// addNeighbour makes a port with an address from 10.1.0.64/26, which is how the tests tell it from the router's own.
func (s site) addNeighbour(n *node, network *network, ip string, pairs ...ports.AddressPair) *ports.Port {
	s.Helper()
	return s.createPort(n, network, ports.CreateOpts{FixedIPs: []ports.IP{{IPAddress: ip}}, AllowedAddressPairs: pairs})
}

func TestNeighboursOfADistributedRouterFollowTheirPorts(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withDVR("dvr_snat"), shuntL2.unaccelerated(), shuntL3.unaccelerated())
	network := s.addNetwork(false, "10.1.0.0/24")
	var reply struct{ Router struct{ ID string } }
	s.request(http.MethodPost, "routers", fields{"router": fields{"distributed": true}}, &reply)
	router := reply.Router.ID
	s.request(http.MethodPut, "routers/"+router+"/add_router_interface", fields{"subnet_id": network.subnets[0]}, nil)
	stays := s.addNeighbour(n, network, "10.1.0.70")
	s.awaitNeighbours(n, router, "10.1.0.70 "+stays.MACAddress)

	const pairMAC = "02:00:00:00:00:99"
	goes := s.addNeighbour(n, network, "10.1.0.71", ports.AddressPair{IPAddress: "10.1.0.99", MACAddress: pairMAC})
	s.awaitNeighbours(n, router, "10.1.0.70 "+stays.MACAddress, "10.1.0.71 "+goes.MACAddress, "10.1.0.99 "+pairMAC)
	s.Must(ports.Delete(s.Context(), s.api, goes.ID).ExtractErr())
	s.awaitNeighbours(n, router, "10.1.0.70 "+stays.MACAddress)
	s.updatePort(&vm{id: stays.ID}, ports.UpdateOpts{FixedIPs: []ports.IP{{IPAddress: "10.1.0.72"}}})
	s.awaitNeighbours(n, router, "10.1.0.72 "+stays.MACAddress)
}
