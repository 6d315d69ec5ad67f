package l2

import (
	"context"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// localIPEndpoints take a push only for a sign that a port's associations have to be pulled again. Those have no
// revisions, and one that is made anew has the id of the one that was deleted.
func (s *Source) localIPEndpoints() []oslo.Endpoint {
	type push struct {
		Associations []rpc.Versioned[struct {
			Port string `json:"fixed_port_id"`
		}] `json:"resource_list"`
	}
	return rpc.PushEndpoints(rpc.LocalIPAssociation, s.node.Host, func(ctx context.Context, p push) error {
		s.post(ctx, func() {
			for _, association := range p.Associations {
				s.view.refetch(cache.LocalIPQuery.For(association.Data.Port), rpc.RequestID(ctx))
			}
		})
		return nil
	})
}

// addLocalIPs leaves out an association whose address the port has given up, which the server keeps.
func (c *composition) addLocalIPs() {
	q := cache.LocalIPQuery.For(string(c.port.ID))
	if !c.has(q) {
		c.port.LocalIPs = c.former.LocalIPs
		return
	}
	for _, l := range c.cache.LocalIPs.In(q) {
		if slices.Contains(c.port.IPs, l.FixedIP) {
			c.port.LocalIPs = append(c.port.LocalIPs, l.LocalIP)
		}
	}
	slices.SortFunc(c.port.LocalIPs, model.LocalIP.Compare)
}
