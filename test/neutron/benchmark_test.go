//go:build e2e

package neutron

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/security/rules"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

var (
	resultsPath = flag.String("results", os.DevNull, "the file to which BenchmarkAgainstStock writes JSON")
	rowPattern  = flag.String("rows", "", "a regular expression for the rows that BenchmarkAgainstStock is to measure")
)

const (
	// The ports that are plugged one by one and all at once. With the first of all, they make 58.
	singlePorts, burstPorts = 7, 50
	restartedRouters        = 20
	// stockPolling is the stock L2 agent's polling_interval.
	stockPolling = 2 * time.Second
	// settling is how long an agent is left alone before its memory is read.
	settling = 5 * time.Second
)

// comparison is one result. Only times and rates have the figures for server and CPU.
type comparison struct {
	Name        string  `json:"name"`
	Stock       float64 `json:"stock"`
	Shunt       float64 `json:"shunt"`
	Unit        string  `json:"unit"`
	StockServer float64 `json:"stock_server_share,omitzero"`
	ShuntServer float64 `json:"shunt_server_share,omitzero"`
	StockCPU    float64 `json:"stock_cpu,omitzero"`
	ShuntCPU    float64 `json:"shunt_cpu,omitzero"`
}

func rounded(value float64) float64 { return math.Round(value*1000) / 1000 }

func compareTimes(name string, stock, shunt lap) comparison {
	return comparison{
		Name: name, Stock: rounded(stock.wall), Shunt: rounded(shunt.wall), Unit: "s",
		StockServer: rounded(stock.server / stock.wall), ShuntServer: rounded(shunt.server / shunt.wall),
		StockCPU: rounded(stock.cpu), ShuntCPU: rounded(shunt.cpu),
	}
}

func compareMemory(name string, stock, shunt float64) comparison {
	return comparison{Name: name, Stock: rounded(stock), Shunt: rounded(shunt), Unit: "MiB"}
}

func median(laps []lap) lap {
	slices.SortFunc(laps, func(a, b lap) int { return cmp.Compare(a.wall, b.wall) })
	return laps[len(laps)/2]
}

// BenchmarkAgainstStock times the stock agents and Shunt's, one after the other, against one server.
func BenchmarkAgainstStock(b *testing.B) {
	controller.ServerLauncher = timedCallsScript + controller.ServerLauncher
	s := newSite(b)
	labtest.Value(s.controller.SQL(s.Context(), recordActivations))(s)
	// Both kinds of agent send heartbeats at the default interval.
	l2, l3 := shuntL2, shuntL3
	l2.options, l3.options = stockL2.options, stockL3.options

	wanted, results := labtest.Value(regexp.Compile(*rowPattern))(s), []comparison{}
	for _, part := range []struct {
		rows    []string
		measure func() []comparison
	}{
		{[]string{"l2-start", "plug-one", "plug-fifty", "l2-memory"}, func() []comparison { return s.compareSwitches(l2) }},
		{[]string{"l3-restart", "l3-memory"}, func() []comparison { return s.compareRouters(l2, l3) }},
		{[]string{"metadata-rate", "metadata-memory"}, func() []comparison { return s.compareMetadata(l2) }},
		{[]string{"dhcp-restart", "dhcp-port", "dhcp-memory"}, func() []comparison { return s.compareDHCP(l2) }},
	} {
		if slices.ContainsFunc(part.rows, wanted.MatchString) {
			results = append(results, slices.DeleteFunc(part.measure(), func(c comparison) bool { return !wanted.MatchString(c.Name) })...)
		}
	}
	if !strings.Contains(s.controller.Server.Log(), "\nserved ") {
		b.Fatal("the server has timed no call, so its share is unknown")
	}
	if len(results) == 0 {
		b.Fatalf("-rows %q names no row", *rowPattern)
	}
	text := labtest.Value(json.MarshalIndent(map[string][]comparison{"results": results}, "", "  "))(s)
	s.Must(os.WriteFile(*resultsPath, append(text, '\n'), 0o644))
}

