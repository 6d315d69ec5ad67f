//go:build e2e && stock

package neutron

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/portforwarding"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// The server takes long to make a router with its VMs, so two routers take turns at being each kind.
func TestRoutersOfEveryKind(t *testing.T) {
	c := newRoutedCloud(t)
	c.stage("legacy and DVR beside stock", c.testEveryRoute)
	c.run("live migration", c.testLiveMigration)
	c.stage("conversion to HA", c.testConversionToHA)
	c.stage("HA and DVR+HA beside stock", c.testEveryRoute)
	c.stage("under a stock primary", c.testStockPrimary)
	c.stage("takeover", c.testTakeover)
	c.run("central floating IPs", c.testCentralFloatingIPs)
	c.stage("reboot", c.testReboot)
	c.stage("conversion from HA", func(s site) {
		c.disableRouters(s)
		c.convert(s)
		c.expectPlacement(s, c.central, c.peer, c.compute)
		c.expectTraffic(s)
	})
}

func (c *routedCloud) testEveryRoute(s site) {
	for _, state := range []string{"off", "on"} {
		s.run("fast path "+state, func(s site) {
			s.switchFastPath(state, c.central, c.compute)
			if c.expectTraffic(s); !s.Failed() {
				c.expectRouting(s, state == "on")
			}
		})
		if s.Failed() {
			return
		}
	}
}

func (c *routedCloud) expectPrimary(s site, primary *node, backups ...*node) {
	s.Helper()
	for _, pr := range c.projects {
		s.awaitHAStates(pr, primary, backups...)
	}
}

// expectRouting checks who does the routing on those routes that can be accelerated.
func (c *routedCloud) expectRouting(s site, fast bool) {
	for _, pr := range c.projects {
		router := c.central
		if pr.distributed {
			router = c.compute
		}
		routes := s.routes(pr)
		for _, name := range []string{"east-west on compute", "east-west to peer", "floating IP into compute", "floating IP out of compute"} {
			s.run(pr.String()+" "+name, func(s site) { s.awaitRouting(router, pr, fast, s.follow(routes[name]).Exchange) })
		}
	}
}

// testCentralFloatingIPs covers each kind of floating IP that a distributed router serves from its central part.
func (c *routedCloud) testCentralFloatingIPs(s site) {
	inner := s.addNodeWith(withDVR("dvr_no_external"), shuntL2, shuntL3)
	pr := c.project(routerKind{distributed: true, ha: true})
	v := c.addVM(s, inner, pr.first)
	own := s.addFloatingIP(v.id)

	unbound := labtest.Value(ports.Create(s.Context(), s.api, ports.CreateOpts{NetworkID: pr.second.id}).Extract())(s)
	holder, shared := pr.onCompute.hidden, netip.MustParseAddr(unbound.FixedIPs[0].IPAddress)
	s.Must(holder.AddAddress("lo", netip.PrefixFrom(shared, shared.BitLen())))
	s.updatePort(holder, ports.UpdateOpts{AllowedAddressPairs: &[]ports.AddressPair{{IPAddress: shared.String()}}})
	virtual, forwarder := s.addFloatingIP(unbound.ID), s.addFloatingIP("")
	labtest.Value(portforwarding.Create(s.Context(), s.api, forwarder.id, portforwarding.CreateOpts{
		Protocol: "tcp", ExternalPort: probePort, InternalPort: probePort, InternalPortID: holder.id, InternalIPAddress: holder.ip.String(),
	}).Extract())(s)

	routes := map[string]route{
		"into a node without external network": s.inbound(own, v),
		"out of that node":                     outbound(v, own.ip),
		"east-west to that node":               between(holder, v),
		"on an unbound port":                   s.inbound(virtual, holder),
		"port forwarding":                      s.inbound(forwarder, holder),
	}
	tests := map[string]func(site){}
	for name, r := range routes {
		tests[name] = func(s site) { s.follow(r) }
	}
	s.together(tests)
	s.Must(labtest.Equal(inner.hasNamespace(model.NetworkID(s.externalNetwork().id).FloatingNamespace()), false))

	s.Must(ports.Delete(s.Context(), s.api, v.id).ExtractErr())
	s.AwaitThat("the router has left with its last port", func() error { return labtest.Equal(inner.hasNamespace(pr.id.Namespace()), false) })
}

