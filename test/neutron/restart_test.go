//go:build e2e

package neutron

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/admin"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// BenchmarkRouterRestart times a restart of each L3 agent, from the start of its process until it has been through
// every router. Both find the same routers already built, by themselves, on the same node with the same L2 agent.
func BenchmarkRouterRestart(b *testing.B) {
	const count = 20
	s := newSite(b)
	labtest.Binary(b)
	n := s.addNode(true, shuntL2, stockL3)
	var ids []string
	var floatingIPs []floatingIP
	for i := range count {
		network := s.addNetwork(false, fmt.Sprintf("10.%d.0.0/24", i+1))
		ids = append(ids, s.addRouter(network).ID)
		port := labtest.Value(ports.Create(b.Context(), s.api, ports.CreateOpts{NetworkID: network.id}).Extract())(b)
		floatingIPs = append(floatingIPs, s.addFloatingIP(port.ID))
	}
	for _, f := range floatingIPs {
		s.awaitFloatingIPStatus(f, "ACTIVE")
	}
	s.stop(n, stockL3)

	inSync := map[program]func() error{
		stockL3: func() error {
			log := n.running[stockL3].Log()
			for _, id := range ids {
				if labtest.Contains(log, "Finished a router update for "+id) != nil {
					return fmt.Errorf("router %s is not finished", id)
				}
			}
			return nil
		},
		shuntL3: func() error {
			status, err := n.RoutingStatus(b.Context())
			if err != nil {
				return err
			}
			up := 0
			for _, router := range status.Routers {
				if router.State == admin.RouterUp && router.Gateway && router.Interfaces == 1 && router.FloatingIPs == 1 {
					up++
				}
			}
			return labtest.Equal(status.Sync.InSync && up == count, true)
		},
	}
	run := func(p program) time.Duration {
		ctx, cancel := context.WithTimeout(b.Context(), 5*patience)
		defer cancel()
		s.awaitSync(n, shuntL2)
		started := time.Now()
		s.start(n, p)
		defer s.stop(n, p)
		s.Must(controller.AwaitProcess(ctx, n.running[p], inSync[p]))
		return time.Since(started)
	}
	total := map[program]time.Duration{}
	for b.Loop() {
		for _, p := range []program{stockL3, shuntL3} {
			// The first run takes the routers over from the other agent, which is not a restart.
			run(p)
			total[p] += run(p)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(total[stockL3].Seconds()/float64(b.N), "stock-s")
	b.ReportMetric(total[shuntL3].Seconds()/float64(b.N), "shunt-s")
	b.ReportMetric(float64(total[stockL3])/float64(total[shuntL3]), "stock/shunt")
}
