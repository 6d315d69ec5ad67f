package l2

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

// Port N has the address 10.0.0.N.
const (
	vm, neighbour, stranger = 1, 2, 3
	web, clients            = 10, 11
	fromClients, fromAll    = 20, 21
)

func portObject(id, revision int, host, status string, groups ...int) rpc.Object {
	ids := []string{}
	for _, g := range groups {
		ids = append(ids, rpctest.UUID(g))
	}
	return rpctest.NewObject(id, revision, fields{
		"network_id": rpctest.UUID(99), "mac_address": model.MAC{2, 5: byte(id)}, "device_owner": "compute:nova", "admin_state_up": true, "status": status,
		"security_group_ids": ids,
		"fixed_ips":          []fields{rpctest.Wrap(fields{"ip_address": fmt.Sprint("10.0.0.", id)})},
		"bindings":           []fields{rpctest.Wrap(fields{"host": host, "status": "ACTIVE"})},
		"binding_levels":     []fields{rpctest.Wrap(fields{"host": host, "segment": rpctest.Wrap(fields{"network_type": "vxlan"})})},
	})
}

func ruleObject(id int) rpc.Object {
	f := fields{"security_group_id": rpctest.UUID(web), "direction": "ingress", "ethertype": "IPv4"}
	if id == fromClients {
		f["remote_group_id"] = rpctest.UUID(clients)
	}
	return rpctest.NewObject(id, 0, f)
}

func webObject(revision int, rules ...int) rpc.Object {
	var list []fields
	for _, id := range rules {
		list = append(list, fields{"versioned_object.data": ruleObject(id).Fields})
	}
	return rpctest.NewObject(web, revision, fields{"rules": list})
}

var here = model.SwitchSettings{Host: "here", Firewall: model.OVSFirewall, QoS: true}

// node plays the agent and the network between it and the server, around a view.
type node struct {
	*view
	t      rapid.TB
	ports  map[model.PortID]*model.Port
	groups map[model.GroupID]*model.SecurityGroup
	sets   map[model.AddressSetID][]model.Member
	// answers counts how often the agent has been told of a port.
	answers int
}

func newNode(t rapid.TB) *node {
	n := &node{
		view: newView(cache.New(here.Host, here.Firewall, rpctest.Quiet), here), t: t,
		ports:  map[model.PortID]*model.Port{},
		groups: map[model.GroupID]*model.SecurityGroup{},
		sets:   map[model.AddressSetID][]model.Member{},
	}
	n.plug(model.PortID(rpctest.UUID(vm)))
	n.flush()
	return n
}

// wiredNode has vm in web, which lets in clients, of which neighbour is the only one.
func wiredNode(t rapid.TB) *node {
	n := newNode(t)
	n.ask(cache.PortQuery)(portObject(vm, 1, "here", "DOWN", web))
	n.ask(cache.GroupQuery)(webObject(1, fromClients))
	if len(n.ports) != 0 {
		t.Fatal("the port was sent before its group's remote set")
	}
	n.ask(cache.MembersQuery)(portObject(neighbour, 1, "there", "ACTIVE", clients))
	return n
}

func (n *node) flush() {
	var u model.SwitchUpdate
	n.update(&u)
	n.answers += len(u.Ports)
	maps.Copy(n.ports, u.Ports)
	maps.Copy(n.groups, u.Groups)
	maps.Copy(n.sets, u.AddressSets)
	for _, p := range n.ports {
		if p != nil && slices.ContainsFunc(p.Groups, func(id model.GroupID) bool { return n.groups[id] == nil }) {
			n.t.Fatalf("port %s refers to a group that the agent lacks", p.ID)
		}
	}
}

// ask starts the pull that is due, and returns a function that delivers its reply.
func (n *node) ask(kind *cache.Kind) func(...rpc.Object) {
	ids, asOf := n.pulls[kind].Take(100), n.cache.Tick()
	if ids == nil {
		n.t.Fatalf("no pull of %v is due", kind)
	}
	return func(objects ...rpc.Object) {
		n.pulled(kind, ids, objects, asOf)
		n.flush()
	}
}

func (n *node) fail(kind *cache.Kind) {
	n.pullFailed(kind, n.pulls[kind].Take(100), errors.New("database error"))
	n.flush()
}

func (n *node) push(resource rpc.Resource, event string, o rpc.Object) {
	n.hear(resource, event, o, "")
	n.flush()
}