func (c *routedCloud) testLiveMigration(s site) {
	pr := c.project(routerKind{distributed: true})
	port := s.createPort(c.compute, pr.first, ports.CreateOpts{SecurityGroups: &[]string{c.group}})
	v := s.plug(c.compute, pr.first, port)
	f := s.addFloatingIP(v.id)
	s.follow(s.inbound(f, v))
	update := func(change fields) { s.request(http.MethodPut, "ports/"+v.id, fields{"port": change}, nil) }

	update(fields{"binding:profile": fields{"migrating_to": c.central.Name}})
	s.AwaitThat("the destination is prepared", func() error {
		routes, err := c.central.Run(s.Context(), "ip", "-n", model.NetworkID(s.externalNetwork().id).FloatingNamespace(), "route")
		return errors.Join(err, labtest.Contains(routes, f.ip.String()+" via "))
	})
	s.Must(labtest.Value(s.dial(s.Outside, probeAddress(f.ip)))(s).Exchange())

	s.Must(v.Unplug(s.Context()))
	v = s.plug(c.central, pr.first, port)
	update(fields{"binding:host_id": c.central.Name, "binding:profile": fields{}})
	s.follow(s.inbound(f, v))
	s.follow(between(pr.onPeer.exposed, v))
	s.follow(between(pr.onCompute.hidden, v))
	s.Must(ports.Delete(s.Context(), s.api, v.id).ExtractErr())
}

// testStockPrimary has the stock node take over the HA routers, and Shunt join them again as the backup.
func (c *routedCloud) testStockPrimary(s site) {
	for _, pr := range c.projects {
		s.unschedule(pr, c.central)
	}
	c.expectPrimary(s, c.peer)
	for _, pr := range c.projects {
		s.AwaitThat("the central part has left", func() error {
			_, err := c.central.keepalived(pr)
			return errors.Join(labtest.Equal(err != nil, true), labtest.Equal(c.central.hasNamespace(pr.id.SNATNamespace()), false))
		})
		s.schedule(pr, c.central)
	}
	c.expectPrimary(s, c.peer, c.central)
	c.expectTraffic(s)
}

// describeVRRP returns what a restart or a reload of the router's keepalived would change.
func (s site) describeVRRP(n *node, pr *project) string {
	s.Helper()
	namespace := pr.id.Namespace()
	if pr.distributed {
		namespace = pr.id.SNATNamespace()
	}
	return s.Shell(n.Namespace, `cat "$1".pid.keepalived "$1"/keepalived.conf; ip -n "$2" route`, lab.StateDir+"/ha_confs/"+string(pr.id), namespace)
}

// testTakeover replaces the stock agents on the primary. No node displaces a primary, so a failover would last.
func (c *routedCloud) testTakeover(s site) {
	s.addSink(s.Outside)
	var flows []flow
	var connections []*labtest.Probe
	daemons := map[*project]string{}
	for _, pr := range c.projects {
		s.addSink(pr.onPeer.exposed.Namespace)
		flows = append(flows, s.openFlow(s.Outside, pr.onPeer.floating.ip), s.openFlow(pr.onCompute.exposed.Namespace, pr.onPeer.exposed.ip),
			s.openFlow(pr.onCompute.hidden.Namespace, lab.OutsideAddress.Addr()))
		for _, r := range s.routes(pr) {
			connections = append(connections, s.follow(r))
		}
		daemons[pr] = s.describeVRRP(c.peer, pr)
	}
	s.withoutLoss(func() {
		s.stop(c.peer, stockL3)
		s.stop(c.peer, stockL2)
		// With the states wrong on record, only a report from the new agent can put them right.
		labtest.Value(s.controller.SQL(s.Context(), "update ha_router_agent_port_bindings set state = 'standby'"))(s)
		for _, p := range []program{shuntL2, shuntL3} {
			c.start(c.peer, p)
			s.awaitSync(c.peer, p)
		}
		c.expectPrimary(s, c.peer, c.central)
	}, flows...)
	for _, connection := range connections {
		s.Must(connection.Exchange())
	}
	for pr, before := range daemons {
		s.Must(labtest.Equal(s.describeVRRP(c.peer, pr), before))
	}
	s.AwaitThat("the stock agent's monitors have gone", func() error {
		monitors, _ := s.Try(c.peer.Namespace, "sh", "-c", "pgrep -a -f 'keepalived-state-chang[e]|monito[r] address' || true")
		return labtest.Equal(monitors, "")
	})
	c.expectTraffic(s)

	s.Log("the server takes the primary's agent for dead")
	labtest.Value(s.controller.SQL(s.Context(), "update ha_router_agent_port_bindings set state = 'standby'"))(s)
	// A heartbeat that is under way overwrites the time, without the server having read it.
	s.AwaitThat("the agent hears that it is revived", func() error {
		notYet := labtest.Contains(c.peer.running[shuntL3].Log(), "agent_status=revived")
		if notYet != nil {
			labtest.Value(s.controller.SQL(s.Context(), "update agents set heartbeat_timestamp = '2000-01-01' where host = '"+c.peer.Name+"' and topic = 'l3_agent'"))(s)
		}
		return notYet
	})
	c.expectPrimary(s, c.peer, c.central)
}

