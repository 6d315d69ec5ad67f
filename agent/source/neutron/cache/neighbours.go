package cache

import (
	"cmp"
	"encoding/json"
	"iter"
	"log/slog"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Neighbour is a port as the distributed routers on its subnets see it. One that they ignore is in no subnet.
type Neighbour struct {
	Subnets []string
	MAC     model.MAC
	AdminUp bool
	IPs     []netip.Addr
	Pairs   []model.AddressPair
}

// Neighbours is a cache of nothing but the cloud's ports as neighbours.
type Neighbours struct {
	*Cache
	table *Table[Neighbour]
}

// subnetPortsQuery is asked with get_ports_by_subnet, which costs the server a fraction of what a pull does.
var subnetPortsQuery = new(Kind)

// NewNeighbours returns an empty cache.
func NewNeighbours(log *slog.Logger) Neighbours {
	c := newCache(log)
	return Neighbours{c, newTable(c, descriptor[Neighbour]{
		resource: rpc.Port, decode: decodeNeighbour,
		listedBy: func(n *Neighbour) []Query { return queriesFor(subnetPortsQuery, n.Subnets) },
		unlisted: func(n *Neighbour, q Query) *Neighbour {
			former := *n
			former.Subnets = without(n.Subnets, q.ID)
			return &former
		},
	})}
}

// Get returns the zero value for a port that is unknown or gone.
func (c Neighbours) Get(id string) Neighbour { return *cmp.Or(c.table.Get(id), new(Neighbour)) }

// In returns the ports of a subnet.
func (c Neighbours) In(subnet string) iter.Seq[*Neighbour] {
	return maps.Values(c.table.In(subnetPortsQuery.For(subnet)))
}

// Listed takes the answer to get_ports_by_subnet, asked at asOf. It has no revisions, so it only yields to later news.
func (c Neighbours) Listed(subnet string, ports []SubnetPort, asOf Moment) {
	returned := map[string]bool{}
	for _, p := range ports {
		n, err := p.neighbour()
		if err != nil {
			c.log.Warn("ignoring an address of a port", "subnet", subnet, "error", err)
		}
		returned[p.ID] = true
		c.table.put(p.ID, c.table.Revision(p.ID), n, asOf)
	}
	c.table.prune(subnetPortsQuery.For(subnet), returned, asOf)
}

// SubnetPort is an element of the reply to get_ports_by_subnet, which lists only the ports that are bound.
type SubnetPort struct {
	ID       string        `json:"id"`
	Owner    string        `json:"device_owner"`
	MAC      string        `json:"mac_address"`
	AdminUp  bool          `json:"admin_state_up"`
	FixedIPs []wireAddress `json:"fixed_ips"`
	Pairs    []wireAddress `json:"allowed_address_pairs"`
}

// ignoredOwners have addresses that are another router's, or that some other port answers for.
var ignoredOwners = []string{
	model.OwnerRouterInterface, model.OwnerHAInterface, model.OwnerDistributedInterface,
	"neutron:LOADBALANCER", "neutron:LOADBALANCERV2",
}

// neighbour returns the address pairs that it could read, even with an error.
func (p SubnetPort) neighbour() (_ *Neighbour, err error) {
	if slices.Contains(ignoredOwners, p.Owner) {
		return new(Neighbour), nil
	}
	n := &Neighbour{AdminUp: p.AdminUp}
	if n.MAC, err = rpc.ParseMAC(p.MAC); err != nil {
		return nil, err
	}
	if n.IPs, n.Subnets, err = decodeFixedIPs(p.FixedIPs); err != nil {
		return nil, err
	}
	n.Pairs, err = decodePairs(p.Pairs)
	return n, err
}

// decodeNeighbour counts a port as bound while the server binds it anew, which it does to ports that are in use.
func decodeNeighbour(o rpc.Object) (*Neighbour, error) {
	var w wirePort
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(unwrap(w.Bindings), func(b wireBinding) bool {
		return b.Status == "ACTIVE" && b.VIFType != "binding_failed" && (b.VIFType != "unbound" || b.Host != "")
	}) {
		return new(Neighbour), nil
	}
	return SubnetPort{o.ID, w.Owner, w.MAC, w.AdminUp != nil && *w.AdminUp, unwrap(w.FixedIPs), unwrap(w.Pairs)}.neighbour()
}
