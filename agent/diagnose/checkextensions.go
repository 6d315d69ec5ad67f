package diagnose

import (
	"fmt"

	"shunt/agent/model"
	"shunt/agent/set"
)

// services checks the extensions by which the L2 agent serves guests. It is given the ports that the source has
// answered for.
func (c *checker) services(ports map[model.PortID]*model.Port) {
	var served int
	var unserved grouped
	for _, id := range set.Sorted(ports) {
		switch port := ports[id]; {
		case port == nil || port.NetworkOwned():
		case len(port.DHCP) > 0:
			served++
		case port.BelongsToVM():
			unserved.add("no DHCP server would answer these ports, which have no address in a subnet with DHCP", string(id))
		default:
			unserved.add("no DHCP server would answer these ports, which are not an instance's own", string(id))
		}
	}
	if c.Switch.DHCP != nil {
		c.pass("dhcp", fmt.Sprintf("the agent would answer %d of the ports", served))
		for _, line := range unserved.lines() {
			c.warn("dhcp", line, "give their guests static addresses; with the extension dhcp, no request leaves the node")
		}
	}
	if forwarder := c.Switch.DNSForwarder; forwarder != nil && len(forwarder.Upstreams) > 0 {
		c.pass("dns", fmt.Sprintf("queries to %v would go to %v", forwarder.Addresses, forwarder.Upstreams))
	}
	if path := c.Switch.MetadataPath; path != nil {
		c.pass("metadata", fmt.Sprintf("a proxy at %s would pass requests on to %s", path.Proxy(), path.Nova))
		if len(path.Secret) == 0 {
			c.warn("metadata", "[metadata] metadata_proxy_shared_secret is empty", "set it to Nova's; the one in [DEFAULT] is the metadata agent's")
		}
	}
}
