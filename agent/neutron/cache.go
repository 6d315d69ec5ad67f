package neutron

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"shunt/agent/model"
)

// query is one thing that can be asked of the server, and that pushes then keep up to date.
type query struct {
	kind queryKind
	id   string
}

type queryKind uint8

const (
	portQuery queryKind = iota
	groupQuery
	membersQuery
	addressGroupQuery
	policyQuery
	subnetQuery
	// trunkQuery has the id of the parent port.
	trunkQuery
	queryKinds
)

// queryPlans says how each kind of query is pulled.
var queryPlans = [queryKinds]struct {
	resource        resourceType
	field           string
	batch, parallel int
}{
	portQuery:  {portResource, "id", 100, 2},
	groupQuery: {groupResource, "id", 50, 2},
	// A group can have thousands of members, and must hold up no other.
	membersQuery:      {portResource, "security_group_ids", 1, 4},
	addressGroupQuery: {addressGroupResource, "id", 50, 2},
	policyQuery:       {qosPolicyResource, "id", 50, 2},
	subnetQuery:       {subnetResource, "id", 50, 2},
	trunkQuery:        {trunkResource, "port_id", 50, 2},
}

// retention is how long an object that the node does not need is kept, and a deletion remembered. Until then a late
// push, or the reply to a slow pull, could bring back an older state.
const retention = 30 * time.Minute

// cache mirrors the server's ports and what they refer to.
type cache struct {
	host     string
	firewall model.Firewall
	log      *slog.Logger
	now      moment

	ports         *table[port]
	groups        *table[group]
	rules         *table[rule]
	addressGroups *table[addressGroup]
	// These change rarely, and are only pulled. A push says when.
	policies *table[model.QoS]
	subnets  *table[subnet]
	trunks   *table[trunk]
	// touched collects the queries whose answer may have changed.
	touched map[query]bool
}

func newCache(node model.SwitchSettings, log *slog.Logger) *cache {
	c := &cache{host: node.Host, firewall: node.Firewall, log: log, touched: map[query]bool{}}
	c.ports = newTable(func(p *port) []string { return asStrings(p.Groups) }, func(id string, p *port) {
		c.touched[query{portQuery, id}] = true
		for _, g := range p.Groups {
			c.touched[query{membersQuery, string(g)}] = true
		}
	})
	c.groups = newTable(nil, func(id string, _ *group) { c.touched[query{groupQuery, id}] = true })
	c.rules = newTable(func(r *rule) []string { return []string{r.group} }, func(_ string, r *rule) {
		c.touched[query{groupQuery, r.group}] = true
	})
	c.addressGroups = newTable(nil, func(id string, _ *addressGroup) { c.touched[query{addressGroupQuery, id}] = true })
	c.policies = newTable(nil, func(id string, _ *model.QoS) { c.touched[query{policyQuery, id}] = true })
	c.subnets = newTable(nil, func(id string, _ *subnet) { c.touched[query{subnetQuery, id}] = true })
	c.trunks = newTable(func(t *trunk) []string { return []string{t.parent} }, func(_ string, t *trunk) {
		c.touched[query{trunkQuery, t.parent}] = true
	})
	return c
}

// tick returns a moment later than all before it.
func (c *cache) tick() moment {
	c.now++
	return c.now
}

// A reading is an object that has been decoded, and is yet to be stored.
type reading struct {
	store func(asOf moment)
	// usable is false for an object of which nothing can be used. It is stored as one that does not exist.
	usable bool
	// err says what had to be left out.
	err error
}

func readInto[T any](t *table[T], o object, decode func(object) (*T, error)) reading {
	value, err := decode(o)
	return reading{func(asOf moment) { t.put(o, value, asOf) }, value != nil, err}
}

// read leaves the cache as it is, so it may be called from any goroutine.
func (c *cache) read(resource resourceType, o object) (r reading) {
	switch resource {
	case portResource:
		r = readInto(c.ports, o, func(o object) (*port, error) { return decodePort(o, c.host) })
	case groupResource:
		r = c.readGroup(o)
	case ruleResource:
		r = c.readRule(o)
	case addressGroupResource:
		r = readInto(c.addressGroups, o, decodeAddressGroup)
	case qosPolicyResource:
		r = readInto(c.policies, o, decodePolicy)
	case subnetResource:
		r = readInto(c.subnets, o, decodeSubnet)
	case trunkResource:
		r = readInto(c.trunks, o, decodeTrunk)
	}
	if r.err != nil {
		r.err = fmt.Errorf("%s %s: %w", resource, o.id, r.err)
	}
	return r
}

