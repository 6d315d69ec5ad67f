//go:build e2e

package neutron

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/portforwarding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const outsideName = "outside"

var outsideProbe = probeAddress(lab.OutsideAddress.Addr())

// routed is a router between two networks. VM a is on the router's node, and VM b on another.
type routed struct {
	site
	gateway, compute *node
	router           *routers.Router
	a, b             *vm
}

func newRouted(t *testing.T, l2, l3 program) routed {
	t.Helper()
	r := routed{site: newSite(t)}
	r.gateway, r.compute = r.addNode(true, l2, l3), r.addNode(true, shuntL2)
	first, second := r.addNetwork(false, "10.1.0.0/24", "2001:db8:1::/64"), r.addNetwork(false, "10.2.0.0/24", "2001:db8:2::/64")
	r.router = r.addRouter(first, second)
	group := r.addOpenGroup()
	r.a, r.b = r.boot(r.gateway, first, group), r.boot(r.compute, second, group)
	r.serve(r.Outside, outsideName)
	return r
}

func (r routed) snatAddress() netip.Addr {
	return netip.MustParseAddr(r.router.GatewayInfo.ExternalFixedIPs[0].IPAddress)
}

func (r routed) enter(f floatingIP, to *vm) {
	r.Helper()
	r.reach(r.Outside, probeAddress(f.ip), to.id, lab.OutsideAddress.Addr())
}

func (r routed) testExtraRoute(s site) {
	behind := netip.MustParsePrefix("198.51.100.7/32")
	s.Must(r.b.AddAddress("lo", behind))
	s.updatePort(r.b, ports.UpdateOpts{AllowedAddressPairs: &[]ports.AddressPair{{IPAddress: behind.String()}}})
	setRoutes := func(routes ...routers.Route) {
		routes = append([]routers.Route{}, routes...)
		labtest.Value(routers.Update(s.Context(), s.api, r.router.ID, routers.UpdateOpts{Routes: &routes}).Extract())(s)
	}
	setRoutes(routers.Route{DestinationCIDR: "198.51.100.0/24", NextHop: r.b.ip.String()})
	connection := s.reach(r.a.Namespace, probeAddress(behind.Addr()), r.b.id, r.a.ip)
	setRoutes()
	s.awaitCut(r.a.Namespace, connection)
}

func (r routed) testPortForwarding(s site) {
	f := s.addFloatingIP("")
	forwarding := labtest.Value(portforwarding.Create(s.Context(), s.api, f.id, portforwarding.CreateOpts{
		Protocol: "tcp", ExternalPort: 2222, InternalPort: probePort, InternalPortID: r.b.id, InternalIPAddress: r.b.ip.String(),
	}).Extract())(s)
	s.reach(s.Outside, netip.AddrPortFrom(f.ip, 2222), r.b.id, lab.OutsideAddress.Addr())
	s.awaitFloatingIPStatus(f, "ACTIVE")
	labtest.Value(portforwarding.Update(s.Context(), s.api, f.id, forwarding.ID, portforwarding.UpdateOpts{ExternalPort: 2223}).Extract())(s)
	connection := s.reach(s.Outside, netip.AddrPortFrom(f.ip, 2223), r.b.id, lab.OutsideAddress.Addr())
	s.expectBlocked(s.Outside, netip.AddrPortFrom(f.ip, 2222))
	s.Must(portforwarding.Delete(s.Context(), s.api, f.id, forwarding.ID).ExtractErr())
	s.awaitCut(s.Outside, connection)
	s.awaitFloatingIPStatus(f, "DOWN")
}

// watchReports returns a function that waits for the next report of the floating IP's status. The API cannot show
// it, because a floating IP that moves is ACTIVE before and after.
func (s site) watchReports(f floatingIP) (awaitReport func()) {
	s.Helper()
	channel := s.amqpChannel()
	queue := labtest.Value(channel.QueueDeclare("", false, false, true, false, nil))(s).Name
	s.Must(channel.QueueBind(queue, "q-l3-plugin", "neutron", false, nil))
	calls := labtest.Value(channel.Consume(queue, "", true, false, false, false, nil))(s)
	return func() {
		s.Helper()
		for deadline := time.After(patience); ; {
			select {
			case call := <-calls:
				if body := string(call.Body); strings.Contains(body, "update_floatingip_statuses") && strings.Contains(body, f.id) {
					return
				}
			case <-deadline:
				s.Fatal("the status was not reported")
			}
		}
	}
}

