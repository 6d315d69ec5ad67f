//go:build e2e && soak && chaos

package neutron

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// metrics maps each series, with its labels, to its value.
type metrics map[string]float64

func (s site) scrape(n *node, p program) metrics {
	s.Helper()
	address := map[admin.Agent]string{admin.L2: model.DefaultL2MetricsAddress, admin.L3: model.DefaultL3MetricsAddress}[p.shunt]
	client := http.Client{Transport: &http.Transport{DialContext: n.Dial, DisableKeepAlives: true}, Timeout: patience}
	response, err := client.Get("http://" + address + "/metrics")
	s.Must(err)
	defer response.Body.Close()
	m := metrics{}
	for line := range strings.Lines(string(labtest.Value(io.ReadAll(response.Body))(s))) {
		if series, value, found := strings.Cut(line, "} "); found && line[0] != '#' {
			m[series] = labtest.Value(strconv.ParseFloat(strings.TrimSpace(value), 64))(s)
		}
	}
	return m
}

// sum adds up a metric's series, but for those of heartbeats.
func (m metrics) sum(name string) (sum float64) {
	for series, value := range m {
		if strings.HasPrefix(series, name+"{") && !strings.Contains(series, "report_state") {
			sum += value
		}
	}
	return sum
}

// calls grows whenever an agent has called the server for anything but a heartbeat.
func (s *soak) calls() (sum float64) {
	s.eachAgent(func(n *node, p program) {
		m := s.scrape(n, p)
		sum += m.sum("shunt_rpc_duration_seconds_count") + m.sum("shunt_rpc_failures_total")
	})
	return sum
}

// usage is what an agent's process holds. Memory is in KiB.
type usage struct{ goroutines, descriptors, heap, resident int }

// usage takes the least of many readings, which leaves out passing tasks and garbage. The scrapes themselves make the
// garbage that brings the collections about.
func (s site) usage(n *node, p program) usage {
	s.Helper()
	const collections, leastScrapes = "go_gc_duration_seconds_count", 20
	least := usage{math.MaxInt, math.MaxInt, math.MaxInt, math.MaxInt}
	m := s.scrape(n, p)
	for scrapes, until := 0, m.sum(collections)+3; scrapes < leastScrapes || m.sum(collections) < until; scrapes++ {
		if scrapes == 100*leastScrapes {
			s.Fatalf("%s collects no garbage", p.shunt)
		}
		m = s.scrape(n, p)
		least = usage{
			min(least.goroutines, int(m.sum("go_goroutines"))), min(least.descriptors, int(m.sum("process_open_fds"))),
			min(least.heap, int(m.sum("go_memstats_heap_alloc_bytes"))>>10),
			min(least.resident, int(m.sum("process_resident_memory_bytes"))>>10),
		}
	}
	if min(least.goroutines, least.descriptors, least.heap, least.resident) == 0 {
		s.Fatalf("%s lacks a metric: %+v", p.shunt, least)
	}
	return least
}

func (s *soak) usages() map[program]usage {
	return map[program]usage{shuntL2: s.usage(s.survivor, shuntL2), shuntL3: s.usage(s.survivor, shuntL3)}
}

// expectFlat allows no goroutine and no descriptor more. The heap may hold the deletions of the last half hour, and
// the resident size follows it loosely.
func (s *soak) expectFlat(before map[program]usage) {
	const heapAllowance, residentAllowance = 1 << 10, 16 << 10
	s.awaitAgents()
	for p, was := range before {
		var now usage
		ctx, cancel := context.WithTimeout(s.Context(), patience/2)
		err := lab.Await(ctx, func() error {
			now = s.usage(s.survivor, p)
			if now.goroutines > was.goroutines || now.descriptors > was.descriptors ||
				now.heap > was.heap+heapAllowance || now.resident > was.resident+residentAllowance {
				return fmt.Errorf("%s has grown", s.survivor.running[p])
			}
			return nil
		})
		cancel()
		s.note("%s went from %+v to %+v", p.shunt, was, now)
		if err != nil {
			s.Error(err)
		}
	}
}
