package neutron

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"shunt/agent/model"
)

var quiet = slog.New(slog.DiscardHandler)

func uuid(n int) string { return fmt.Sprintf("00000000-0000-4000-8000-%012d", n) }

type fields = map[string]any

func wrap(f fields) fields { return fields{"versioned_object.data": f} }

func newObject(id, revision int, f fields) (o object) {
	f["id"], f["revision_number"] = uuid(id), revision
	text, err := json.Marshal(wrap(f))
	if err = errors.Join(err, json.Unmarshal(text, &o)); err != nil {
		panic(err)
	}
	return o
}

// Port N has the address 10.0.0.N.
const (
	vm, neighbour, stranger = 1, 2, 3
	web, clients            = 10, 11
	fromClients, fromAll    = 20, 21
)

func portObject(id, revision int, host, status string, groups ...int) object {
	ids := []string{}
	for _, g := range groups {
		ids = append(ids, uuid(g))
	}
	return newObject(id, revision, fields{
		"network_id": uuid(99), "mac_address": model.MAC{2, 5: byte(id)}, "device_owner": "compute:nova", "admin_state_up": true, "status": status,
		"security_group_ids": ids,
		"fixed_ips":          []fields{wrap(fields{"ip_address": fmt.Sprint("10.0.0.", id)})},
		"bindings":           []fields{wrap(fields{"host": host, "status": "ACTIVE"})},
		"binding_levels":     []fields{wrap(fields{"host": host, "segment": wrap(fields{"network_type": "vxlan"})})},
	})
}

func ruleObject(id int) object {
	f := fields{"security_group_id": uuid(web), "direction": "ingress", "ethertype": "IPv4"}
	if id == fromClients {
		f["remote_group_id"] = uuid(clients)
	}
	return newObject(id, 0, f)
}

func webObject(revision int, rules ...int) object {
	var list []fields
	for _, id := range rules {
		list = append(list, fields{"versioned_object.data": ruleObject(id).fields})
	}
	return newObject(web, revision, fields{"rules": list})
}

var here = model.SwitchSettings{Host: "here", Firewall: model.OVSFirewall, QoS: true}

// node plays the agent and the network between it and the server, around a view.
type node struct {
	*view
	t      rapid.TB
	ports  map[model.PortID]*model.Port
	groups map[model.GroupID]*model.SecurityGroup
	sets   map[model.AddressSetID][]netip.Prefix
	// answers counts how often the agent has been told of a port.
	answers int
}

func newNode(t rapid.TB) *node {
	n := &node{
		view: newView(newCache(here, quiet), here), t: t,
		ports:  map[model.PortID]*model.Port{},
		groups: map[model.GroupID]*model.SecurityGroup{},
		sets:   map[model.AddressSetID][]netip.Prefix{},
	}
	n.plug(model.PortID(uuid(vm)))
	n.flush()
	return n
}

// wiredNode has vm in web, which lets in clients, of which neighbour is the only one.
func wiredNode(t rapid.TB) *node {
	n := newNode(t)
	n.ask(portQuery)(portObject(vm, 1, "here", "DOWN", web))
	n.ask(groupQuery)(webObject(1, fromClients))
	if len(n.ports) != 0 {
		t.Fatal("the port was sent before its group's remote set")
	}
	n.ask(membersQuery)(portObject(neighbour, 1, "there", "ACTIVE", clients))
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
func (n *node) ask(kind queryKind) func(...object) {
	ids, asOf := n.pulls[kind].take(100), n.cache.tick()
	if ids == nil {
		n.t.Fatalf("no pull of kind %d is due", kind)
	}
	return func(objects ...object) {
		n.pulled(kind, ids, objects, asOf)
		n.flush()
	}
}

func (n *node) fail(kind queryKind) {
	n.pullFailed(kind, n.pulls[kind].take(100), errors.New("database error"))
	n.flush()
}

func (n *node) push(resource resourceType, event string, o object) {
	n.hear(resource, event, o, "")
	n.flush()
}

// hear is push without the update that follows.
func (n *node) hear(resource resourceType, event string, o object, request model.RequestID) {
	news, _ := n.cache.readPush(resource, push{[]object{o}, event})
	n.pushed(news, request)
}

func (n *node) vm() *model.Port { return n.ports[model.PortID(uuid(vm))] }

func (n *node) clients() (ids []int) {
	for _, member := range n.sets[model.AddressSetID(uuid(clients))] {
		ids = append(ids, int(member.Addr().As4()[3]))
	}
	return ids
}

func (n *node) rules() (ids []string) {
	for _, r := range n.groups[model.GroupID(uuid(web))].Rules {
		ids = append(ids, r.ID)
	}
	return ids
}

func TestOrderOfPushesAndPullsDoesNotMatter(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := wiredNode(t)
		n.resync()
		members, groups := n.ask(membersQuery), n.ask(groupQuery)
		steps := []func(){
			func() { members(portObject(neighbour, 1, "there", "ACTIVE", clients)) },
			func() { n.push(portResource, "updated", portObject(neighbour, 2, "there", "ACTIVE", clients)) },
			func() { n.push(portResource, "updated", portObject(neighbour, 3, "there", "ACTIVE")) },
			func() { n.push(portResource, "updated", portObject(stranger, 1, "there", "ACTIVE", clients)) },
			func() { n.push(portResource, "deleted", newObject(stranger, 0, fields{})) },
			func() { n.push(portResource, "updated", portObject(4, 1, "there", "ACTIVE", clients)) },
			func() { groups(webObject(2, fromClients, fromAll)) },
			func() { n.push(ruleResource, "updated", ruleObject(fromAll)) },
			func() { n.push(groupResource, "updated", webObject(2, fromClients, fromAll)) },
			func() { n.push(ruleResource, "deleted", newObject(fromAll, 0, fields{})) },
		}
		for _, step := range rapid.Permutation(steps).Draw(t, "order") {
			step()
		}
		if !slices.Equal(n.clients(), []int{4}) || !slices.Equal(n.rules(), []string{uuid(fromClients)}) {
			t.Fatalf("clients %v, rules %v", n.clients(), n.rules())
		}
	})
}

