package l2

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

var firewalls = rapid.SampledFrom([]model.Firewall{model.OVSFirewall, model.HybridFirewall})

// database holds the server's objects, and the pushes that its changes have caused.
type database struct {
	objects map[rpc.Resource]map[string]fields
	lastID  int
	pushes  []rpctest.Message
}

// Ports have the ids up to lastPort. Other objects get new ones.
const lastPort = 5

func (d *database) ids(resource rpc.Resource) []string {
	return slices.Sorted(maps.Keys(d.objects[resource]))
}

// pick returns the id of some object, or "".
func (d *database) pick(t *rapid.T, resource rpc.Resource) string {
	return rapid.SampledFrom(append(d.ids(resource), "")).Draw(t, string(resource))
}

func (d *database) save(resource rpc.Resource, id string, f fields) {
	if id == "" {
		d.lastID++
		id = rpctest.UUID(lastPort + d.lastID)
	}
	revision, _ := d.objects[resource][id]["revision_number"].(int)
	f["id"], f["revision_number"] = id, revision+1
	objects := d.objects[resource]
	put(&objects, id, f)
	put(&d.objects, resource, objects)
	d.pushes = append(d.pushes, rpctest.PushOf(resource, "updated", d.whole(resource, id)))
}

func (d *database) remove(resource rpc.Resource, id string) {
	delete(d.objects[resource], id)
	d.pushes = append(d.pushes, rpctest.PushOf(resource, "deleted", fields{"id": id}))
}

// whole gives a group its rules.
func (d *database) whole(resource rpc.Resource, id string) fields {
	f := maps.Clone(d.objects[resource][id])
	if resource == rpc.SecurityGroup {
		f["rules"] = rpctest.WrapAll(d.find(rpc.SecurityGroupRule, "security_group_id", id)...)
	}
	return f
}

func (d *database) find(resource rpc.Resource, field string, values ...string) (found []fields) {
	for _, id := range d.ids(resource) {
		have, _ := d.objects[resource][id][field].([]string)
		if one, ok := d.objects[resource][id][field].(string); ok {
			have = []string{one}
		}
		if slices.ContainsFunc(have, func(value string) bool { return slices.Contains(values, value) }) {
			found = append(found, d.whole(resource, id))
		}
	}
	return found
}

func (d *database) answer(t *rapid.T, kind *cache.Kind, ids []string) (objects []rpc.Object) {
	if err := json.Unmarshal(rpctest.ToJSON(rpctest.WrapAll(d.find(kind.Resource, kind.Field, ids...)...)), &objects); err != nil {
		t.Fatal(err)
	}
	return objects
}

var somePrefixes = rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"10.0.0.1", "10.0.9.0/24", "2001:db8::/64"}), 0, 2, rapid.ID)

func (d *database) savePort(t *rapid.T, n int) {
	host, network := rapid.SampledFrom([]string{"node1", "node1", "node2"}).Draw(t, "host"), 1000+n%2
	var pairs []fields
	for _, prefix := range somePrefixes.Draw(t, "pairs") {
		pairs = append(pairs, fields{"ip_address": prefix, "mac_address": model.MAC{2, 5: 99}})
	}
	groups := slices.DeleteFunc(d.ids(rpc.SecurityGroup), func(string) bool { return rapid.Bool().Draw(t, "outside") })
	d.save(rpc.Port, rpctest.UUID(n), fields{
		"network_id": rpctest.UUID(network), "mac_address": model.MAC{2, 5: byte(n)}, "device_owner": "compute:nova",
		"admin_state_up": rapid.IntRange(0, 9).Draw(t, "up") < 9, "security_group_ids": groups, "qos_policy_id": d.pick(t, rpc.QoSPolicy),
		"fixed_ips": rpctest.WrapAll(fields{"ip_address": fmt.Sprint("10.0.0.", n)}), "allowed_address_pairs": rpctest.WrapAll(pairs...),
		"bindings": rpctest.WrapAll(fields{"host": host, "status": "ACTIVE"}), "binding_levels": rpctest.WrapAll(levelOn(host, network)),
	})
}

func (d *database) addRule(t *rapid.T, group string) {
	port := rapid.IntRange(1, 4).Draw(t, "port")
	rule := fields{
		"security_group_id": group, "direction": rapid.SampledFrom([]string{"ingress", "egress"}).Draw(t, "direction"),
		"ethertype": rapid.SampledFrom([]string{"IPv4", "IPv6"}).Draw(t, "family"), "protocol": "tcp", "port_range_min": port, "port_range_max": 2 * port,
	}
	if rapid.Bool().Draw(t, "remote is a group") {
		rule["remote_group_id"] = d.pick(t, rpc.SecurityGroup)
	} else {
		rule["remote_address_group_id"] = d.pick(t, rpc.AddressGroup)
	}
	d.save(rpc.SecurityGroupRule, "", rule)
}

