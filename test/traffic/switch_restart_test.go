//go:build e2e

package traffic_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/lab"
)

func TestSwitchRestarts(t *testing.T) {
	s := newSwitchLab(t, lab.Options{Accelerate: true, L2Population: true})
	s.step("the agent keeps its VLANs and loses no packet", (*switchLab).agentRestart)
	s.step("ovs-vswitchd", (*switchLab).vswitchdRestart)
	s.step("ovsdb-server", (*switchLab).ovsdbRestart)
	s.step("deleted flows, tags and ports come back", (*switchLab).drift)
	s.step("a physical bridge is made anew", (*switchLab).bridgeRecreated)
	s.step("drop_flows_on_start", (*switchLab).dropFlowsOnStart)
	s.step("a missing physical bridge is named", (*switchLab).missingBridge)
}

func (s *switchLab) everyNetworkWorks() {
	s.t.Helper()
	s.reaches("a", "c")
	s.reaches("flat1", "flat2")
	s.reaches("vlan1", "vlan2")
}

func (s *switchLab) awaitFlows(want []string) {
	s.t.Helper()
	s.await(func() error {
		if diff := cmp.Diff(want, s.flows()); diff != "" {
			return fmt.Errorf("the flows differ (-want +got):\n%s", diff)
		}
		return nil
	})
	s.must(s.Sync(s.ctx))
}

func (s *switchLab) restartAgent() {
	s.t.Helper()
	s.node1.L2.Kill()
	s.must(s.node1.L2.Start(s.ctx))
	s.must(s.node1.Sync(s.ctx))
}

func (s *switchLab) agentRestart() {
	// A network that leaves and returns gets a VLAN that a fresh start would not give it.
	first := s.tag(s.VM("flat1"))
	s.Topology.Port("flat1").AdminUp = new(false)
	s.apply()
	s.Topology.Port("flat1").AdminUp = nil
	s.apply()
	if s.tag(s.VM("flat1")) == first {
		s.t.Fatalf("local VLAN %s was reused at once", first)
	}
	before := s.flows()
	for _, bridge := range []string{lab.IntegrationBridge, "br-tun", lab.ExternalBridge} {
		s.run("ovs-ofctl", "add-flow", bridge, "cookie=0x5741e,table=20,dl_vlan=999,actions=drop")
	}

	done := make(chan struct{})
	var senders errgroup.Group
	for _, pair := range [][2]string{{"a", "b"}, {"a", "c"}, {"flat2", "flat1"}, {"vlan1", "vlan2"}} {
		path := s.reaches(pair[0], pair[1])
		senders.Go(func() error {
			for i := 0; ; i++ {
				if err := path.exchange(fmt.Sprint(i), 20*time.Second); err != nil {
					return fmt.Errorf("packet %d from %s to %s: %w", i, pair[0], pair[1], err)
				}
				select {
				case <-done:
					return nil
				case <-s.ctx.Done():
					return s.ctx.Err()
				case <-time.After(2 * time.Millisecond):
				}
			}
		})
	}
	s.restartAgent()
	close(done)
	s.must(senders.Wait())
	if diff := cmp.Diff(before, s.flows()); diff != "" {
		s.t.Errorf("the flows differ after the restart (-before +after):\n%s", diff)
	}
}

func (s *switchLab) vswitchdRestart() {
	before := s.flows()
	s.must(s.node1.VSwitchd.Stop(s.ctx))
	s.await(func() error {
		status, err := s.node1.SwitchStatus(s.ctx)
		if err == nil && (status.Sync.InSync || !strings.Contains(status.Sync.Error, "ovs-vswitchd")) {
			err = fmt.Errorf("status does not say that ovs-vswitchd is down: %+v", status.Sync)
		}
		return err
	})
	s.must(s.node1.StartVSwitchd(s.ctx))
	s.awaitFlows(before)
	s.everyNetworkWorks()
}

