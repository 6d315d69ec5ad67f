//go:build e2e

package neutron

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/lab"
	"shunt/lab/labtest"
)

func TestServerHearsOfReplugsAndOfADeadSwitch(t *testing.T) {
	s := newSite(t)
	agent := shuntL2.unaccelerated().with("[agent]\nreport_interval = 1\n")
	n := s.addNode(true, agent)
	v := s.boot(n, s.addNetwork(false, "10.1.0.0/24"), s.addGroup())
	port := func(s site) *ports.Port { return labtest.Value(ports.Get(s.Context(), s.api, v.id).Extract())(s) }
	// Only a change of status raises the revision, and Nova is told of each.
	replug := func(s site, stopped bool) {
		s.awaitPortStatus(v, "ACTIVE")
		before := port(s).RevisionNumber
		if stopped {
			s.stop(n, agent)
		}
		labtest.Value(n.Run(s.Context(), "ovs-vsctl", "--if-exists", "del-port", v.Device, "--", "add-port", lab.IntegrationBridge, v.Device,
			"--", "set", "Interface", v.Device, "external_ids:iface-id="+v.id))(s)
		if stopped {
			s.start(n, agent)
		}
		s.AwaitThat("the port has gone down and come up", func() error {
			if now := port(s); now.RevisionNumber < before+2 || now.Status != "ACTIVE" {
				return fmt.Errorf("it is %s at revision %d, and was ACTIVE at %d", now.Status, now.RevisionNumber, before)
			}
			return nil
		})
	}
	t.Run("deleted and added at once", func(t *testing.T) { replug(siteOf(s.cloud, t), false) })
	t.Run("replugged while no agent runs", func(t *testing.T) { replug(siteOf(s.cloud, t), true) })
	t.Run("dead switch", func(t *testing.T) {
		s := siteOf(s.cloud, t)
		s.awaitPortStatus(v, "ACTIVE")
		before := port(s).RevisionNumber
		s.crash(n, agent)
		heartbeat := func() string {
			return strings.TrimSpace(labtest.Value(s.controller.SQL(t.Context(), "select heartbeat_timestamp from agents where host = '"+n.Name+"'"))(t))
		}
		n.VSwitchd.Kill()
		last, since := heartbeat(), time.Now()
		s.AwaitThat("four heartbeats are missed", func() error {
			if now := heartbeat(); now != last {
				last, since = now, time.Now()
			}
			return labtest.Equal(time.Since(since) > 4*time.Second, true)
		})
		s.Must(n.StartVSwitchd(t.Context()))
		s.AwaitThat("heartbeats resume", func() error { return labtest.Equal(heartbeat() != last, true) })
		s.awaitSync(n, agent)
		if port(s).RevisionNumber != before {
			t.Error("a restart of the agent or of ovs-vswitchd has changed the port's status")
		}
	})
}
