//go:build e2e

package trace

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"shunt/agent/diagnose/top"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/lab/labtest"
)

// testTop has what TestOperatorsView in test/neutron lacks: a trunk, the hybrid firewall and a distributed router.
func (c *tracer) testTop(test *testing.T) {
	t := labtest.For(test)
	t.Serve(c.hosts["near"], "near", 4060, "udp")
	fromTrunk := labtest.Value(t.Probe(c.hosts["parent"], "udp", "10.1.0.12:4060", labtest.Patience))(t)
	toFloating := labtest.Value(t.Probe(c.hosts["outside"], "udp", "203.0.113.12:4060", labtest.Patience))(t)
	var rounds atomic.Int64
	defer t.Background(func(ctx context.Context) {
		for ticks := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-ticks {
			fresh, err := t.Probe(c.hosts["client"], "udp", "10.1.0.12:4060", time.Second)
			if err == nil && errors.Join(fresh.Close(), fromTrunk.ExchangeWithin(time.Second), toFloating.ExchangeWithin(time.Second)) == nil {
				rounds.Add(1)
			}
		}
	})()
	t.Await(func() (wrong error) {
		var report top.Report
		began, before := time.Now(), rounds.Load()
		t.Must(json.Unmarshal([]byte(labtest.Value(c.node.Shunt(t.Context(), "top", "--json"))(t)), &report))
		rate := float64(rounds.Load()-before) / time.Since(began).Seconds()
		got := map[string]float64{}
		for _, p := range report.Ports {
			got[string(p.Name)+" sent"], got[string(p.Name)+" new"] = p.Sent.Packets, p.NewConnections
		}
		for _, r := range report.Routers {
			got[string(r.Name)] = r.Packets
		}
		for what, want := range map[string]float64{"near sent": 3, "near new": 1, "client new": 1, "parent sent": 1, "child sent": 0, "edge": 2} {
			if each, listed := got[what]; !listed || rate == 0 || each/rate < 0.75*want || each/rate > 1.3*want+0.05 {
				wrong = fmt.Errorf("%s: got %.1f a second, want %.1f, in %+v", what, each, want*rate, report)
			}
		}
		return wrong
	})

	// For a port without a device on the node, top asks OVS.
	switchd := ovs.NewSwitchd(model.OVSSettings{RunDir: c.node.Path("/run/openvswitch")})
	count := labtest.Value(switchd.PortCounts(t.Context(), c.Datapath))(t)["qvonear"]
	if count.RxPackets == 0 || count.TxPackets == 0 || count.RxBytes < 42*count.RxPackets || count.TxBytes < 42*count.TxPackets {
		t.Errorf("OVS has counted %+v", count)
	}
}