func (s *switchLab) ovsdbRestart() {
	s.must(s.node1.RestartOVSDB(s.ctx))
	s.must(s.Unplug(s.ctx, "b"))
	s.apply()
	s.awaitPort("b", admin.PortUp)
	s.reaches("b", "c")
	s.everyNetworkWorks()
}

func (s *switchLab) drift() {
	before, tag := s.flows(), s.tag(s.VM("a"))
	s.run("ovs-ofctl", "del-flows", lab.IntegrationBridge, "table=82")
	s.run("ovs-ofctl", "del-flows", "br-tun")
	s.run("ovs-ofctl", "add-flow", lab.ExternalBridge, "priority=0,actions=drop")
	s.run("ovs-vsctl", "set", "Port", s.VM("a").Device, "tag=999")
	s.awaitFlows(before)
	if got := s.tag(s.VM("a")); got != tag {
		s.t.Errorf("the port has tag %s, want %s", got, tag)
	}
	s.run("ovs-vsctl", "del-port", "vxlan-0a5b0002", "--", "del-port", "patch-tun")
	s.everyNetworkWorks()
}

func (s *switchLab) bridgeRecreated() {
	s.run("ovs-vsctl", "del-br", lab.ExternalBridge)
	s.await(func() error {
		status, err := s.node1.SwitchStatus(s.ctx)
		if err == nil && !strings.Contains(status.Sync.Error, lab.ExternalBridge) {
			err = fmt.Errorf("status does not name the missing bridge: %+v", status.Sync)
		}
		return err
	})
	// Other networks go on being served.
	for _, state := range []admin.PortState{admin.PortDown, admin.PortUp} {
		s.Topology.Port("b").AdminUp = new(state == admin.PortUp)
		s.reload(s.Topology)
		s.awaitPort("b", state)
	}
	s.run("ovs-vsctl", "add-br", lab.ExternalBridge, "--", "set", "Bridge", lab.ExternalBridge, "datapath_type="+string(s.Datapath),
		"--", "add-port", lab.ExternalBridge, lab.ExternalNIC)
	s.must(s.Sync(s.ctx))
	s.everyNetworkWorks()
}

func (s *switchLab) configure(text string) {
	s.t.Helper()
	config, err := os.ReadFile(s.node1.Path(lab.ConfigPath))
	s.must(err)
	s.must(s.node1.WriteFile(lab.ConfigPath, string(config)+text))
}

// dropFlowsOnStart looks at a learned flow, the one kind that outlives an ordinary restart.
func (s *switchLab) dropFlowsOnStart() {
	remote := *s.Topology.Port("c")
	learned := func() bool {
		dump := s.run("ovs-ofctl", "dump-flows", "br-tun", "table=20,dl_dst="+remote.MAC.String())
		return strings.Contains(dump, "hard_timeout")
	}
	s.reaches("a", "c")
	s.must(s.Unplug(s.ctx, "c"))
	s.restartAgent()
	if !learned() {
		s.t.Fatal("an ordinary restart dropped a learned flow")
	}
	s.configure("[agent]\ndrop_flows_on_start = true\n")
	s.restartAgent()
	if learned() {
		s.t.Error("a learned flow outlived drop_flows_on_start")
	}
	s.apply()
	s.everyNetworkWorks()
}

func (s *switchLab) missingBridge() {
	before := s.flows()
	s.node1.L2.Kill()
	s.configure("[ovs]\nbridge_mappings = external:br-typo\n")
	err := s.node1.L2.Start(s.ctx)
	if err == nil {
		err = s.node1.Sync(s.ctx)
	}
	if !errors.Is(err, lab.ErrExited) || !strings.Contains(s.node1.L2.Process.Log(), "bridge br-typo of physical network external does not exist") {
		s.t.Errorf("the agent did not exit naming the bridge: %v", err)
	}
	if !slices.Equal(before, s.flows()) {
		s.t.Error("the failed start changed the flows")
	}
}