func (s site) compareSwitches(l2 program) []comparison {
	s.warmServer(l2)
	stock, shunt := s.measureSwitch(stockL2), s.measureSwitch(l2)
	return []comparison{
		compareTimes("l2-start", stock.start, shunt.start),
		compareTimes("plug-one", stock.single, shunt.single),
		compareTimes("plug-fifty", stock.burst, shunt.burst),
		compareMemory("l2-memory", stock.mib, shunt.mib),
	}
}

func (s site) compareRouters(l2, l3 program) []comparison {
	routing := s.addRoutingNode(l2, l3)
	shuntRestart, shuntMiB := routing.measure(l3)
	stockRestart, stockMiB := routing.measure(stockL3)
	return []comparison{compareTimes("l3-restart", stockRestart, shuntRestart), compareMemory("l3-memory", stockMiB, shuntMiB)}
}

// warmServer has the server compile its queries, for which the first agent to be timed would otherwise pay.
func (s site) warmServer(l2 program) {
	n := s.addNode(true, l2)
	s.boot(n, s.addNetwork(false, "10.1.0.0/24"), s.addGroup())
	s.stop(n, l2)
}

type switchFigures struct {
	start, single, burst lap
	mib                  float64
}

// measureSwitch gives an L2 agent a node, a network and a security group of its own.
func (s site) measureSwitch(agent program) (figures switchFigures) {
	// The server binds ports only to a node whose agent it has heard from.
	n := s.addNode(true, agent)
	s.awaitSync(n, agent)
	network, group := s.addNetwork(false, "10.1.0.0/24"), s.addGroup()
	s.allow(group, rules.CreateOpts{RemoteGroupID: group})
	s.allow(group, rules.CreateOpts{Protocol: rules.ProtocolTCP, PortRangeMin: 22, PortRangeMax: 22})
	guests := labtest.Value(n.NewIdleGuests())(s)
	// prepare makes ports and their devices, and returns their ids and the command that plugs them.
	prepare := func(count int) (ids, plug []string) {
		var specs []lab.VMSpec
		for _, port := range s.createPorts(n, network, group, count) {
			ids = append(ids, port.ID)
			specs = append(specs, lab.VMSpec{Port: model.PortID(port.ID), MAC: labtest.Value(model.ParseMAC(port.MACAddress))(s)})
		}
		return ids, labtest.Value(guests.Prepare(specs...))(s)
	}
	watch := stopwatch{site: s, node: n}

	first, plug := prepare(1)
	s.stopWithHelpers(watch, agent)
	labtest.Value(n.Run(s.Context(), plug...))(s)
	figures.start = watch.time(func() time.Time {
		s.start(n, agent)
		return s.activation(first...)
	})

	timePlug := func(count int, pause time.Duration) lap {
		ids, plug := prepare(count)
		time.Sleep(pause)
		return watch.time(func() time.Time {
			labtest.Value(n.Run(s.Context(), plug...))(s)
			return s.activation(ids...)
		})
	}
	var singles []lap
	for i := range time.Duration(singlePorts) {
		// The pauses spread the plugs over the stock agent's round.
		singles = append(singles, timePlug(1, i*stockPolling/singlePorts))
	}
	figures.single, figures.burst = median(singles), timePlug(burstPorts, 0)

	time.Sleep(settling)
	figures.mib = watch.usage().MiB
	s.stopWithHelpers(watch, agent)
	s.Logf("%s on %s: %+v", agent.binary, n.Name, figures)
	return figures
}

func (s site) createPorts(n *node, network *network, group string, count int) []ports.Port {
	s.Helper()
	var reply struct{ Ports []ports.Port }
	s.request(http.MethodPost, "ports", fields{"ports": slices.Repeat([]fields{{
		"network_id": network.id, "device_owner": "compute:nova", "device_id": "vm", "binding:host_id": n.Name,
		"security_groups": []string{group},
	}}, count)}, &reply)
	return reply.Ports
}

