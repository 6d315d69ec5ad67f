//go:build e2e && soak && chaos

package neutron

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab"
	"shunt/lab/labtest"
)

// resource has the fields that churn needs of any of the API's objects.
type resource struct {
	ID      string
	Network string   `json:"network_id"`
	Port    string   `json:"port_id"`
	Groups  []string `json:"security_groups"`
}

// collection is a list in the API: its path with a filter, and its key in the reply.
type collection struct{ path, filter, key string }

var (
	vmPorts          = collection{"ports", "device_id=vm", "ports"}
	routerInterfaces = collection{"ports", "device_owner=network:router_interface", "ports"}
	securityGroups   = collection{"security-groups", "name=test", "security_groups"}
	ingressRules     = collection{"security-group-rules", "direction=ingress&description=churn", "security_group_rules"}
	allRouters       = collection{"routers", "", "routers"}
	allFloatingIPs   = collection{"floatingips", "", "floatingips"}
)

func (c collection) where(filter string) collection {
	c.filter += "&" + filter
	return c
}

// churn changes the cloud at random. It asks the API what there is before each change, because a request that the
// server died over may or may not have taken effect. One goroutine uses it at a time.
type churn struct {
	soak   *soak
	random *rand.Rand
	// lasting has the ids of what was there before churn began.
	lasting   map[string]bool
	openGroup string
	// spare are the networks without the lasting router.
	networks, spare []*network
	// residents are the VMs on each network.
	residents map[*network][]*vm
	// leave undoes, for a port or a floating IP, what the test has done for it outside the API.
	leave map[string]func(site)

	made   map[string]int
	failed int
	// count is the sum of made.
	count atomic.Int64
}

func newChurn(s *soak, random *rand.Rand, openGroup string, residents map[*network][]*vm) *churn {
	c := &churn{
		soak: s, random: random, lasting: map[string]bool{}, openGroup: openGroup, residents: residents,
		spare: []*network{s.addNetwork(false, "10.3.0.0/24"), s.addNetwork(false, "10.4.0.0/24")},
		leave: map[string]func(site){}, made: map[string]int{},
	}
	c.networks = slices.Clone(c.spare)
	for network := range residents {
		c.networks = append(c.networks, network)
	}
	slices.SortFunc(c.networks, func(a, b *network) int { return a.prefix.Compare(b.prefix) })
	for _, kind := range []collection{vmPorts, routerInterfaces, securityGroups, allRouters, allFloatingIPs} {
		for _, r := range c.list(s.site, kind) {
			c.lasting[r.ID] = true
		}
	}
	return c
}

// change reports false if it has found nothing to work on.
type change struct {
	name string
	make func(site) bool
}

// changes are in an order in which each finds something to work on. Adding outweighs removing, up to a limit.
func (c *churn) changes() []change {
	addGroup, addRule := change{"add group", c.addGroup}, change{"add rule", c.addRule}
	boot, addRouter := change{"boot VM", c.boot}, change{"add router", c.addRouter}
	addFloatingIP := change{"add floating IP", c.addFloatingIP}
	return []change{
		addGroup, addGroup, addRouter, addRouter, boot, boot, boot, addRule, addRule, addRule, addFloatingIP, addFloatingIP,
		{"move floating IP", c.moveFloatingIP}, {"update port", c.updatePort},
		c.removal("delete rule", ingressRules, c.delete), c.removal("delete floating IP", allFloatingIPs, c.delete),
		c.removal("delete group", securityGroups, c.deleteGroup), c.removal("delete VM", vmPorts, c.delete),
		c.removal("delete router", allRouters, c.deleteRouter),
	}
}

// run makes random changes until ctx ends.
func (c *churn) run(ctx context.Context) {
	changes := c.changes()
	for ctx.Err() == nil {
		if c.try(changes[c.random.IntN(len(changes))]) != nil {
			time.Sleep(time.Second)
		}
	}
}

// round makes every change. Before the first fault none may fail.
func (c *churn) round() {
	for _, change := range c.changes() {
		if err := c.try(change); c.soak.faults == 0 && (err != nil || c.made[change.name] == 0) {
			c.soak.Fatalf("%s was not made: %v", change.name, err)
		}
	}
}

