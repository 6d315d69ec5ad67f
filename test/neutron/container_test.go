//go:build e2e && stock && soak

package neutron

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
	"shunt/test/container"
)

// Each probe looks for a process by its command line, and fails unless that has a connection to the broker.
const (
	// kollaProbe's pattern comes in a variable, so that the probe does not find itself.
	kollaProbe = `ss -ntp | grep -E ":5672 .*pid=($(pgrep -d '|' -f "$AGENT")),"`
	helmProbe  = `import os, psutil
agents = [p for p in psutil.process_iter() if os.environ["AGENT"] in " ".join(p.cmdline()) and p.username() == "neutron"]
assert any(c.raddr and c.raddr.port == 5672 and c.status == "ESTABLISHED" for p in agents for c in p.connections())`
)

func TestNodeMovesIntoContainersAndBack(t *testing.T) {
	s := newSite(t)
	n := s.addNode(true, stockL2, stockL3)
	network := s.addNetwork(false, "10.1.0.0/24")
	router := s.addRouter(network)
	v := s.boot(n, network, s.addOpenGroup())
	floating := probeAddress(s.addFloatingIP(v.id).ip)
	enter := func() *labtest.Probe { return s.reach(s.Outside, floating, v.id, lab.OutsideAddress.Addr()) }
	open := enter()
	configs := []string{"--config-file", controller.CommonConfigPath, "--config-file", agentConfigPath}

	// The L2 agent gets kolla-ansible's container, and the L3 agent OpenStack-Helm's, whose probe reads its sockets.
	l2, _ := container.Kolla(t)
	_, l3 := container.Helm(t)
	agents := []struct {
		stock, shunt program
		spec         container.Spec
		topic        string
		*container.Container
	}{
		{stock: stockL2, shunt: shuntL2, spec: l2, topic: "q-agent-notifier-tunnel-update"},
		{stock: stockL3, shunt: shuntL3, spec: l3, topic: "l3_agent"},
	}
	for i := range agents {
		a := &agents[i]
		s.stop(n, a.stock)
		a.Container = container.Start(t, n.Host, a.spec, configs...)
		n.running[a.shunt] = a.Process
		s.ShowLogOnFailure(a.Process)
		s.awaitSync(n, a.shunt)
	}
	s.Must(open.Exchange())
	accelerated := enter()
	s.awaitHits(n, accelerated.Exchange)

	for _, a := range agents {
		probe := func(user string, argv ...string) error {
			_, err := a.Exec(t.Context(), user, append([]string{"env", "AGENT=" + a.spec.Program}, argv...)...)
			return err
		}
		s.Must(errors.Join(probe(a.spec.User, "sh", "-c", kollaProbe), probe(a.spec.User, "/usr/bin/python3", "-c", helmProbe)))
		if probe("neutron", "sh", "-c", kollaProbe) == nil {
			t.Errorf("the user neutron sees the sockets of %s, so the recipes need not probe as root", a.spec.Program)
		}
		s.Must(labtest.Contains(s.probe(a.topic, n.Name, "pod_health_probe_method_ignore_errors"), "Endpoint does not support RPC"))
	}

	// OpenStack-Helm runs this every five minutes.
	cleanUp := func(argv ...string) { labtest.Value(n.Run(t.Context(), append(argv, configs...)...))(t) }
	cleanUp("neutron-netns-cleanup")
	s.Must(accelerated.Exchange())

	labtest.Value(n.Run(t.Context(), labtest.Binary(t), "fastpath", "detach"))(t)
	for _, a := range agents {
		a.Kill()
		s.start(n, a.stock)
	}
	// A new floating IP works only once the stock L3 agent is in charge, and a new port only once the L2 agent is.
	second := s.boot(n, network, s.addOpenGroup())
	s.reach(s.Outside, probeAddress(s.addFloatingIP(second.id).ip), second.id, lab.OutsideAddress.Addr())
	s.Must(errors.Join(open.Exchange(), accelerated.Exchange()))

	// Shunt builds the router anew after the tools have removed the stock one, and they remove Shunt's as well.
	s.stop(n, stockL3)
	cleanUp("neutron-netns-cleanup", "--force")
	s.start(n, shuntL3)
	s.awaitSync(n, shuntL3)
	enter()
	s.stop(n, shuntL3)
	s.stop(n, stockL2)
	leftovers := func() string {
		ports := labtest.Value(n.Run(t.Context(), "ovs-vsctl", "list-ports", lab.IntegrationBridge))(t)
		return fmt.Sprint(n.hasRouter(router.ID), strings.Count(ports, "qr-"), strings.Count(ports, "qg-"))
	}
	s.Must(labtest.Equal(leftovers(), "true 1 1"))
	cleanUp("neutron-ovs-cleanup")
	s.Must(labtest.Equal(leftovers(), "true 0 0"))
	cleanUp("neutron-netns-cleanup", "--force")
	s.Must(labtest.Equal(leftovers(), "false 0 0"))
}
