//go:build e2e

package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/load"
)

const oneNode = `
nodes:
  - {name: node, tunnel_address: 10.91.0.1}
networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
security_groups:
  - {name: open, rules: [{direction: egress}, {direction: ingress}]}
ports:
  - {name: a, node: node, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [open]}
  - {name: b, node: node, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [open]}
routers:
  - name: router
    node: node
    interfaces: [{network: blue, addresses: [10.1.0.1], firewall_group: edge}]
firewall_groups:
  - {name: edge, egress: [{action: allow}]}
logs:
  - {name: audit, firewall_group: edge}
metering_labels:
  - {name: outbound, routers: [router], rules: [{direction: egress}]}
`

// monitored is a node with a Prometheus that scrapes its agents.
type monitored struct {
	*lab.Cluster
	node       *lab.Member
	l2, l3     endpoint
	prometheus *prometheus
}

func TestMonitoring(t *testing.T) {
	cluster := labtest.Deploy(t, oneNode, lab.Options{
		Accelerate: true, Config: "[DEFAULT]\nperiodic_interval = 1\nenable_metadata_proxy = false",
	})
	node := cluster.Member("node")
	s := monitored{
		cluster, node,
		endpoint{node.Namespace, model.DefaultL2MetricsAddress}, endpoint{node.Namespace, model.DefaultL3MetricsAddress},
		startPrometheus(t, node),
	}
	// Each step starts from where the one before it has left the node.
	_ = t.Run("ports and routers", s.testState) &&
		t.Run("fast path", s.testFastPath) &&
		t.Run("quiet log", s.testQuiet) &&
		t.Run("dashboard", s.testDashboard) &&
		t.Run("outage of OVS", s.testOutage) &&
		t.Run("addresses", s.testAddresses) &&
		t.Run("stuck loop", s.testStuck)
}

func (s monitored) testState(t *testing.T) {
	for _, e := range []endpoint{s.l2, s.l3} {
		e.awaitProbe(t, "/healthz", http.StatusOK, "ok")
		e.awaitProbe(t, "/readyz", http.StatusOK, "ok")
		e.awaitValue(t, "shunt_in_sync", 1)
		e.awaitValue(t, "shunt_queue_depth", 0)
		e.awaitAtLeast(t, "shunt_reconcile_duration_seconds_count", 1)

		_, body, err := e.get(t.Context(), "/metrics")
		labtest.Must(t, err)
		promtool := exec.Command("promtool", "check", "metrics")
		promtool.Stdin = strings.NewReader(body)
		if output, err := promtool.CombinedOutput(); err != nil {
			t.Errorf("promtool on %s: %v\n%s", e.address, err, output)
		}
	}
	s.l3.awaitValue(t, `shunt_routers{state="up"}`, 1)
	s.l2.awaitValue(t, `shunt_ports{state="up"}`, 3)

	wired := s.l2.value(t, "shunt_port_wiring_duration_seconds_count")
	if wired > 1 {
		t.Errorf("%g ports were timed, but only the router's was plugged after the agent's start", wired)
	}
	labtest.Must(t, s.Unplug(t.Context(), "b"))
	s.l2.awaitValue(t, `shunt_ports{state="up"}`, 2)
	start := time.Now()
	before := s.l2.value(t, "shunt_port_wiring_duration_seconds_sum")
	labtest.Must(t, s.Apply(t.Context(), s.Topology))
	s.l2.awaitValue(t, "shunt_port_wiring_duration_seconds_count", wired+1)
	if took := s.l2.value(t, "shunt_port_wiring_duration_seconds_sum") - before; took <= 0 || took > time.Since(start).Seconds() {
		t.Errorf("wiring is said to have taken %g s of %s", took, time.Since(start))
	}
}

func (s monitored) testFastPath(t *testing.T) {
	s.l2.awaitValue(t, "shunt_fastpath_enabled", 1)
	s.l2.awaitValue(t, `shunt_fastpath_map_capacity{map="flows"}`, model.DefaultMaxFlows)
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	defer cancel()
	flow, err := load.Open(ctx, load.Datagrams, load.Path{
		Client: s.VM("a").Namespace, Server: s.VM("b").Namespace, Target: netip.AddrPortFrom(s.VM("b").IPv4(), 5000),
	})
	labtest.Must(t, err)
	defer flow.Close()
	await(t, func() error {
		if _, err := flow.Run(ctx, 20*time.Millisecond); err != nil {
			return err
		}
		if s.l2.value(t, `shunt_fastpath_map_entries{map="flows"}`) == 0 || s.l2.value(t, "shunt_fastpath_hits_total") < 100 {
			return errors.New("the flow is not on the fast path")
		}
		return nil
	})
	status, err := s.node.SwitchStatus(ctx)
	labtest.Must(t, err)
	s.l2.awaitValue(t, "shunt_fastpath_hits_total", float64(status.FastPath.Hits))
	s.l2.awaitValue(t, "shunt_fastpath_bytes_total", float64(status.FastPath.Bytes))
	s.l2.awaitAtLeast(t, "shunt_fastpath_bytes_total", 60*float64(status.FastPath.Hits))
	s.l2.awaitAtLeast(t, `shunt_fastpath_misses_total{reason="unconfirmed"}`, 1)
}

