//go:build e2e

// Package l2_test runs the L2 agent and its OVS client inside the test, against real daemons. A test is the agent's
// source here, so it can hold back what a topology file says all at once.
package l2_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l2"
	"shunt/agent/l2/ext/dvr"
	"shunt/agent/l2/ext/ovsfw"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// node is a lab with one node.
type node struct {
	labtest.T
	*lab.Node
}

func newNode(t *testing.T) *node {
	t.Helper()
	n := &node{T: labtest.For(t)}
	n.Node = labtest.Value(labtest.New(t).AddNode(n.Deadline(), "node1", netip.Addr{}))(t)
	return n
}

func (n *node) run(argv ...string) string {
	n.Helper()
	return strings.TrimSpace(n.Command(n.Namespace, argv...))
}

// flows returns a bridge's flows with their cookies, sorted.
func (n *node) flows(bridge string, filter ...string) string {
	n.Helper()
	return n.run(append([]string{"ovs-ofctl", "-O", "OpenFlow14", "--no-stats", "--rsort", "dump-flows", bridge}, filter...)...)
}

func (n *node) ovsSettings() model.OVSSettings {
	return model.OVSSettings{
		Connection: "unix:" + n.Path("/run/openvswitch/db.sock"), RunDir: n.Path("/run/openvswitch"),
		Timeout: time.Minute, IntegrationBridge: lab.IntegrationBridge, Datapath: n.Datapath,
	}
}

// plug plugs a VM in, and returns an answer that puts it on a VXLAN network.
func (n *node) plug(number byte, vni model.SegmentID, groups ...model.GroupID) *model.Port {
	n.Helper()
	port := &model.Port{
		ID: model.PortID(fmt.Sprint("vm", number)), MAC: model.MAC{0xfa, 5: number},
		Network: model.NetworkID(fmt.Sprint("net", vni)), Segment: model.Segment{Type: model.NetworkVXLAN, ID: vni},
		IPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 1, 0, number})}, AdminUp: true, PortSecurity: true, Groups: groups,
	}
	_, err := n.Plug(n.Deadline(), lab.VMSpec{Port: port.ID, MAC: port.MAC})
	n.Must(err)
	return port
}

func answers(ports ...*model.Port) map[model.PortID]*model.Port {
	byID := map[model.PortID]*model.Port{}
	for _, port := range ports {
		byID[port.ID] = port
	}
	return byID
}

// agent is a running L2 agent, and the source that drives it.
type agent struct {
	*node
	l2   *l2.Agent
	stop func()

	running  chan struct{}
	updates  chan<- model.SwitchUpdate
	revision uint64

	mu     sync.Mutex
	events map[model.PortID][]model.PortState
}

type source struct{ *agent }

func (s source) Run(ctx context.Context, updates chan<- model.SwitchUpdate) error {
	s.updates = updates
	close(s.running)
	<-ctx.Done()
	return nil
}

func (s source) Notify(event model.SwitchEvent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, state := range event.Ports {
		s.events[id] = append(s.events[id], state)
	}
}

func (source) Status() model.SourceStatus { return model.SourceStatus{Kind: "test", Connected: true} }

// startAgent returns when the agent has started its source.
func (n *node) startAgent(adjustments ...func(*model.SwitchSettings)) *agent {
	n.Helper()
	a := &agent{node: n, running: make(chan struct{}), events: map[model.PortID][]model.PortState{}}
	settings := model.SwitchSettings{
		OVS: n.ovsSettings(), Controller: "tcp:127.0.0.1:6633", Firewall: model.OVSFirewall,
		BridgeMappings: map[string]string{"external": lab.ExternalBridge},
		Tunnels: model.TunnelSettings{
			Types: []model.NetworkType{model.NetworkVXLAN}, Bridge: "br-tun", IntegrationPatch: "patch-tun", TunnelPatch: "patch-int",
			LocalIP: n.LocalIP, L2Population: true,
		},
	}
	for _, adjust := range adjustments {
		adjust(&settings)
	}
	options := l2.Options{Log: slog.New(slog.NewTextHandler(n.Output(), nil)), Switch: settings, Extensions: []plan.Extension{new(ovsfw.Extension)}}
	if settings.DistributedRouting {
		options.Extensions = append(options.Extensions, dvr.Extension{})
	}
	a.l2 = l2.New(options, source{a})
	ctx, cancel := context.WithCancel(n.Context())
	ended := make(chan error, 1)
	go func() { ended <- a.l2.Run(ctx) }()
	select {
	case <-a.running:
	case err := <-ended:
		cancel()
		n.Fatalf("the agent ended without starting its source: %v", err)
	}
	a.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			n.Error(err)
		}
	})
	n.Cleanup(a.stop)
	return a
}

// send returns when the agent has made a pass with the update.
func (a *agent) send(update model.SwitchUpdate) {
	a.Helper()
	a.revision++
	update.Revision = a.revision
	a.updates <- update
	a.awaitSync(func(state admin.Sync) bool { return state.Revision == a.revision })
}

func (a *agent) awaitSync(wanted func(admin.Sync) bool) {
	a.Helper()
	a.Await(func() error {
		if status := a.l2.Status(); !wanted(status.Sync) {
			return fmt.Errorf("status is %+v", status)
		}
		return nil
	})
}

func inSync(state admin.Sync) bool { return state.InSync }

func (a *agent) port(id model.PortID) admin.Port {
	ports := a.l2.Status().Ports
	if i := slices.IndexFunc(ports, func(p admin.Port) bool { return p.ID == id }); i >= 0 {
		return ports[i]
	}
	return admin.Port{}
}

// awaitEvents waits until the source has heard exactly these states of a port, since it was last asked.
func (a *agent) awaitEvents(id model.PortID, want ...model.PortState) {
	a.Helper()
	a.Await(func() error {
		a.mu.Lock()
		defer a.mu.Unlock()
		if !slices.Equal(a.events[id], want) {
			return fmt.Errorf("events of %s are %v, want %v", id, a.events[id], want)
		}
		delete(a.events, id)
		return nil
	})
}
