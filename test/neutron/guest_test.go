//go:build e2e && guest

package neutron

import (
	"errors"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"

	"shunt/agent/model"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

const guestScript = "../../scripts/guest"

// Python is many times slower under emulation.
func init() { patience *= 3 }

// One node goes from the stock L2 agent to Shunt and back. TestTakeoverAndRollback has tunnels and routers too, but
// starts three times as many stock agents.
func TestKernelTakeoverAndRollback(t *testing.T) {
	o := takeover{site: newSite(t)}
	if !controller.InGuest() {
		o.controller.RunInGuest(t, guestScript)
		return
	}
	o.Must(labtest.Equal(o.Datapath, model.KernelDatapath))
	n := o.addNodeWith("[ovs]\novsdb_timeout = 60\n")
	o.start(n, stockL2)
	network, tcp, udp := o.addNetwork(false, "10.1.0.0/24"), o.addGroup(), o.addGroup()
	o.allow(tcp, rules.CreateOpts{Protocol: rules.ProtocolTCP})
	o.revoke = o.allow(udp, rules.CreateOpts{Protocol: rules.ProtocolUDP})
	o.awaitAlive(n, stockL2)
	client, server := o.boot(n, network, tcp), o.boot(n, network, tcp, udp)
	o.addSink(server.Namespace)
	busy, idle, datagrams := &traffic{site: o.site}, o.talk(client, server), o.openFlow(client.Namespace, server.ip)
	busy.repeat(slowly(o.talk(client, server).Exchange))

	o.Log("Shunt takes over")
	lossless := &traffic{site: o.site}
	lossless.repeat(slowly(datagrams.Exchange))
	o.swap(n, stockL2, shuntL2)
	lossless.end("datagrams during the takeover")
	o.awaitHits(n, datagrams.Exchange)
	o.awaitHits(n, idle.Exchange)
	opened := o.talk(client, server)
	o.awaitHits(n, opened.Exchange)

	o.Log("the stock agent returns, with the programs left attached")
	o.swap(n, shuntL2, stockL2)
	o.Must(errors.Join(idle.Exchange(), opened.Exchange()))
	o.talk(client, server)
	o.expectRevocation(datagrams)
	busy.end("exchanges over TCP")
}

// slowly leaves the guest's one processor to the agents.
func slowly(exchange func() error) func() error {
	return func() error {
		time.Sleep(200 * time.Millisecond)
		return exchange()
	}
}