// hear is push without the update that follows.
func (n *node) hear(resource rpc.Resource, event string, o rpc.Object, request model.RequestID) {
	news, _ := n.cache.Read(resource, rpc.Push{Objects: []rpc.Object{o}, Event: event})
	n.pushed(news, request)
}

func (n *node) vm() *model.Port { return n.ports[model.PortID(rpctest.UUID(vm))] }

func (n *node) clients() (ids []int) {
	for _, member := range n.sets[model.AddressSetID(rpctest.UUID(clients))] {
		ids = append(ids, int(member.Prefix.Addr().As4()[3]))
	}
	return ids
}

func (n *node) rules() (ids []string) {
	for _, r := range n.groups[model.GroupID(rpctest.UUID(web))].Rules {
		ids = append(ids, r.ID)
	}
	return ids
}

func TestOrderOfPushesAndPullsDoesNotMatter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := wiredNode(t)
		n.resync()
		members, groups := n.ask(cache.MembersQuery), n.ask(cache.GroupQuery)
		steps := []func(){
			func() { members(portObject(neighbour, 1, "there", "ACTIVE", clients)) },
			func() { n.push(rpc.Port, "updated", portObject(neighbour, 2, "there", "ACTIVE", clients)) },
			func() { n.push(rpc.Port, "updated", portObject(neighbour, 3, "there", "ACTIVE")) },
			func() { n.push(rpc.Port, "updated", portObject(stranger, 1, "there", "ACTIVE", clients)) },
			func() { n.push(rpc.Port, "deleted", rpctest.NewObject(stranger, 0, fields{})) },
			func() { n.push(rpc.Port, "updated", portObject(4, 1, "there", "ACTIVE", clients)) },
			func() { groups(webObject(2, fromClients, fromAll)) },
			func() { n.push(rpc.SecurityGroupRule, "updated", ruleObject(fromAll)) },
			func() { n.push(rpc.SecurityGroup, "updated", webObject(2, fromClients, fromAll)) },
			func() { n.push(rpc.SecurityGroupRule, "deleted", rpctest.NewObject(fromAll, 0, fields{})) },
		}
		for _, step := range rapid.Permutation(steps).Draw(t, "order") {
			step()
		}
		if !slices.Equal(n.clients(), []int{4}) || !slices.Equal(n.rules(), []string{rpctest.UUID(fromClients)}) {
			t.Fatalf("clients %v, rules %v", n.clients(), n.rules())
		}
	})
}

func TestResyncFindsWhatWasDeletedUnheard(t *testing.T) {
	n := wiredNode(t)
	n.push(rpc.SecurityGroupRule, "updated", ruleObject(fromAll))
	rpctest.Expect(t, "clients", n.clients(), []int{neighbour})
	rpctest.Expect(t, "rules", len(n.rules()), 2)
	n.resync()
	n.ask(cache.MembersQuery)()
	n.ask(cache.GroupQuery)(webObject(3, fromClients))
	rpctest.Expect(t, "clients", n.clients(), nil)
	rpctest.Expect(t, "rules", n.rules(), []string{rpctest.UUID(fromClients)})
	n.ask(cache.PortQuery)()
	rpctest.Expect(t, "port", n.vm(), nil)
}

func TestFailedPullDeletesNothing(t *testing.T) {
	n := wiredNode(t)
	n.resync()
	for _, kind := range []*cache.Kind{cache.PortQuery, cache.GroupQuery, cache.MembersQuery} {
		n.fail(kind)
	}
	rpctest.Expect(t, "answers", n.answers, 1)
	rpctest.Expect(t, "clients", n.clients(), []int{neighbour})
	rpctest.Expect(t, "rules", n.rules(), []string{rpctest.UUID(fromClients)})
}

func TestRevocationWaitsForANewRemoteSetOnlyUntilThatFails(t *testing.T) {
	n := newNode(t)
	n.ask(cache.PortQuery)(portObject(vm, 1, "here", "DOWN", web))
	n.ask(cache.GroupQuery)(webObject(1, fromAll))
	n.push(rpc.SecurityGroupRule, "updated", ruleObject(fromClients))
	n.push(rpc.SecurityGroupRule, "deleted", ruleObject(fromAll))
	rpctest.Expect(t, "rules while the members are fetched", n.rules(), []string{rpctest.UUID(fromAll)})
	n.fail(cache.MembersQuery)
	rpctest.Expect(t, "rules after the failure", n.rules(), nil)
}