// clear deletes all that churn has made.
func (c *churn) clear() {
	c.soak.AwaitThat("only what lasts is left", func() error {
		return c.soak.attempt(func(s site) {
			for _, removal := range []change{
				c.removal("", allFloatingIPs, c.delete), c.removal("", vmPorts, c.delete),
				c.removal("", allRouters, c.deleteRouter), c.removal("", securityGroups, c.deleteGroup),
			} {
				for more := true; more; {
					more = removal.make(s)
				}
			}
		})
	})
	c.soak.note("only what lasts is left")
}

func (c *churn) try(change change) error {
	var made bool
	err := c.soak.attempt(func(s site) { made = change.make(s) })
	if err != nil {
		c.failed++
		// These are what a dead server causes.
		if labtest.Contains(err.Error(), "connection refused") != nil {
			c.soak.note("%s: %.250s", change.name, err)
		}
	} else if made {
		c.made[change.name]++
		c.count.Add(1)
	}
	return err
}

// lenient turns what would fail the test into an error.
type lenient struct {
	testing.TB
	err error
}

func (l *lenient) Fatal(args ...any) {
	l.err = errors.New(fmt.Sprint(args...))
	runtime.Goexit()
}

func (l *lenient) Fatalf(format string, args ...any) { l.Fatal(fmt.Sprintf(format, args...)) }

// attempt runs steps that may fail, because the server may be dead.
func (s site) attempt(steps func(site)) error {
	l, done := &lenient{TB: s.TB}, make(chan struct{})
	go func() {
		defer close(done)
		steps(siteOf(s.cloud, l))
	}()
	<-done
	return l.err
}

// list leaves out what lasts.
func (c *churn) list(s site, kind collection) []resource {
	var reply map[string][]resource
	s.request(http.MethodGet, kind.path+"?fields=id&fields=network_id&fields=port_id&fields=security_groups&"+kind.filter, nil, &reply)
	return slices.DeleteFunc(reply[kind.key], func(r resource) bool { return c.lasting[r.ID] })
}

func draw[T any](random *rand.Rand, from []T) (chosen T, found bool) {
	if len(from) == 0 {
		return chosen, false
	}
	return from[random.IntN(len(from))], true
}

func (c *churn) removal(name string, kind collection, remove func(site, collection, string)) change {
	return change{name, func(s site) bool {
		r, found := draw(c.random, c.list(s, kind))
		if found {
			remove(s, kind, r.ID)
		}
		return found
	}}
}

// makeRoom keeps the cloud from growing.
func (c *churn) makeRoom(s site, kind collection, limit int, remove func(site, collection, string)) {
	if present := c.list(s, kind); len(present) >= limit {
		remove(s, kind, present[c.random.IntN(len(present))].ID)
	}
}

// delete unplugs a VM before or after its port is deleted, as either happens under Nova.
func (c *churn) delete(s site, kind collection, id string) {
	if leave := c.leave[id]; leave != nil {
		delete(c.leave, id)
		if c.random.IntN(2) == 0 {
			leave(s)
		} else {
			defer leave(s)
		}
	}
	s.request(http.MethodDelete, kind.path+"/"+id, nil, nil)
}

func (c *churn) addGroup(s site) bool {
	c.makeRoom(s, securityGroups, 4, c.deleteGroup)
	s.addGroup()
	return true
}

func (c *churn) deleteGroup(s site, kind collection, id string) {
	for _, port := range c.list(s, vmPorts) {
		if slices.Contains(port.Groups, id) {
			rest := slices.DeleteFunc(port.Groups, func(group string) bool { return group == id })
			s.updatePort(&vm{id: port.ID}, ports.UpdateOpts{SecurityGroups: &rest})
		}
	}
	c.delete(s, kind, id)
}

func (c *churn) someGroups(s site) []string {
	groups := []string{}
	for _, group := range append(c.list(s, securityGroups), resource{ID: c.openGroup}) {
		if c.random.IntN(3) > 0 {
			groups = append(groups, group.ID)
		}
	}
	return groups
}

func (c *churn) addRule(s site) bool {
	groups := c.list(s, securityGroups)
	group, found := draw(c.random, groups)
	if !found {
		return false
	}
	rule := rules.CreateOpts{
		Description: "churn", Protocol: rules.ProtocolUDP,
		PortRangeMin: probePort - c.random.IntN(100), PortRangeMax: probePort + c.random.IntN(100),
	}
	switch remote, _ := draw(c.random, groups); c.random.IntN(4) {
	case 0:
		rule.RemoteIPPrefix = "10.0.0.0/8"
	case 1:
		rule.RemoteGroupID = c.openGroup
	default:
		rule.RemoteGroupID = remote.ID
	}
	s.allow(group.ID, rule)
	return true
}