func TestResyncFindsWhatWasDeletedUnheard(t *testing.T) {
	n := wiredNode(t)
	n.push(ruleResource, "updated", ruleObject(fromAll))
	expect(t, "clients", n.clients(), []int{neighbour})
	expect(t, "rules", len(n.rules()), 2)
	n.resync()
	n.ask(membersQuery)()
	n.ask(groupQuery)(webObject(3, fromClients))
	expect(t, "clients", n.clients(), nil)
	expect(t, "rules", n.rules(), []string{uuid(fromClients)})
	n.ask(portQuery)()
	expect(t, "port", n.vm(), nil)
}

func TestFailedPullDeletesNothing(t *testing.T) {
	n := wiredNode(t)
	n.resync()
	for kind := range addressGroupQuery {
		n.fail(kind)
	}
	expect(t, "answers", n.answers, 1)
	expect(t, "clients", n.clients(), []int{neighbour})
	expect(t, "rules", n.rules(), []string{uuid(fromClients)})
}

func TestRevocationWaitsForANewRemoteSetOnlyUntilThatFails(t *testing.T) {
	n := newNode(t)
	n.ask(portQuery)(portObject(vm, 1, "here", "DOWN", web))
	n.ask(groupQuery)(webObject(1, fromAll))
	n.push(ruleResource, "updated", ruleObject(fromClients))
	n.push(ruleResource, "deleted", ruleObject(fromAll))
	expect(t, "rules while the members are fetched", n.rules(), []string{uuid(fromAll)})
	n.fail(membersQuery)
	expect(t, "rules after the failure", n.rules(), nil)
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
		n.push(portResource, "updated", portObject(vm, step.revision, "here", step.status, web))
		expect(t, step.name, n.answers, step.answers)
	}
	n.push(portResource, "updated", portObject(vm, 5, "there", "DOWN", web))
	expect(t, "port after it moved", n.vm(), nil)
}

func TestOnlyWhatIsNeededIsKept(t *testing.T) {
	n := wiredNode(t)
	n.push(portResource, "updated", portObject(stranger, 1, "there", "ACTIVE"))
	n.push(ruleResource, "deleted", ruleObject(fromAll))
	size := func() int {
		return len(n.cache.ports.entries) + len(n.cache.groups.entries) + len(n.cache.rules.entries)
	}
	n.cache.sweep(time.Now().Add(-retention), n.needs)
	expect(t, "entries within the retention", size(), 6)
	n.cache.sweep(time.Now(), n.needs)
	expect(t, "entries after it", size(), 4)

	n.unplug(model.PortID(uuid(vm)))
	clear(n.ports)
	n.flush()
	n.cache.sweep(time.Now(), n.needs)
	expect(t, "entries without ports", size()+len(n.cache.ports.byGroup)+len(n.answered), 0)
	expect(t, "group", n.groups[model.GroupID(uuid(web))], nil)
	expect(t, "clients", n.clients(), nil)
}

func TestForeignPortIsAnsweredWithoutTheServer(t *testing.T) {
	n := newNode(t)
	n.plug("not-neutrons")
	n.flush()
	expect(t, "ports", n.ports, map[model.PortID]*model.Port{"not-neutrons": nil})
	expect(t, "pulls", n.pulls[portQuery].take(100), []string{uuid(vm)})
}

func TestSuspectsAreRetriedAloneAndLast(t *testing.T) {
	b := newBacklog[int]()
	for key := range 2 {
		b.retry(key, true)
	}
	expect(t, "batch before the back-off ends", b.take(10), nil)
	for _, f := range b.failed {
		f.retryAt = time.Time{}
	}
	b.add(7)
	expect(t, "first batch", b.take(10), []int{7})
	expect(t, "sizes of the next", []int{len(b.take(10)), len(b.take(10)), len(b.take(10))}, []int{1, 1, 0})
}