func TestPortIsAnsweredAgainOnlyIfTheServerWaitsForAReport(t *testing.T) {
	n := wiredNode(t)
	for _, step := range []struct {
		name     string
		revision int
		status   string
		answers  int
	}{
		{"echo of the report", 2, "ACTIVE", 1},
		{"rename", 3, "ACTIVE", 1},
		{"rebinding", 4, "DOWN", 2},
		{"same push again", 4, "DOWN", 2},
	} {
		n.push(rpc.Port, "updated", portObject(vm, step.revision, "here", step.status, web))
		rpctest.Expect(t, step.name, n.answers, step.answers)
	}
	n.push(rpc.Port, "updated", portObject(vm, 5, "there", "DOWN", web))
	rpctest.Expect(t, "port after it moved", n.vm(), nil)
}

func TestOnlyWhatIsNeededIsKept(t *testing.T) {
	n := wiredNode(t)
	n.push(rpc.Port, "updated", portObject(stranger, 1, "there", "ACTIVE"))
	size := func() int {
		return len(slices.DeleteFunc([]bool{
			n.cache.Ports.Get(rpctest.UUID(vm)) != nil, n.cache.Ports.Get(rpctest.UUID(neighbour)) != nil, n.cache.Ports.Get(rpctest.UUID(stranger)) != nil,
			n.cache.Groups.Get(rpctest.UUID(web)) != nil, n.cache.Rules.Get(rpctest.UUID(fromClients)) != nil,
		}, func(kept bool) bool { return !kept }))
	}
	n.cache.Sweep(time.Now().Add(-cache.Retention), n.needs)
	rpctest.Expect(t, "entries within the retention", size(), 5)
	n.cache.Sweep(time.Now(), n.needs)
	rpctest.Expect(t, "entries after it", size(), 4)

	n.unplug(model.PortID(rpctest.UUID(vm)))
	clear(n.ports)
	n.flush()
	n.cache.Sweep(time.Now(), n.needs)
	rpctest.Expect(t, "entries without ports", size()+len(n.answered), 0)
	rpctest.Expect(t, "group", n.groups[model.GroupID(rpctest.UUID(web))], nil)
	rpctest.Expect(t, "clients", n.clients(), nil)
}

func TestForeignPortIsAnsweredWithoutTheServer(t *testing.T) {
	n := newNode(t)
	n.plug("not-neutrons")
	n.flush()
	rpctest.Expect(t, "ports", n.ports, map[model.PortID]*model.Port{"not-neutrons": nil})
	rpctest.Expect(t, "pulls", n.pulls[cache.PortQuery].Take(100), []string{rpctest.UUID(vm)})
}

func TestPushInTwoVersionsIsOneChange(t *testing.T) {
	n := newNode(t)
	n.ask(cache.PortQuery)(vmWith(1, nil))
	disabled, later := fields{"admin_state_up": false, "status": "DOWN"}, fields{"admin_state_up": false, "status": "DOWN", "hints": fields{"a": 1}}
	n.push(rpc.Port, "updated", vmWith(2, later))
	n.push(rpc.Port, "updated", vmWith(2, disabled))
	rpctest.Expect(t, "answers", n.answers, 2)
	n.push(rpc.Port, "updated", vmWith(3, nil))
	n.push(rpc.Port, "updated", vmWith(2, later))
	rpctest.Expect(t, "admin state after a late copy", n.vm().AdminUp, true)
}

func TestPortThatIsPluggedAgainIsPulledAgain(t *testing.T) {
	n, id := wiredNode(t), model.PortID(rpctest.UUID(vm))
	n.unplug(id)
	delete(n.ports, id)
	n.flush()
	n.plug(id)
	n.flush()
	rpctest.Expect(t, "answers from the cache", n.answers, 1)
	n.ask(cache.PortQuery)(portObject(vm, 2, "there", "ACTIVE", web))
	rpctest.Expect(t, "a port that has moved unheard", n.vm(), nil)
}

func TestRemoteGroupOutlivesItsLastLocalMember(t *testing.T) {
	n := wiredNode(t)
	n.push(rpc.Port, "updated", portObject(vm, 2, "here", "ACTIVE", web, clients))
	n.ask(cache.GroupQuery)(rpctest.NewObject(clients, 1, fields{"rules": []fields{}}))
	rpctest.Expect(t, "members with the local one", len(n.clients()), 2)
	n.push(rpc.Port, "updated", portObject(vm, 3, "here", "ACTIVE", web))
	rpctest.Expect(t, "members without it", n.clients(), []int{neighbour})
}