func (s monitored) testQuiet(t *testing.T) {
	logs := map[*lab.Process]string{s.node.L2.Process: s.node.L2.Process.Log(), s.node.L3.Process: s.node.L3.Process.Log()}
	if log := logs[s.node.L2.Process]; !strings.Contains(log, `msg="a port is unplugged" port=b`) {
		t.Errorf("a change was not logged:\n%s", log)
	}
	labtest.Must(t, s.Apply(t.Context(), s.Topology))
	// The router is checked once a second, so twelve checks span one of the bridges too, which come every ten.
	const checks = "shunt_reconcile_duration_seconds_count"
	s.l3.awaitAtLeast(t, checks, s.l3.value(t, checks)+12)
	for process, before := range logs {
		if since := strings.TrimPrefix(process.Log(), before); strings.Count(since, "\n") != 1 || !strings.Contains(since, "topology reloaded") {
			t.Errorf("%s should have logged only the reload of an equal topology:\n%s", process, since)
		}
	}
}

func (s monitored) testOutage(t *testing.T) {
	for _, daemon := range []struct {
		name    string
		process *lab.Process
		start   func(context.Context) error
	}{{"ovsdb-server", s.node.OVSDB, s.node.StartOVSDB}, {"ovs-vswitchd", s.node.VSwitchd, s.node.StartVSwitchd}} {
		connected := fmt.Sprintf("shunt_ovs_connected{daemon=%q}", daemon.name)
		s.l2.awaitValue(t, connected, 1)
		failures := s.l2.value(t, "shunt_reconcile_errors_total")

		labtest.Must(t, daemon.process.Stop(t.Context()))
		s.l2.awaitValue(t, connected, 0)
		s.l2.awaitAtLeast(t, "shunt_reconcile_errors_total", failures+1)
		s.l2.awaitProbe(t, "/readyz", http.StatusServiceUnavailable, daemon.name)
		s.l2.awaitProbe(t, "/healthz", http.StatusOK, "ok")
		await(t, func() error {
			return s.prometheus.expectData(fmt.Sprintf(`ALERTS{alertname="ShuntOVSDisconnected",daemon=%q}`, daemon.name))
		})

		labtest.Must(t, daemon.start(t.Context()))
		s.l2.awaitValue(t, connected, 1)
		s.l2.awaitProbe(t, "/readyz", http.StatusOK, "ok")
	}
}

// restart gives an agent more options in the section [shunt], and waits until it is in sync.
func (s monitored) restart(t *testing.T, agent *lab.Agent, options string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), labtest.Patience)
	defer cancel()
	labtest.Must(t, agent.Stop(ctx))
	labtest.Must(t, s.node.WriteFile(lab.ConfigPath, read(t, s.node.Path(lab.ConfigPath))+"[shunt]\n"+options+"\n"))
	labtest.Must(t, agent.Start(ctx))
	labtest.Must(t, s.Sync(ctx))
}

func (s monitored) testAddresses(t *testing.T) {
	expectClosed := func(e endpoint) {
		t.Helper()
		if _, _, err := e.get(t.Context(), "/healthz"); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("%s should be closed: %v", e.address, err)
		}
	}
	monitor, err := s.AddHost("monitor")
	labtest.Must(t, err)
	remote := endpoint{monitor.Namespace, s.node.ManagementIP.String() + ":19703"}
	expectClosed(remote)
	s.restart(t, s.node.L3, "l3_metrics_address = "+remote.address)
	remote.awaitProbe(t, "/readyz", http.StatusOK, "ok")

	s.restart(t, s.node.L3, "l3_metrics_address =")
	expectClosed(remote)
	expectClosed(s.l3)

	s.restart(t, s.node.L3, "l3_metrics_address = "+s.l2.address)
	status, err := s.node.RoutingStatus(t.Context())
	labtest.Must(t, err)
	const warning = "127.0.0.1:19702: bind: address already in use"
	if !strings.Contains(strings.Join(status.Warnings, "\n"), warning) || !strings.Contains(s.node.L3.Process.Log(), warning) {
		t.Errorf("the taken port should be in the log and in the warnings %q", status.Warnings)
	}
}

func (s monitored) testStuck(t *testing.T) {
	s.restart(t, s.node.L2, "stall_timeout = 2")
	s.l2.awaitProbe(t, "/healthz", http.StatusOK, "ok")

	// A stopped ovs-vswitchd takes the connection for the next write of flows, and never answers.
	labtest.Must(t, s.node.VSwitchd.Signal(syscall.SIGSTOP))
	labtest.Must(t, s.node.WriteFile(lab.TopologyPath, strings.Replace(oneNode, "ingress", "ingress, protocol: tcp", 1)))
	labtest.Must(t, s.node.L2.Process.Signal(syscall.SIGHUP))
	s.l2.awaitProbe(t, "/healthz", http.StatusServiceUnavailable, "stuck")
	s.l2.awaitProbe(t, "/readyz", http.StatusServiceUnavailable, "stuck")
	s.l2.awaitValue(t, "shunt_alive", 0)

	labtest.Must(t, s.node.VSwitchd.Signal(syscall.SIGCONT))
	s.l2.awaitProbe(t, "/healthz", http.StatusOK, "ok")
	s.l2.awaitProbe(t, "/readyz", http.StatusOK, "ok")
}
