//go:build e2e

package neutron

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"

	"shunt/lab/labtest"
)

const withEveryTunnelType = "[agent]\ntunnel_types = vxlan,gre,geneve\n"

const withQoS = `[agent]
extensions = qos
[ovs]
resource_provider_bandwidths = br-ex:1000000:
resource_provider_inventory_defaults = allocation_ratio:1.5,reserved:10
resource_provider_packet_processing_without_direction = hypervisor:5000
resource_provider_default_hypervisor = hypervisor
`

// trio is two of Shunt's nodes and a stock one, all configured alike.
type trio struct {
	site
	first, second, stock *node
	group                string
}

func (c trio) testHeartbeat() {
	configuration := func(n *node) map[string]any {
		configuration := c.listAgents(c.Context(), agents.ListOpts{Host: n.Name})[0].Configurations
		c.Must(labtest.Equal(configuration["tunneling_ip"], any(n.LocalIP.String())))
		delete(configuration, "tunneling_ip")
		return configuration
	}
	if diff := cmp.Diff(configuration(c.stock), configuration(c.first)); diff != "" {
		c.Errorf("configurations (-stock +Shunt):\n%s", diff)
	}
}

func (c trio) testNetworkTypes() {
	for _, kind := range []string{"gre", "geneve"} {
		network := c.addProviderNetwork(provider.Segment{NetworkType: kind})
		c.talk(c.boot(c.first, network, c.group), c.boot(c.stock, network, c.group))
	}
	local := c.addProviderNetwork(provider.Segment{NetworkType: "local"})
	c.talk(c.boot(c.first, local, c.group), c.boot(c.first, local, c.group))
}

func (c trio) testChangedSegmentationID() {
	network := c.addProviderNetwork(provider.Segment{NetworkType: "vlan", PhysicalNetwork: "external", SegmentationID: 190})
	connection := c.talk(c.boot(c.first, network, c.group), c.boot(c.second, network, c.group))
	// The stock agent takes no notice of a network's admin state, so neither may Shunt.
	c.request(http.MethodPut, "networks/"+network.id, fields{"network": fields{"provider:segmentation_id": 191, "admin_state_up": false}}, nil)
	for _, n := range []*node{c.first, c.second} {
		c.AwaitThat(n.Name+" has changed the VLAN", func() error {
			flows := c.flows(n, "br-int")
			return labtest.Equal([2]bool{strings.Contains(flows, "dl_vlan=190"), strings.Contains(flows, "dl_vlan=191")}, [2]bool{false, true})
		})
	}
	c.Must(connection.Exchange())
}

// testSeveralSegments has a first segment that no node is on.
func (c trio) testSeveralSegments() {
	network := c.addProviderNetwork(
		provider.Segment{NetworkType: "vlan", PhysicalNetwork: "elsewhere", SegmentationID: 105},
		provider.Segment{NetworkType: "vlan", PhysicalNetwork: "external", SegmentationID: 192},
		provider.Segment{NetworkType: "vxlan"})
	c.talk(c.boot(c.first, network, c.group), c.boot(c.stock, network, c.group))
	c.Must(labtest.Contains(c.flows(c.first, "br-int"), "dl_vlan=192"))
}

func (s site) flows(n *node, bridge string) string {
	s.Helper()
	return labtest.Value(n.Run(s.Context(), "ovs-ofctl", "-O", "OpenFlow13", "dump-flows", bridge))(s)
}

func TestTunnelsOfEachTypeWithoutL2Population(t *testing.T) {
	s := newSite(t)
	// The first node hears of the second by a push, and the second of the first in a reply.
	first, second := s.addNodeWith(withEveryTunnelType, shuntL2), s.addNodeWith("[agent]\ntunnel_types = gre,geneve\n", shuntL2)
	group := s.addOpenGroup()
	for _, kind := range []string{"gre", "geneve"} {
		network := s.addProviderNetwork(provider.Segment{NetworkType: kind})
		s.talk(s.boot(first, network, group), s.boot(second, network, group))
	}
	types := labtest.Value(first.Run(t.Context(), "ovs-vsctl", "--bare", "--columns=type", "find", "Interface",
		fmt.Sprintf("options:remote_ip=%q", second.LocalIP)))(t)
	s.Must(labtest.Equal(strings.Join(slices.Sorted(strings.FieldsSeq(types)), " "), "geneve gre"))
}