// change does what one request to the API might.
func (d *database) change(t *rapid.T) {
	port, group, rule := d.pick(t, rpc.Port), d.pick(t, rpc.SecurityGroup), d.pick(t, rpc.SecurityGroupRule)
	switch what := rapid.IntRange(0, 9).Draw(t, "change"); {
	case what < 3 && port != "":
		d.savePort(t, int(port[len(port)-1]-'0'))
	case what < 5 && group != "":
		d.addRule(t, group)
	case what == 5 && rule != "":
		d.remove(rpc.SecurityGroupRule, rule)
	case what == 6 && port != "":
		d.remove(rpc.Port, port)
	case what == 7 && group != "":
		d.removeGroup(group)
	case what == 8:
		var addresses []fields
		for _, prefix := range somePrefixes.Draw(t, "addresses") {
			addresses = append(addresses, fields{"address": prefix})
		}
		d.save(rpc.AddressGroup, d.pick(t, rpc.AddressGroup), fields{"addresses": rpctest.WrapAll(addresses...)})
	case what == 9:
		mark := rpctest.QoSRule("QosDscpMarkingRule", fields{"dscp_mark": rapid.IntRange(0, 63).Draw(t, "DSCP")})
		d.save(rpc.QoSPolicy, d.pick(t, rpc.QoSPolicy), fields{"rules": []fields{mark}})
	default:
		d.save(rpc.SecurityGroup, group, fields{"stateful": rapid.Bool().Draw(t, "stateful")})
	}
}

// removeGroup takes the group's members out first. Its rules, and those that name it, go without a push.
func (d *database) removeGroup(group string) {
	for _, member := range d.find(rpc.Port, "security_group_ids", group) {
		member["security_group_ids"] = slices.DeleteFunc(slices.Clone(member["security_group_ids"].([]string)), func(id string) bool { return id == group })
		d.save(rpc.Port, member["id"].(string), member)
	}
	maps.DeleteFunc(d.objects[rpc.SecurityGroupRule], func(_ string, rule fields) bool {
		return rule["security_group_id"] == group || rule["remote_group_id"] == group
	})
	d.remove(rpc.SecurityGroup, group)
}

// pullAll answers every pull at once, until none is due.
func (d *database) pullAll(t *rapid.T, r *switchRig) {
	for pulled := true; pulled; {
		r.flush()
		pulled = false
		for _, kind := range cache.Kinds {
			r.view.pulls[kind].RetryNow()
			if ids := r.view.pulls[kind].Take(100); ids != nil {
				r.view.pulled(kind, ids, d.answer(t, kind, ids), r.cache.Tick())
				pulled = true
			}
		}
	}
}