func (c *cache) readGroup(o object) reading {
	g, objects, err := decodeGroup(o)
	rules := make([]reading, len(objects))
	for i, r := range objects {
		rules[i] = c.read(ruleResource, r)
		err = cmp.Or(err, rules[i].err)
	}
	return reading{usable: g != nil, err: err, store: func(asOf moment) {
		// A rule that the group lacks may be newer than this copy of the group, so none is removed here.
		if c.groups.put(o, g, asOf) {
			for _, r := range rules {
				r.store(asOf)
			}
		}
	}}
}

func (c *cache) readRule(o object) reading {
	r, err := decodeRule(o, c.firewall)
	return reading{usable: r != nil, err: err, store: func(asOf moment) {
		// The deletion of its remote group may have overtaken the rule.
		if r != nil && r.remote.kind == membersQuery && c.groups.deleted(r.remote.id) {
			c.rules.delete(o.id)
		} else {
			c.rules.put(o, r, asOf)
		}
	}}
}

// store takes an object that it cannot read for one that does not exist, and so allows nothing.
func (c *cache) store(resource resourceType, o object, asOf moment) {
	r := c.read(resource, o)
	r.store(asOf)
	if r.err != nil {
		c.log.Warn("cannot use all of an object; what is left out allows nothing", "error", fmt.Sprintf("%.1000s", r.err))
	}
}

// pulled takes the answer to queries that were asked at asOf. What the answer lacks was gone by then.
func (c *cache) pulled(kind queryKind, ids []string, objects []object, asOf moment) {
	returned := map[string]bool{}
	for _, o := range objects {
		returned[o.id] = true
		c.store(queryPlans[kind].resource, o, asOf)
		if kind == groupQuery {
			c.pruneRules(o, asOf)
		}
	}
	for _, id := range ids {
		c.touched[query{kind, id}] = true
		switch {
		case kind == membersQuery:
			c.pruneMembers(id, returned, asOf)
		case kind == trunkQuery:
			c.trunks.prune(id, returned, asOf)
		case returned[id]:
		case kind == portQuery:
			c.ports.correct(id, nil, asOf)
		case kind == groupQuery:
			c.groups.correct(id, nil, asOf)
		case kind == addressGroupQuery:
			c.addressGroups.correct(id, nil, asOf)
		case kind == policyQuery:
			c.policies.correct(id, nil, asOf)
		case kind == subnetQuery:
			c.subnets.correct(id, nil, asOf)
		}
	}
}

func (c *cache) pruneRules(pulled object, asOf moment) {
	_, rules, err := decodeGroup(pulled)
	if err != nil {
		return
	}
	returned := map[string]bool{}
	for _, r := range rules {
		returned[r.id] = true
	}
	c.rules.prune(pulled.id, returned, asOf)
}

// pruneMembers cannot tell a deleted port from one that has left the group, so it leaves the port's other groups be.
func (c *cache) pruneMembers(group string, returned map[string]bool, asOf moment) {
	for id, p := range c.ports.byGroup[group] {
		if !returned[id] {
			former := *p
			former.Groups = slices.DeleteFunc(slices.Clone(p.Groups), func(g model.GroupID) bool { return string(g) == group })
			c.ports.correct(id, &former, asOf)
		}
	}
}

// sweep forgets what no query needs and what has not been heard of since cutoff.
func (c *cache) sweep(cutoff time.Time, needed func(query) bool) {
	c.ports.sweep(cutoff, func(id string, p *port) bool {
		return needed(query{portQuery, id}) ||
			slices.ContainsFunc(p.Groups, func(g model.GroupID) bool { return needed(query{membersQuery, string(g)}) })
	})
	c.groups.sweep(cutoff, func(id string, _ *group) bool { return needed(query{groupQuery, id}) })
	c.rules.sweep(cutoff, func(_ string, r *rule) bool { return needed(query{groupQuery, r.group}) })
	c.addressGroups.sweep(cutoff, func(id string, _ *addressGroup) bool { return needed(query{addressGroupQuery, id}) })
	c.policies.sweep(cutoff, func(id string, _ *model.QoS) bool { return needed(query{policyQuery, id}) })
	c.subnets.sweep(cutoff, func(id string, _ *subnet) bool { return needed(query{subnetQuery, id}) })
	c.trunks.sweep(cutoff, func(_ string, t *trunk) bool { return needed(query{trunkQuery, t.parent}) })
}

func asStrings[T ~string](ids []T) []string {
	texts := make([]string, len(ids))
	for i, id := range ids {
		texts[i] = string(id)
	}
	return texts
}
