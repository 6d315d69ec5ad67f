package l2

import (
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// composition is a port being put together with the objects that it refers to, other than its security groups.
// Where one of them has not been pulled yet, a port that is in force keeps what it had, so that a change to the rest
// of it is not held up.
type composition struct {
	*walk
	source *cache.Port
	// former is what the agent has, or the zero port.
	former model.Port

	port model.Port
	// parts are the queries that port was made from, and incomplete says that one of them is unanswered.
	parts      []cache.Query
	incomplete bool
	// unbound are the subports that the server has to be asked to bind here.
	unbound []cache.Subport
}

// compose returns nil for a port that does not belong on this node.
func (w *walk) compose(source *cache.Port, sent *model.Port) *composition {
	if source == nil || !source.Local && (!source.Rebinding || sent == nil) {
		return nil
	}
	c := &composition{walk: w, source: source, port: source.Port}
	if sent != nil {
		c.former = *sent
	}
	if !source.Local {
		c.port.Segment = c.former.Segment
	}
	if !w.firewall {
		c.port.Groups = nil
	}
	c.addQoS()
	c.addSubnets()
	if w.trunks {
		c.addTrunk()
	}
	if w.localIPs {
		c.addLocalIPs()
	}
	if w.logs && w.firewall && c.port.Filtered() {
		c.addLogs()
	}
	if w.node.FirewallGroups != "" && c.port.BelongsToVM() {
		c.addFirewall()
	}
	if w.dhcp && c.port.BelongsToVM() {
		c.addDHCP()
	}
	if w.metadataPath && source.Device.ID != "" {
		c.addMetadataPath()
	}
	return c
}

// has makes q a part of the port, and reports whether it has been answered.
func (c *composition) has(q cache.Query) bool {
	c.parts = append(c.parts, q)
	answered := c.need(q)
	c.incomplete = c.incomplete || !answered
	return answered
}

func (c *composition) addQoS() {
	if !c.qos || c.source.Policy == "" {
		return
	}
	if !c.has(cache.PolicyQuery.For(c.source.Policy)) {
		c.port.QoS = c.former.QoS
	} else if qos := c.cache.Policies.Get(c.source.Policy); qos != nil {
		c.port.QoS = *qos
	}
	// A tunnel has no NIC of its own to queue on, so there a minimum only tells Placement where the port fits.
	if c.port.Segment.Type.Tunnelled() {
		c.port.QoS.MinKbps = 0
	}
}

func (c *composition) addSubnets() {
	if !c.source.Distributed() {
		return
	}
	complete := true
	for _, id := range c.source.SubnetIDs {
		complete = c.has(cache.SubnetQuery.For(id)) && complete
		if s := c.cache.Subnets.Get(id); s != nil {
			c.port.Subnets = append(c.port.Subnets, model.PortSubnet{Prefix: s.Prefix, Gateway: slices.Contains(c.port.IPs, s.Gateway)})
		}
	}
	if !complete {
		c.port.Subnets = c.former.Subnets
	}
}

// addTrunk needs the subports' own ports too, for their MACs and their bindings.
func (c *composition) addTrunk() {
	// While the server binds a port anew, nothing says that it is a parent.
	if !c.source.Parent && (!c.source.Rebinding || c.former.Trunk == nil) {
		return
	}
	parent := string(c.port.ID)
	complete := c.has(cache.TrunkQuery.For(parent))
	for id, t := range c.cache.Trunks.In(cache.TrunkQuery.For(parent)) {
		c.port.Trunk = &model.Trunk{ID: model.TrunkID(id)}
		for _, s := range t.Subports {
			complete = c.has(cache.PortQuery.For(string(s.Port))) && complete
			p := c.cache.Ports.Get(string(s.Port))
			if p == nil {
				continue
			}
			c.port.Trunk.Subports = append(c.port.Trunk.Subports, model.Subport{Port: s.Port, MAC: p.MAC, VLAN: s.VLAN})
			if c.source.BindsSubports && (p.Host != c.host || !p.Local) {
				c.unbound = append(c.unbound, s)
			}
		}
	}
	if !complete {
		c.port.Trunk, c.unbound = c.former.Trunk, nil
	}
}
