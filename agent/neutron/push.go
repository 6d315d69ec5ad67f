package neutron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"shunt/agent/model"
)

// push is the server's word that objects have changed.
type push struct {
	Objects []object `json:"resource_list"`
	Event   string   `json:"event_type"`
}

func (p push) deleted() bool { return p.Event == "deleted" }

// check refuses an unknown event, which might mean a deletion as well as an update.
func (p push) check() error {
	switch {
	case !slices.Contains([]string{"created", "updated", "deleted"}, p.Event):
		return fmt.Errorf("unknown event_type %.32q", p.Event)
	case p.Objects == nil:
		return errors.New("resource_list is missing")
	}
	return nil
}

// news is a push that has been decoded.
type news struct {
	resource resourceType
	updated  []reading
	// deleted and unreadable are ids.
	deleted, unreadable []string
}

// readPush may be called from any goroutine. An error says that the news lacks a part of the push.
func (c *cache) readPush(resource resourceType, p push) (n news, err error) {
	n.resource = resource
	if err := p.check(); err != nil {
		return n, err
	}
	for _, o := range p.Objects {
		if p.deleted() {
			n.deleted = append(n.deleted, o.id)
			continue
		}
		r := c.read(resource, o)
		if r.usable {
			n.updated = append(n.updated, r)
		} else {
			n.unreadable = append(n.unreadable, o.id)
		}
		err = cmp.Or(err, r.err)
	}
	return n, err
}

func (s *SwitchSource) receivePush(ctx context.Context, resource resourceType, p push) error {
	n, err := s.cache.readPush(resource, p)
	s.post(ctx, func() { s.view.pushed(n, requestID(ctx)) })
	return err
}

func (c *cache) pushed(n news) {
	for _, r := range n.updated {
		r.store(c.tick())
	}
	for _, id := range n.deleted {
		switch n.resource {
		case portResource:
			c.ports.delete(id)
		case groupResource:
			c.groups.delete(id)
			c.deleteRulesAbout(id)
		case ruleResource:
			c.rules.delete(id)
		case addressGroupResource:
			c.addressGroups.delete(id)
		}
	}
}

// deleteRulesAbout follows the server's database, where a rule goes with its remote group. Zed pushes nothing for it.
func (c *cache) deleteRulesAbout(group string) {
	for id, e := range c.rules.entries {
		if e.value != nil && e.value.remote == (query{membersQuery, group}) {
			c.rules.delete(id)
		}
	}
}

// doubt pulls again what rests on an object whose push could not be read. The push changes nothing, and its revision
// holds off no later one. If it stood for a real change, the answer has that too.
func (v *view) doubt(resource resourceType, id string, request model.RequestID) {
	switch resource {
	case portResource:
		v.refetch(query{portQuery, id}, request)
		if p := v.cache.ports.get(id); p != nil {
			for _, g := range p.Groups {
				v.refetch(query{membersQuery, string(g)}, request)
			}
		}
	case groupResource:
		v.refetch(query{groupQuery, id}, request)
	case ruleResource:
		if r := v.cache.rules.get(id); r != nil {
			v.refetch(query{groupQuery, r.group}, request)
		}
	case addressGroupResource:
		v.refetch(query{addressGroupQuery, id}, request)
	}
}
