//go:build e2e

// Package scale measures how the agents' time and memory grow with a node, from topology files.
package scale

import (
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
)

var resultsPath = flag.String("results", os.DevNull, "the file to which BenchmarkScale writes JSON")

const (
	// morePorts is how many ports are added to a full node, one by one.
	morePorts = 7
	// settling is how long an agent is left alone before its memory is read.
	settling = 5 * time.Second
)

// result is one figure at one size. Only times have the figures for CPU.
type result struct {
	Name  string  `json:"name"`
	Size  int     `json:"size"`
	Value float64 `json:"value"`
	Unit  string  `json:"unit"`
	// AgentCPU includes the programs that the agent runs.
	AgentCPU  float64 `json:"agent_cpu,omitzero"`
	SwitchCPU float64 `json:"vswitchd_cpu,omitzero"`
}

func BenchmarkScale(b *testing.B) {
	var results []result
	measure := func(what string, size int, figures func(*testing.B, int) []result) {
		b.Run(fmt.Sprintf("%s=%d", what, size), func(b *testing.B) {
			for _, r := range figures(b, size) {
				r.Size = size
				for _, value := range []*float64{&r.Value, &r.AgentCPU, &r.SwitchCPU} {
					*value = math.Round(*value*1000) / 1000
				}
				results = append(results, r)
			}
		})
	}
	measure("ports", 100, measureSwitch)
	measure("ports", 1000, measureSwitch)
	measure("routers", 20, measureRouting)
	measure("routers", 200, measureRouting)

	text, err := json.MarshalIndent(map[string][]result{"results": results}, "", "  ")
	if err == nil {
		err = os.WriteFile(*resultsPath, append(text, '\n'), 0o644)
	}
	if err != nil {
		b.Fatal(err)
	}
}

func measureSwitch(b *testing.B, ports int) []result {
	file := switchTopology(ports + 2*morePorts)
	n := newLoneNode(b, file)
	guests, err := n.NewIdleGuests()
	n.Must(err)
	prepare := func(from, to int) []string {
		var specs []lab.VMSpec
		for _, port := range file.Ports[from:to] {
			specs = append(specs, lab.VMSpec{Port: model.PortID(port.Name), MAC: port.MAC})
		}
		plug, err := guests.Prepare(specs...)
		n.Must(err)
		return plug
	}
	n.Command(n.Namespace, "ovs-vsctl", "add-br", lab.IntegrationBridge,
		"--", "set", "Bridge", lab.IntegrationBridge, "datapath_type="+string(n.Datapath), "fail_mode=secure")
	n.Command(n.Namespace, prepare(0, ports)...)

	results := n.measureSync(admin.L2, "l2", func() time.Time { return n.awaitPorts(ports) })
	var plugs []result
	for i := ports; i < ports+morePorts; i++ {
		plug := prepare(i, i+1)
		plugs = append(plugs, n.time(admin.L2, func() time.Time { return n.nextPortUp(func() { n.Command(n.Namespace, plug...) }) }))
		n.awaitPorts(i + 1)
	}

	// What Open vSwitch alone takes over a port is a floor for any agent.
	n.stop(admin.L2)
	var bare []result
	for i := ports + morePorts; i < ports+2*morePorts; i++ {
		plug := prepare(i, i+1)
		bare = append(bare, n.time(admin.L2, func() time.Time {
			n.Command(n.Namespace, plug...)
			return time.Now()
		}))
	}
	return append(results, median("l2-one-more", plugs), median("ovs-one-more", bare))
}

func measureRouting(b *testing.B, routers int) []result {
	file := routingTopology(routers)
	n := newLoneNode(b, file)
	n.start(admin.L2)
	n.awaitPorts(0)

	results := n.measureSync(admin.L3, "l3", func() time.Time {
		at := n.awaitRouters(routers)
		n.awaitPorts(2 * routers)
		return at
	})
	var plugs []result
	for i := range morePorts {
		addInterface(file, &file.Routers[i])
		n.write(file)
		plugs = append(plugs, n.time(admin.L3, func() time.Time {
			return n.nextPortUp(func() {
				n.Must(n.agents[admin.L2].Signal(syscall.SIGHUP))
				n.Must(n.agents[admin.L3].Signal(syscall.SIGHUP))
			})
		}))
		n.awaitRouters(routers)
		n.awaitPorts(2*routers + i + 1)
	}
	return append(results, median("l3-one-more", plugs))
}

// measureSync starts an agent on a node that it has yet to build, and then once more.
func (n *loneNode) measureSync(agent admin.Agent, prefix string, inSync func() time.Time) []result {
	run := func() time.Time {
		n.start(agent)
		return inSync()
	}
	build := n.time(agent, run)
	n.stop(agent)
	restart := n.time(agent, run)
	build.Name, restart.Name = prefix+"-build", prefix+"-resync"
	time.Sleep(settling)
	return []result{build, restart, {Name: prefix + "-memory", Value: n.usage(n.agents[agent]).MiB, Unit: "MiB"}}
}

// time runs work, which returns the moment at which the agent had done its part.
func (n *loneNode) time(agent admin.Agent, work func() time.Time) result {
	agentBefore, switchBefore, start := n.usage(n.agents[agent]), n.usage(n.VSwitchd), time.Now()
	end := work()
	return result{
		Value: end.Sub(start).Seconds(), Unit: "s",
		AgentCPU:  (n.usage(n.agents[agent]).CPU - agentBefore.CPU).Seconds(),
		SwitchCPU: (n.usage(n.VSwitchd).CPU - switchBefore.CPU).Seconds(),
	}
}

func median(name string, times []result) result {
	of := func(figure func(result) float64) float64 {
		var values []float64
		for _, r := range times {
			values = append(values, figure(r))
		}
		slices.Sort(values)
		return values[len(values)/2]
	}
	return result{
		Name: name, Value: of(func(r result) float64 { return r.Value }), Unit: "s",
		AgentCPU: of(func(r result) float64 { return r.AgentCPU }), SwitchCPU: of(func(r result) float64 { return r.SwitchCPU }),
	}
}
