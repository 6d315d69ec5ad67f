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
	s.Helper()
	s.reaches("a", "c")
	s.reaches("flat1", "flat2")
	s.reaches("vlan1", "vlan2")
}

func (s *switchLab) awaitFlows(want []string) {
	s.Helper()
	s.Await(func() error {
		if diff := cmp.Diff(want, s.flows()); diff != "" {
			return fmt.Errorf("the flows differ (-want +got):\n%s", diff)
		}
		return nil
	})
	s.Must(s.Sync(s.Deadline()))
}

func (s *switchLab) restartAgent() {
	s.Helper()
	s.Here.L2.Kill()
	s.Must(s.Here.L2.Start(s.Deadline()))
	s.Must(s.Here.Sync(s.Deadline()))
}

func (s *switchLab) agentRestart() {
	// A network that leaves and returns gets a VLAN that a fresh start would not give it.
	first := s.tag(s.VM("flat1"))
	s.Topology.Port("flat1").AdminUp = new(false)
	s.Reapply()
	s.Topology.Port("flat1").AdminUp = nil
	s.Reapply()
	if s.tag(s.VM("flat1")) == first {
		s.Fatalf("local VLAN %s was reused at once", first)
	}
	before := s.flows()
	for _, bridge := range []string{lab.IntegrationBridge, "br-tun", lab.ExternalBridge} {
		s.Exec("ovs-ofctl", "add-flow", bridge, "cookie=0x5741e,table=20,dl_vlan=999,actions=drop")
	}

	done := make(chan struct{})
	var senders errgroup.Group
	for _, pair := range [][2]string{{"a", "b"}, {"a", "c"}, {"flat2", "flat1"}, {"vlan1", "vlan2"}} {
		path := s.reaches(pair[0], pair[1])
		senders.Go(func() error {
			for i := 0; ; i++ {
				if err := path.RoundTrip(fmt.Sprintln(i), 20*time.Second); err != nil {
					return fmt.Errorf("packet %d from %s to %s: %w", i, pair[0], pair[1], err)
				}
				select {
				case <-done:
					return nil
				case <-s.Context().Done():
					return s.Context().Err()
				case <-time.After(2 * time.Millisecond):
				}
			}
		})
	}
	s.restartAgent()
	close(done)
	s.Must(senders.Wait())
	if diff := cmp.Diff(before, s.flows()); diff != "" {
		s.Errorf("the flows differ after the restart (-before +after):\n%s", diff)
	}
}

func (s *switchLab) vswitchdRestart() {
	before := s.flows()
	s.Must(s.Here.VSwitchd.Stop(s.Deadline()))
	s.Await(func() error {
		status, err := s.Here.SwitchStatus(s.Deadline())
		if err == nil && (status.Sync.InSync || !strings.Contains(status.Sync.Error, "ovs-vswitchd")) {
			err = fmt.Errorf("status does not say that ovs-vswitchd is down: %+v", status.Sync)
		}
		return err
	})
	s.Must(s.Here.StartVSwitchd(s.Deadline()))
	s.awaitFlows(before)
	s.everyNetworkWorks()
}

func (s *switchLab) ovsdbRestart() {
	s.Must(s.Here.RestartOVSDB(s.Deadline()))
	s.Must(s.Unplug(s.Deadline(), "b"))
	s.Reapply()
	s.AwaitPort("b", admin.PortUp)
	s.reaches("b", "c")
	s.everyNetworkWorks()
}

func (s *switchLab) drift() {
	before, tag := s.flows(), s.tag(s.VM("a"))
	s.Exec("ovs-ofctl", "del-flows", lab.IntegrationBridge, "table=82")
	s.Exec("ovs-ofctl", "del-flows", "br-tun")
	s.Exec("ovs-ofctl", "add-flow", lab.ExternalBridge, "priority=0,actions=drop")
	s.Exec("ovs-vsctl", "set", "Port", s.VM("a").Device, "tag=999")
	s.awaitFlows(before)
	if got := s.tag(s.VM("a")); got != tag {
		s.Errorf("the port has tag %s, want %s", got, tag)
	}
	s.Exec("ovs-vsctl", "del-port", "vxlan-0a5b0002", "--", "del-port", "patch-tun")
	s.everyNetworkWorks()
}

func (s *switchLab) bridgeRecreated() {
	s.Exec("ovs-vsctl", "del-br", lab.ExternalBridge)
	s.Await(func() error {
		status, err := s.Here.SwitchStatus(s.Deadline())
		if err == nil && !strings.Contains(status.Sync.Error, lab.ExternalBridge) {
			err = fmt.Errorf("status does not name the missing bridge: %+v", status.Sync)
		}
		return err
	})
	// Other networks go on being served.
	for _, state := range []admin.PortState{admin.PortDown, admin.PortUp} {
		s.Topology.Port("b").AdminUp = new(state == admin.PortUp)
		s.Announce(s.Topology)
		s.AwaitPort("b", state)
	}
	s.Exec("ovs-vsctl", "add-br", lab.ExternalBridge, "--", "set", "Bridge", lab.ExternalBridge, "datapath_type="+string(s.Datapath),
		"--", "add-port", lab.ExternalBridge, lab.ExternalNIC)
	s.Must(s.Sync(s.Deadline()))
	s.everyNetworkWorks()
}

func (s *switchLab) configure(text string) {
	s.Helper()
	config, err := os.ReadFile(s.Here.Path(lab.ConfigPath))
	s.Must(err)
	s.Must(s.Here.WriteFile(lab.ConfigPath, string(config)+text))
}

// dropFlowsOnStart looks at a learned flow, the one kind that outlives an ordinary restart.
func (s *switchLab) dropFlowsOnStart() {
	remote := *s.Topology.Port("c")
	learned := func() bool {
		dump := s.Exec("ovs-ofctl", "dump-flows", "br-tun", "table=20,dl_dst="+remote.MAC.String())
		return strings.Contains(dump, "hard_timeout")
	}
	s.reaches("a", "c")
	s.Must(s.Unplug(s.Deadline(), "c"))
	s.restartAgent()
	if !learned() {
		s.Fatal("an ordinary restart dropped a learned flow")
	}
	s.configure("[agent]\ndrop_flows_on_start = true\n")
	s.restartAgent()
	if learned() {
		s.Error("a learned flow outlived drop_flows_on_start")
	}
	s.Reapply()
	s.everyNetworkWorks()
}

func (s *switchLab) missingBridge() {
	before := s.flows()
	s.Here.L2.Kill()
	s.configure("[ovs]\nbridge_mappings = external:br-typo\n")
	err := s.Here.L2.Start(s.Deadline())
	if err == nil {
		err = s.Here.Sync(s.Deadline())
	}
	if !errors.Is(err, lab.ErrExited) || !strings.Contains(s.Here.L2.Process.Log(), "bridge br-typo of physical network external does not exist") {
		s.Errorf("the agent did not exit naming the bridge: %v", err)
	}
	if !slices.Equal(before, s.flows()) {
		s.Error("the failed start changed the flows")
	}
}
