//go:build e2e && soak

package neutron

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/layer3/routers"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/lab"
	"shunt/lab/labtest"
)

// Debian's oslo.messaging has none of the transient queues' options. Where it cannot be the peer, a plain client
// declares what later releases do: RabbitMQ refuses that unless Shunt's declaration is the same.
func TestBrokerFeatures(t *testing.T) {
	s := newBareSite(t)
	files := s.newPKI("broker")
	s.Must(s.controller.WriteFile(lab.StateDir+"/rabbitmq.conf", fmt.Sprintf(certificateBrokerConfig, files.ca, files.certificate, files.key)))
	s.Must(s.controller.WriteFile(lab.StateDir+"/plugins", "[rabbitmq_auth_mechanism_ssl].\n"))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	s.Must(s.controller.StartBroker(ctx))

	s.run("transient quorum queues", site.testTransientQuorumQueues)
	s.run("stream fanout", site.testStreamFanout)
	s.run("queue names", site.testQueueNames)
	s.run("exchanges that are not durable yet", site.testExchangesThatAreNotDurable)
	s.run("a server that ignores the transient options", site.testServerThatIgnoresTheOptions)
	s.run("compression", site.testCompression)
	s.run("options in the URL", func(s site) { s.testOptionsInTheURL(files) })
}

func TestSwitchFeaturesBesideTheStockAgent(t *testing.T) {
	const options = withL2Population + withEveryTunnelType + withQoS
	c := trio{site: newSite(t)}
	c.stock, c.first, c.second = c.addNodeWith(options, stockL2), c.addNodeWith(options, shuntL2), c.addNodeWith(options, shuntL2)
	c.group = c.addOpenGroup()
	for _, feature := range []struct {
		name string
		test func(trio)
	}{
		{"heartbeat", trio.testHeartbeat},
		{"network types", trio.testNetworkTypes},
		{"changed segmentation id", trio.testChangedSegmentationID},
		{"several segments", trio.testSeveralSegments},
		{"QoS", trio.testQoS},
		{"trunk", trio.testTrunk},
		{"live migration", trio.testLiveMigration},
	} {
		c.run(feature.name, func(s site) { feature.test(trio{s, c.first, c.second, c.stock, c.group}) })
	}
}

func TestSwitchOutlivesABrokerRestart(t *testing.T) {
	p := newPair(t, true)
	revoke := p.allow(p.servers, rules.CreateOpts{})
	p.addSink(p.server.Namespace)
	p.withoutLoss(func() {
		labtest.Value(p.controller.Rabbitmqctl(t.Context(), "stop_app"))(t)
		func() {
			defer func() { labtest.Value(p.controller.Rabbitmqctl(t.Context(), "start_app"))(t) }()
			// One agent sits the outage out, and the other starts in it.
			p.near.running[shuntL2].Kill()
			p.start(p.near, shuntL2)
			for _, n := range []*node{p.near, p.far} {
				p.AwaitThat("status names the outage", func() error {
					status, err := n.status(t.Context(), shuntL2)
					return cmp.Or(err, labtest.Contains(status.Source.Error, "connection refused"))
				})
			}
		}()
		p.awaitSync(p.near, shuntL2)
		p.awaitSync(p.far, shuntL2)
	}, p.openFlow(p.client.Namespace, p.server.ip))
	p.talk(p.boot(p.near, p.network, p.clients), p.server)
	p.cutBy(revoke)

	for _, n := range []*node{p.near, p.far} {
		if log := n.running[shuntL2].Log(); strings.Contains(log, "s3cr") {
			t.Errorf("the password is in the log:\n%s", log)
		}
	}
}

func TestRoutersFollowTheSchedulerWhileTheAgentIsAway(t *testing.T) {
	r := newRouted(t, shuntL2, shuntL3)
	f := r.addFloatingIP(r.a.id)
	r.enter(f, r.a)
	r.start(r.compute, shuntL3)
	r.awaitSync(r.compute, shuntL3)
	move := func(from, to *node) {
		r.Must(agents.RemoveL3Router(t.Context(), r.api, labtest.Value(r.agentID(from, shuntL3))(t), r.router.ID).ExtractErr())
		r.Must(agents.ScheduleL3Router(t.Context(), r.api, labtest.Value(r.agentID(to, shuntL3))(t),
			agents.ScheduleL3RouterOpts{RouterID: r.router.ID}).ExtractErr())
	}
	expectOn := func(here, gone *node) {
		t.Helper()
		r.AwaitThat("the router is only on "+here.Name, func() error {
			return errors.Join(labtest.Equal(here.hasRouter(r.router.ID), true), labtest.Equal(gone.hasRouter(r.router.ID), false))
		})
		r.enter(f, r.a)
		r.talk(r.a, r.b)
	}

	t.Log("the agent is stopped")
	r.stop(r.gateway, shuntL3)
	move(r.gateway, r.compute)
	// Otherwise the agent would learn of the move from its queue, and not from its own sync.
	labtest.Value(r.amqpChannel().QueuePurge("l3_agent."+r.gateway.Name, false))(t)
	r.Must(labtest.Equal(r.gateway.hasRouter(r.router.ID), true))
	r.start(r.gateway, shuntL3)
	expectOn(r.compute, r.gateway)

	t.Log("the agent is cut off")
	heal := r.partition(r.compute, shuntL3)
	move(r.compute, r.gateway)
	labtest.Value(r.amqpChannel().QueuePurge("l3_agent."+r.compute.Name, false))(t)
	r.Must(labtest.Equal(r.compute.hasRouter(r.router.ID), true))
	heal()
	expectOn(r.gateway, r.compute)

	t.Log("the router is disabled")
	labtest.Value(routers.Update(t.Context(), r.api, r.router.ID, routers.UpdateOpts{AdminStateUp: new(false)}).Extract())(t)
	r.AwaitThat("the router is gone", func() error { return labtest.Equal(r.gateway.hasRouter(r.router.ID), false) })
	r.Must(labtest.Contains(r.probe("l3_agent", r.gateway.Name, "pod_health_ping"), "does not support RPC method"))
}

func TestSwitchBesideTheStockAgentWithoutL2Population(t *testing.T) { testSwitchBesideStock(t, false) }