// boot does not wait for the port. The VM sends to the outside and to a neighbour.
func (c *churn) boot(s site) bool {
	c.makeRoom(s, vmPorts, 8, c.delete)
	n, _ := draw(c.random, c.soak.all)
	network, _ := draw(c.random, c.networks)
	port := s.createPort(n, network, ports.CreateOpts{SecurityGroups: new(c.someGroups(s))})
	lock := c.soak.switches[n]
	var v *vm
	func() {
		lock.Lock()
		defer lock.Unlock()
		v = s.plug(n, network, port)
	}()
	s.addSink(v.Namespace)
	stops := []func(){s.trickle(v.Namespace, lab.OutsideAddress.Addr())}
	if neighbour, found := draw(c.random, c.residents[network]); found {
		stops = append(stops, s.trickle(v.Namespace, neighbour.ip))
	}
	c.residents[network] = append(c.residents[network], v)
	c.leave[v.id] = func(s site) {
		for _, stop := range stops {
			stop()
		}
		c.residents[network] = slices.DeleteFunc(c.residents[network], func(other *vm) bool { return other == v })
		lock.Lock()
		defer lock.Unlock()
		s.Must(v.Unplug(s.Context()))
	}
	return true
}

func (c *churn) updatePort(s site) bool {
	port, found := draw(c.random, c.list(s, vmPorts))
	if !found {
		return false
	}
	pairs := []ports.AddressPair{}
	for i := range c.random.IntN(3) {
		pairs = append(pairs, ports.AddressPair{IPAddress: fmt.Sprintf("10.9.%d.%d", i, c.random.IntN(250))})
	}
	s.updatePort(&vm{id: port.ID}, ports.UpdateOpts{
		SecurityGroups: new(c.someGroups(s)), AllowedAddressPairs: &pairs, AdminStateUp: new(c.random.IntN(4) > 0),
	})
	return true
}

// unrouted returns the spare networks that have no router.
func (c *churn) unrouted(s site) []*network {
	interfaces := c.list(s, routerInterfaces)
	return slices.DeleteFunc(slices.Clone(c.spare), func(n *network) bool {
		return slices.ContainsFunc(interfaces, func(port resource) bool { return port.Network == n.id })
	})
}

func (c *churn) addRouter(s site) bool {
	c.makeRoom(s, allRouters, len(c.spare), c.deleteRouter)
	network, found := draw(c.random, c.unrouted(s))
	if found {
		s.addRouter(network)
	}
	return found
}

func (c *churn) deleteRouter(s site, kind collection, id string) {
	for _, floating := range c.list(s, allFloatingIPs.where("router_id="+id)) {
		c.delete(s, allFloatingIPs, floating.ID)
	}
	// A server that died while it added an interface may have left a port which is none, and can go only last.
	var strays []resource
	for _, port := range c.list(s, routerInterfaces.where("device_id="+id)) {
		if s.attempt(func(s site) {
			s.request(http.MethodPut, "routers/"+id+"/remove_router_interface", fields{"port_id": port.ID}, nil)
		}) != nil {
			strays = append(strays, port)
		}
	}
	c.delete(s, kind, id)
	for _, port := range strays {
		c.delete(s, routerInterfaces, port.ID)
	}
}

// exposable picks a VM's port that is behind a router and has no floating IP.
func (c *churn) exposable(s site) (resource, bool) {
	unrouted, floatingIPs := c.unrouted(s), c.list(s, allFloatingIPs)
	return draw(c.random, slices.DeleteFunc(c.list(s, vmPorts), func(port resource) bool {
		return slices.ContainsFunc(unrouted, func(n *network) bool { return n.id == port.Network }) ||
			slices.ContainsFunc(floatingIPs, func(f resource) bool { return f.Port == port.ID })
	}))
}

func (c *churn) addFloatingIP(s site) bool {
	c.makeRoom(s, allFloatingIPs, 5, c.delete)
	port, found := c.exposable(s)
	if found {
		floating := s.addFloatingIP(port.ID)
		stop := s.trickle(s.Outside, floating.ip)
		c.leave[floating.id] = func(site) { stop() }
	}
	return found
}

// moveFloatingIP leads one nowhere if no port can take it.
func (c *churn) moveFloatingIP(s site) bool {
	floating, found := draw(c.random, c.list(s, allFloatingIPs))
	if found {
		port, _ := c.exposable(s)
		s.associate(floatingIP{id: floating.ID}, port.ID)
	}
	return found
}
