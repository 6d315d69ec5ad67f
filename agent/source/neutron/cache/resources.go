package cache

import (
	"log/slog"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Kind is one way of asking the server for objects: by the values of one of their fields.
type Kind struct {
	Resource rpc.Resource
	Field    string
	// Batch is how many values one pull may ask for, and Parallel how many pulls may be under way.
	Batch, Parallel int
	// Also is a condition that every such object meets besides.
	Also rpc.Filter
}

// The kinds of query.
var (
	PortQuery  = &Kind{rpc.Port, "id", 100, 2, nil}
	GroupQuery = &Kind{rpc.SecurityGroup, "id", 50, 2, nil}
	// A group can have thousands of members, and must hold up no other.
	MembersQuery      = &Kind{rpc.Port, "security_group_ids", 1, 4, nil}
	AddressGroupQuery = &Kind{rpc.AddressGroup, "id", 50, 2, nil}
	PolicyQuery       = &Kind{rpc.QoSPolicy, "id", 50, 2, nil}
	SubnetQuery       = &Kind{rpc.Subnet, "id", 50, 2, nil}
	TrunkQuery        = &Kind{rpc.Trunk, "port_id", 50, 2, nil}
	LocalIPQuery      = &Kind{rpc.LocalIPAssociation, "fixed_port_id", 100, 2, nil}
	NetworkQuery      = &Kind{rpc.Network, "id", 50, 2, nil}
	DHCPPortsQuery    = &Kind{rpc.Port, "network_id", 50, 2, rpc.Filter{"device_owner": {model.OwnerDHCP}}}
	// LogQuery asks for all logs of the cloud that are for one type of resource.
	LogQuery = &Kind{rpc.Log, "resource_type", 1, 1, nil}

	Kinds = []*Kind{
		PortQuery, GroupQuery, MembersQuery, AddressGroupQuery, PolicyQuery, SubnetQuery, TrunkQuery, LocalIPQuery, NetworkQuery, DHCPPortsQuery,
		LogQuery,
	}
)

// Query is one thing that can be asked of the server, and that pushes then keep up to date.
type Query struct {
	Kind *Kind
	ID   string
}

// For returns the query for one value of the kind's field.
func (k *Kind) For(id string) Query { return Query{k, id} }

func queriesFor[ID ~string](kind *Kind, ids []ID) (queries []Query) {
	for _, id := range ids {
		queries = append(queries, kind.For(string(id)))
	}
	return queries
}

func without[ID ~string](ids []ID, one string) []ID {
	return slices.DeleteFunc(slices.Clone(ids), func(id ID) bool { return string(id) == one })
}

// descriptor is all that the cache knows about one resource. Only resource and decode must be set.
type descriptor[T any] struct {
	resource rpc.Resource
	// decode may return both a value and an error, if what it left out would only have allowed more.
	decode func(rpc.Object) (*T, error)
	// byID asks for an object by its own id, and listedBy returns the other queries whose answers have it.
	byID     *Kind
	listedBy func(*T) []Query
	// unlisted returns what is left of a value that the answer to a query lacks. By default, nothing is.
	unlisted func(*T, Query) *T
	// complete returns a new value with what it lacks and the former one has. By default, a value lacks nothing.
	complete func(former, next *T) *T
	// pullOnly takes a push only for a sign that the object has to be pulled again.
	pullOnly bool
	// parts returns the objects of other resources that came inside a value. Only a pull removes those that it lacks.
	parts func(*T) []reading
	// deleted carries a deletion over to other objects, and orphaned finds those that it has overtaken.
	deleted  func(id string)
	orphaned func(*T) bool
}

// New returns an empty cache for the node called host.
func New(host string, firewall model.Firewall, log *slog.Logger) *Cache {
	c := newCache(log)
	c.Ports = newTable(c, descriptor[Port]{
		resource: rpc.Port, byID: PortQuery, complete: keepHints,
		decode: func(o rpc.Object) (*Port, error) { return DecodePort(o, host) },
		listedBy: func(p *Port) []Query {
			if p.Owner == model.OwnerDHCP {
				return append(queriesFor(MembersQuery, p.Groups), DHCPPortsQuery.For(string(p.Network)))
			}
			return queriesFor(MembersQuery, p.Groups)
		},
		// A deleted port cannot be told from one that has left the group, so its other groups stay.
		unlisted: func(p *Port, q Query) *Port {
			if q.Kind == DHCPPortsQuery {
				return nil
			}
			former := *p
			former.Groups = without(p.Groups, q.ID)
			return &former
		},
	})
	c.Groups = newTable(c, descriptor[Group]{
		resource: rpc.SecurityGroup, byID: GroupQuery, decode: c.decodeGroup,
		parts: func(g *Group) []reading { return g.rules },
		// In the server's database a rule goes with its remote group. Zed pushes nothing for it.
		deleted: func(group string) {
			for id, e := range c.Rules.entries {
				if e.value != nil && e.value.Remote == MembersQuery.For(group) {
					c.Rules.delete(id)
				}
			}
		},
	})
	c.Rules = newTable(c, descriptor[Rule]{
		resource: rpc.SecurityGroupRule,
		decode:   func(o rpc.Object) (*Rule, error) { return decodeRule(o, firewall) },
		listedBy: func(r *Rule) []Query { return []Query{GroupQuery.For(r.group)} },
		orphaned: func(r *Rule) bool {
			remote := c.Groups.entries[r.Remote.ID]
			return remote != nil && remote.deleted
		},
	})
	c.AddressGroups = newTable(c, descriptor[AddressGroup]{resource: rpc.AddressGroup, byID: AddressGroupQuery, decode: decodeAddressGroup})
	c.Policies = newTable(c, descriptor[model.QoS]{resource: rpc.QoSPolicy, byID: PolicyQuery, decode: DecodePolicy, pullOnly: true})
	c.Subnets = newTable(c, descriptor[Subnet]{resource: rpc.Subnet, byID: SubnetQuery, decode: decodeSubnet, pullOnly: true})
	c.Networks = newTable(c, descriptor[Network]{resource: rpc.Network, byID: NetworkQuery, decode: decodeNetwork, pullOnly: true})
	c.Trunks = newTable(c, descriptor[Trunk]{
		resource: rpc.Trunk, decode: decodeTrunk, pullOnly: true,
		listedBy: func(t *Trunk) []Query { return []Query{TrunkQuery.For(t.Parent)} },
	})
	c.LocalIPs = newTable(c, descriptor[LocalIP]{
		resource: rpc.LocalIPAssociation, decode: decodeLocalIP, pullOnly: true,
		listedBy: func(l *LocalIP) []Query { return []Query{LocalIPQuery.For(l.Port)} },
	})
	c.Logs = newTable(c, descriptor[Log]{
		resource: rpc.Log, decode: DecodeLog, listedBy: func(l *Log) []Query { return []Query{LogQuery.For(l.Type)} },
	})
	return c
}