func TestMovedFloatingIPLeavesTheOldVMBeforeItIsReported(t *testing.T) {
	r := newRouted(t, shuntL2, shuntL3)
	f := r.addFloatingIP(r.a.id)
	r.awaitFloatingIPStatus(f, "ACTIVE")
	oldVM, newVM := r.addSink(r.a.Namespace), r.addSink(r.b.Namespace)
	flow := r.openFlow(r.Outside, f.ip)
	r.awaitHits(r.gateway, flow.Exchange)

	awaitReport := r.watchReports(f)
	// Without traffic the flow's lease would run out by itself.
	stop := r.keepSending(flow)
	r.associate(f, r.b.id)
	awaitReport()
	stop()
	r.AwaitThat("the flow reaches the new VM", func() error {
		for range 20 {
			labtest.Value(flow.Write([]byte(late)))(t)
		}
		return labtest.Equal(newVM.late.Load() > 0, true)
	})
	r.Must(labtest.Equal(oldVM.late.Load(), 0))
	r.enter(f, r.b)
}

func TestRestartsLoseNoPacketOfAFloatingIP(t *testing.T) {
	r := newRouted(t, shuntL2, shuntL3)
	var flows []flow
	for _, v := range []*vm{r.a, r.b} {
		f := r.addFloatingIP(v.id)
		r.addSink(v.Namespace)
		r.enter(f, v)
		flows = append(flows, r.openFlow(r.Outside, f.ip))
	}
	connection := r.talk(r.a, r.b)
	r.withoutLoss(func() {
		r.crash(r.gateway, shuntL3)
		r.crash(r.gateway, shuntL2)
		r.stop(r.gateway, shuntL3)
		r.start(r.gateway, shuntL3)
		r.awaitSync(r.gateway, shuntL3)
		r.Must(connection.Exchange())
	}, flows...)
	r.awaitHits(r.gateway, flows[0].Exchange)
}

func (n *node) hasRouter(id string) bool { return n.hasNamespace(model.RouterID(id).Namespace()) }

func TestRoutersCarryTraffic(t *testing.T) { testRouters(t, shuntL2, shuntL3) }

func testRouters(t *testing.T, l2, l3 program) {
	r := newRouted(t, l2, l3)
	accelerated := func(s site, connection *labtest.Probe) {
		s.Helper()
		if l2 == shuntL2 && l3 == shuntL3 {
			s.awaitHits(r.gateway, connection.Exchange)
		}
	}
	r.run("east-west", func(s site) { accelerated(s, s.talk(r.a, r.b)) })
	r.run("SNAT", func(s site) { s.reach(r.b.Namespace, outsideProbe, outsideName, r.snatAddress()) })
	r.run("IPv6", func(s site) { s.reach(r.a.Namespace, probeAddress(r.b.ipv6), r.b.id, r.a.ipv6) })
	r.run("extra route", r.testExtraRoute)
	r.run("port forwarding", r.testPortForwarding)
	r.run("floating IP", func(s site) {
		f := s.addFloatingIP(r.a.id)
		s.awaitFloatingIPStatus(f, "ACTIVE")
		inbound := s.reach(s.Outside, probeAddress(f.ip), r.a.id, lab.OutsideAddress.Addr())
		accelerated(s, inbound)
		s.reach(r.a.Namespace, outsideProbe, outsideName, f.ip)
		s.run("hairpin", func(s site) {
			s.reach(r.a.Namespace, probeAddress(f.ip), r.a.id, f.ip)
			s.reach(r.b.Namespace, probeAddress(f.ip), r.a.id, r.snatAddress())
		})
		s.associate(f, "")
		s.awaitFloatingIPStatus(f, "DOWN")
		s.awaitCut(s.Outside, inbound)
	})
}