// The server goes on changing while pushes and the steps of pulls overtake each other, are repeated and fail.
// One refresh makes up for the pushes that were lost.
func TestAnyOrderOfPushesAndPullsCompilesAsAFreshStart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		firewall, d := firewalls.Draw(t, "firewall"), new(database)
		for range 2 {
			d.save(rpc.SecurityGroup, "", fields{})
			d.addRule(t, d.ids(rpc.SecurityGroup)[0])
		}
		r := newSwitchRig(t, firewall, true)
		for n := 1; n <= lastPort; n++ {
			d.savePort(t, n)
			r.set(model.PortID(rpctest.UUID(n)), model.PortPlugged)
		}
		d.pullAll(t, r)

		var (
			pending []func()
			lost    bool
		)
		hear := func(m rpctest.Message) {
			if err := r.hear(m); err != nil {
				t.Fatal(err)
			}
		}
		startPull := func(kind *cache.Kind) {
			ids, asOf := r.view.pulls[kind].Take(100), r.cache.Tick()
			if ids == nil {
				return
			}
			pending = append(pending, func() {
				objects := d.answer(t, kind, ids)
				pending = append(pending, func() {
					if rapid.IntRange(0, 4).Draw(t, "fate") == 4 {
						r.view.pullFailed(kind, ids, errors.New("timed out"))
					} else {
						r.view.pulled(kind, ids, objects, asOf)
					}
				})
			})
		}
		for changes := rapid.IntRange(1, 15).Draw(t, "changes"); changes > 0 || len(pending) > 0; {
			switch step := rapid.IntRange(0, 9).Draw(t, "step"); {
			case changes > 0 && (step < 2 || len(pending) == 0):
				changes--
				d.change(t)
				for _, m := range d.pushes {
					copies := rapid.SampledFrom([]int{1, 1, 1, 1, 1, 1, 2, 2, 0}).Draw(t, "copies")
					lost = lost || copies == 0
					for range copies {
						pending = append(pending, func() { hear(m) })
					}
				}
				d.pushes = nil
			case step == 2 && changes > 0:
				r.refresh(t.Context(), true)
			case step == 3 && changes > 0:
				id := model.PortID(rpctest.UUID(rapid.IntRange(1, lastPort).Draw(t, "replugged")))
				r.set(id, model.PortUnplugged)
				pending = append(pending, func() { r.set(id, model.PortPlugged) })
			case step < 6 && changes > 0:
				for _, kind := range cache.Kinds {
					r.view.pulls[kind].RetryNow()
					startPull(kind)
				}
			default:
				rpctest.TakeAny(t, &pending)()
			}
			if rapid.Bool().Draw(t, "end of a batch") {
				r.flush()
			}
		}
		if d.pullAll(t, r); lost {
			r.refresh(t.Context(), true)
			d.pullAll(t, r)
		}

		fresh := newSwitchRig(t, firewall, true)
		for id := range r.view.plugged {
			fresh.set(id, model.PortPlugged)
		}
		d.pullAll(t, fresh)
		rpctest.ExpectSame(t, r.compile(), fresh.compile())
	})
}

// Forwarding entries have no revisions, so only those about different ports may overtake each other, and the two
// halves of a migration.
func TestAnyOrderOfForwardingEntriesCompilesAlike(t *testing.T) {
	c := rpctest.ReadConversation(t, "switch")
	entry := func(method string, peer int, e fdbEntry) rpctest.Message {
		network := fields{"ports": fdbPeers{fmt.Sprint("10.91.0.", peer): {e}}}
		return rpctest.Message{Topic: l2populationTopic, Method: method, Body: rpctest.ToJSON(fields{"fdb_entries": fields{"38183d38-b853-4b2d-b43a-4a9561117117": network}})}
	}
	const add, remove = "add_fdb_entries", "remove_fdb_entries"
	rapid.Check(t, func(t *rapid.T) {
		ordered, shuffled := settledSwitch(t, c, model.OVSFirewall, true), settledSwitch(t, c, model.OVSFirewall, true)
		hear := func(r *switchRig, m rpctest.Message) {
			if err := r.hear(m); err != nil {
				t.Fatal(err)
			}
		}
		var stories [][]rpctest.Message
		for peer := 2; peer < 6; peer++ {
			port := fdbEntry{model.MAC{2, 5: byte(peer)}.String(), fmt.Sprint("10.1.0.", peer)}
			flood, story := entry(add, peer, fdbEntry{model.MAC{}.String(), "0.0.0.0"}), []rpctest.Message{entry(add, peer, port)}
			switch rapid.IntRange(0, 2).Draw(t, "stays, leaves or moves") {
			case 1:
				story = append(story, entry(remove, peer, port))
			case 2:
				story = append(story, entry(remove, peer, port), entry(add, 7-peer, port))
			}
			for _, m := range append(story, flood) {
				hear(ordered, m)
				ordered.flush()
			}
			stories = append(stories, []rpctest.Message{flood}, append(story[:1], rapid.Permutation(story[1:]).Draw(t, "halves")...))
		}
		for len(stories) > 0 {
			story := rpctest.TakeAny(t, &stories)
			for range rapid.IntRange(1, 2).Draw(t, "copies") {
				hear(shuffled, story[0])
			}
			if len(story) > 1 {
				stories = append(stories, story[1:])
			}
			if rapid.Bool().Draw(t, "end of a batch") || len(stories) == 0 {
				shuffled.flush()
			}
		}
		rpctest.ExpectSame(t, shuffled.compile(), ordered.compile())
	})
}

func TestOrderWithinRepliesDoesNotMatter(t *testing.T) {
	c := rpctest.ReadConversation(t, "switch")
	rapid.Check(t, func(t *rapid.T) {
		firewall, shuffled := firewalls.Draw(t, "firewall"), rpctest.Shuffle(t, c, func(_, _ string) bool { return false })
		rpctest.ExpectSame(t, settledSwitch(t, shuffled, firewall, false).compile(), settledSwitch(t, c, firewall, false).compile())
	})
}