func (s site) stopWithHelpers(watch stopwatch, agent program) {
	s.Helper()
	s.stop(watch.node, agent)
	s.AwaitThat("the helpers of "+agent.binary+" have ended", func() error { return labtest.Equal(watch.usage().MiB, 0) })
}

// routingNode has routers with a gateway and an interface each. Shunt's L2 agent serves both kinds of L3 agent.
type routingNode struct{ stopwatch }

func (s site) addRoutingNode(l2, l3 program) routingNode {
	// Without an agent to answer, the server makes the routers sooner.
	var routers []*project
	for i := range byte(restartedRouters) {
		subnet := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 2, i, 0}), 24)
		routers = append(routers, &project{id: model.RouterID(s.addRouter(s.addNetwork(false, subnet.String())).ID)})
	}
	n := s.addNode(true, l2, l3)
	for _, router := range routers {
		s.schedule(router, n)
	}
	s.stop(n, l3)
	return routingNode{stopwatch{s, n, []*lab.Process{n.running[l2]}}}
}

// measure has the agent make the routers its own, and then restarts it.
func (r routingNode) measure(agent program) (restart lap, mib float64) {
	start := func() time.Time {
		r.start(r.node, agent)
		if agent.shunt == "" {
			return r.stockInSync(r.node.running[agent])
		}
		return r.shuntInSync(r.node.running[agent])
	}
	run := func() lap {
		for range 4 {
			if took := r.time(start); !hangs(r.node.running[agent]) {
				return took
			}
			r.Log("the stock agent has hung as it started")
			r.node.running[agent].Kill()
		}
		r.Fatal("the stock agent does not start")
		return lap{}
	}
	run()
	r.Must(lab.Poll(r.Context(), time.Second, longPatience, func() error {
		count := labtest.Value(r.controller.SQL(r.Context(), "select count(*) from ports where device_owner like 'network:router%' and status = 'ACTIVE'"))(r)
		return labtest.Equal(count, fmt.Sprintln(2*restartedRouters))
	}))
	r.stopWithHelpers(r.stopwatch, agent)
	restart = run()
	time.Sleep(settling)
	mib = r.usage().MiB
	r.stopWithHelpers(r.stopwatch, agent)
	r.Logf("%s %s: %+v and %.1f MiB", agent.binary, agent.shunt, restart, mib)
	return restart, mib
}

var stockRouterDone = regexp.MustCompile(`(\d{4}-\d\d-\d\d [\d:.]+) .*Finished a router update for ([\da-f-]{36}),`)

// hangs reports whether the threads of a stock agent's privileged helper have deadlocked, as they may at their first work.
func hangs(agent *lab.Process) bool {
	return strings.Contains(agent.Log(), "cannot switch to a different thread")
}

// stockInSync returns when the agent logged that it had been through the last of the routers, unless it hangs.
func (r routingNode) stockInSync(agent *lab.Process) (at time.Time) {
	r.Must(lab.Poll(r.Context(), time.Second, longPatience, func() error {
		if hangs(agent) {
			at = time.Now()
			return nil
		}
		done := map[string]bool{}
		for _, match := range stockRouterDone.FindAllStringSubmatch(agent.Log(), -1) {
			if !done[match[2]] {
				done[match[2]], at = true, labtest.Value(time.ParseInLocation(time.DateTime, match[1], time.Local))(r)
			}
		}
		return cmp.Or(agent.Exited(), labtest.Equal(len(done), restartedRouters))
	}))
	return at
}

func (r routingNode) shuntInSync(agent *lab.Process) time.Time {
	r.Must(lab.Poll(r.Context(), 20*time.Millisecond, patience, func() error {
		status, err := r.node.RoutingStatus(r.Context())
		return cmp.Or(agent.Exited(), err, labtest.Equal(status.Sync.InSync, true), labtest.Equal(len(status.Routers), restartedRouters))
	}))
	return time.Now()
}
