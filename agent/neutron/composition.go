package neutron

import "shunt/agent/model"

// composition is a port being put together with the objects that it refers to, other than its security groups.
// Where one of them has not been pulled yet, a port that is in force keeps what it had, so that a change to the rest
// of it is not held up.
type composition struct {
	*walk
	source *port
	// former is what the agent has, or the zero port.
	former model.Port

	port model.Port
	// parts are the queries that port was made from, and incomplete says that one of them is unanswered.
	parts      []query
	incomplete bool
	// unbound are the subports that the server has to be asked to bind here.
	unbound []wireSubport
}

// compose returns nil for a port that does not belong on this node.
func (w *walk) compose(source *port, sent *model.Port) *composition {
	if source == nil || !source.local && (!source.rebinding || sent == nil) {
		return nil
	}
	c := &composition{walk: w, source: source, port: source.Port}
	if sent != nil {
		c.former = *sent
	}
	if !source.local {
		c.port.Segment = c.former.Segment
	}
	if !w.firewall {
		c.port.Groups = nil
	}
	c.addQoS()
	c.addSubnets()
	c.addTrunk()
	return c
}

// has makes q a part of the port, and reports whether it has been answered.
func (c *composition) has(q query) bool {
	c.parts = append(c.parts, q)
	answered := c.need(q)
	c.incomplete = c.incomplete || !answered
	return answered
}
