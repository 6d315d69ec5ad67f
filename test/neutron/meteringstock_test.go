//go:build e2e && stock

package neutron

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/set"
	"shunt/lab/labtest"
)

// lastReports returns the latest of each event, without what changes from one to the next.
func lastReports(notifications []notification) map[string]notification {
	last := map[string]notification{}
	for _, n := range notifications {
		n.ID, n.Payload = "", maps.Clone(n.Payload)
		for _, name := range []string{"pkts", "bytes", "time", "first_update", "last_update"} {
			_, n.Payload[name] = n.Payload[name].(float64)
		}
		last[n.Event] = n
	}
	return last
}

// labelRules returns those that choose packets, in no particular order.
func (m *metered) labelRules() (rules set.Of[string]) {
	for line := range strings.Lines(m.rules()) {
		if strings.Contains(line, "neutron-meter-r-") || strings.HasPrefix(line, "-A FORWARD") {
			rules.Add(line)
		}
	}
	return rules
}

// expectEveryEvent sends, waits for the reports of that, and returns the next ones.
func (m *metered) expectEveryEvent() map[string]notification {
	m.Helper()
	m.send()
	m.expectReports()
	before := len(m.notifications)
	m.Await(func() error { m.receive(); return labtest.Equal(len(m.notifications) >= before+10, true) })
	return lastReports(m.notifications[before:])
}

// expectStockToCount returns the stock agent's reports, or nil if this system's iptables keeps it from making them.
func (m *metered) expectStockToCount() map[string]notification {
	m.Helper()
	time.Sleep(2 * time.Second) // So long the fast path may go on.
	inside := []string{"ip", "netns", "exec", m.router.Namespace(), "iptables"}
	if _, readable := m.Try(m.node.Namespace, append(inside, "-L", "INPUT", "-n", "-Z")...); readable {
		return m.expectEveryEvent()
	}
	m.Log("iptables 1.8.11 refuses the command by which the stock agent reads its counters, so the test reads them")
	m.send()
	m.Must(labtest.Contains(m.Command(m.node.Namespace, append(inside, "-vS", "neutron-meter-l-"+m.label[:12])...), "-c 100 2900"))
	return nil
}

func TestMeteringPassesBetweenStockAndShunt(t *testing.T) {
	const granular = "[DEFAULT]\ngranular_traffic_data = true\n"
	stock, shunt := stockMetering.with(granular), shuntMetering.with(granular)
	m := newMetered(newSite(t), shuntL2, shuntL3)
	m.awaitHits(m.node, m.exchange)
	m.addLabel()
	m.start(m.node, stock)
	m.awaitRules()
	stockReports, stockRules := m.expectStockToCount(), m.labelRules()

	m.Log("Shunt takes over, with what the stock agent's rules have counted meanwhile")
	m.stop(m.node, stock)
	m.send()
	m.start(m.node, shunt)
	m.awaitSync(m.node, shunt)
	reports := m.expectEveryEvent()
	if diff := cmp.Diff(stockReports, reports); diff != "" && stockReports != nil || len(reports) != 5 {
		t.Errorf("%d kinds of report; -stock +Shunt:\n%s", len(reports), diff)
	}
	if diff := cmp.Diff(stockRules, m.labelRules()); diff != "" {
		t.Errorf("-stock +Shunt:\n%s", diff)
	}

	m.Log("the stock agent returns, and reports nothing a second time")
	m.stop(m.node, shunt)
	m.start(m.node, stock)
	m.Await(func() error { return labtest.Equal(strings.Contains(m.rules(), "shunt counter"), false) })
	// A stock agent that cannot read a router's counters forgets the router, and would not remove its label.
	if m.expectStockToCount() == nil {
		m.swap(m.node, stock, shunt)
	}
	m.removeLabel()
	m.awaitHits(m.node, m.exchange)
}