// testReboot has the backup's L3 agent return to an empty node before its L2 agent does. The server still has its HA
// ports as ACTIVE, and a keepalived that was started on that word would hear no primary and become a second one.
func (c *routedCloud) testReboot(s site) {
	tidy := shuntL3.with("[DEFAULT]\ncleanup_on_shutdown = true\n")
	s.swap(c.central, shuntL3, tidy)
	s.stop(c.central, shuntL2)
	s.stop(c.central, tidy)
	expectPorts := func(pr *project, want string) {
		s.Helper()
		s.AwaitThat("the HA port is "+want, func() error {
			var reply struct{ Ports []struct{ Status string } }
			s.request(http.MethodGet, fmt.Sprintf("ports?device_id=%s&device_owner=%s&binding:host_id=%s", pr.id, model.OwnerVRRP, c.central.Name), nil, &reply)
			return labtest.Equal(fmt.Sprint(reply.Ports), "[{"+want+"}]")
		})
	}
	for _, pr := range c.projects {
		expectPorts(pr, "ACTIVE")
	}

	c.start(c.central, shuntL3)
	s.awaitSync(c.central, shuntL3)
	for _, pr := range c.projects {
		expectPorts(pr, "DOWN")
		if _, err := c.central.keepalived(pr); err == nil {
			s.Errorf("the %s router has a keepalived before its port is wired", pr)
		}
	}
	c.start(c.central, shuntL2)
	c.expectPrimary(s, c.peer, c.central)
	c.expectTraffic(s)
}

func (s site) updateRouter(pr *project, change fields) {
	s.Helper()
	s.request(http.MethodPut, "routers/"+string(pr.id), fields{"router": change}, nil)
}

// convert turns each router, which must be disabled, into the kind that it has nothing in common with.
func (c *routedCloud) convert(s site) {
	s.Helper()
	for _, pr := range c.projects {
		pr.ha, pr.distributed = !pr.ha, !pr.distributed
		s.updateRouter(pr, fields{"ha": pr.ha, "distributed": pr.distributed})
		s.updateRouter(pr, fields{"admin_state_up": true})
	}
}

func (c *routedCloud) disableRouters(s site) {
	s.Helper()
	for _, pr := range c.projects {
		s.updateRouter(pr, fields{"admin_state_up": false})
	}
}

// testConversionToHA keeps the stock node from the scheduler until Shunt is the primary.
func (c *routedCloud) testConversionToHA(s site) {
	enablePeer := func(up bool) {
		s.request(http.MethodPut, "agents/"+s.l3AgentID(c.peer), fields{"agent": fields{"admin_state_up": up}}, nil)
	}
	c.disableRouters(s)
	// The stock agent cannot convert a router that it still has.
	dvr := c.project(routerKind{distributed: true})
	s.AwaitThat("the stock agent has removed its router", func() error { return labtest.Equal(c.peer.hasRouter(string(dvr.id)), false) })
	// The server withdraws no l2population entry for an interface that is distributed by the time that it goes down,
	// and a stock node that keeps the entry sends its gateway's traffic into a tunnel.
	s.AwaitThat("the legacy router's interfaces are down", func() error {
		var reply struct{ Ports []struct{ Status string } }
		s.request(http.MethodGet, "ports?device_owner=network:router_interface&device_id="+string(c.project(routerKind{}).id), nil, &reply)
		return labtest.Equal(fmt.Sprint(reply.Ports), "[{DOWN} {DOWN}]")
	})
	enablePeer(false)
	c.convert(s)
	c.expectPrimary(s, c.central)
	enablePeer(true)
	for _, pr := range c.projects {
		s.schedule(pr, c.peer)
	}
	c.expectPrimary(s, c.central, c.peer)
	c.expectPlacement(s, c.central, c.compute)
}

// expectPlacement waits until each node has its part of each router, and no more.
func (c *routedCloud) expectPlacement(s site, nodes ...*node) {
	s.Helper()
	for _, pr := range c.projects {
		s.AwaitThat("the "+pr.String()+" router is where it belongs", func() (errs error) {
			hosts := s.hosts(pr)
			for _, n := range nodes {
				_, scheduled := hosts[n.Name]
				_, noKeepalived := n.keepalived(pr)
				got := [...]bool{n.hasNamespace(pr.id.Namespace()), n.hasNamespace(pr.id.SNATNamespace()), noKeepalived == nil}
				want := [...]bool{scheduled || pr.distributed && n != c.central, scheduled && pr.distributed, scheduled && pr.ha}
				if got != want {
					errs = errors.Join(errs, fmt.Errorf("%s has namespace, SNAT namespace and keepalived %v, want %v", n.Name, got, want))
				}
			}
			return errs
		})
	}
}
