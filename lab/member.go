package lab

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// Member is a node of a cluster, with its agents.
type Member struct {
	*Node
	L2, L3, Metering *Agent

	binary string
}

func newMember(node *Node, options Options) *Member {
	agent := func(kind admin.Agent) *Agent {
		return &Agent{Binary: options.Binary, Accelerate: options.Accelerate, kind: kind, host: node.Host}
	}
	m := &Member{Node: node, L2: agent(admin.L2), L3: agent(admin.L3), Metering: agent(admin.Metering), binary: options.Binary}
	m.Metering.Accelerate = false // It follows the other two.
	return m
}

func configuration(node *Node, physicalNetwork string, options Options) string {
	var tunnelTypes []string
	for _, kind := range options.TunnelTypes {
		tunnelTypes = append(tunnelTypes, string(kind))
	}
	text := fmt.Sprintf(`[DEFAULT]
host = %s
state_path = %s
interface_driver = openvswitch
[ovs]
datapath_type = %s
local_ip = %s
bridge_mappings = %s:%s
[agent]
tunnel_types = %s
l2_population = %t
arp_responder = %[8]t
[securitygroup]
firewall_driver = %s
`, node.Name, StateDir, node.Datapath, node.LocalIP, physicalNetwork, ExternalBridge,
		cmp.Or(strings.Join(tunnelTypes, ","), string(model.NetworkVXLAN)), options.L2Population,
		cmp.Or(options.Firewall, model.OVSFirewall))
	if options.Lease != 0 {
		text += fmt.Sprintf("[fastpath]\nlease = %g\n", options.Lease.Seconds())
	}
	return text + options.Config + "\n" + options.NodeConfig[node.Name] + "\n"
}

// Shunt runs the shunt command on the node and returns its standard output.
func (m *Member) Shunt(ctx context.Context, args ...string) (string, error) {
	return m.Run(ctx, append([]string{m.binary}, args...)...)
}

// SwitchStatus asks the node's L2 agent for its status.
func (h *Host) SwitchStatus(ctx context.Context) (admin.SwitchStatus, error) {
	return admin.Query[admin.SwitchStatus](ctx, h.Path(model.DefaultRunDir), admin.L2)
}

// RoutingStatus asks the node's L3 agent for its status.
func (h *Host) RoutingStatus(ctx context.Context) (admin.RoutingStatus, error) {
	return admin.Query[admin.RoutingStatus](ctx, h.Path(model.DefaultRunDir), admin.L3)
}

// MeteringStatus asks the node's metering agent for its status.
func (h *Host) MeteringStatus(ctx context.Context) (admin.MeteringStatus, error) {
	return admin.Query[admin.MeteringStatus](ctx, h.Path(model.DefaultRunDir), admin.Metering)
}

func (m *Member) reload(ctx context.Context, topology string) error {
	if err := m.WriteFile(TopologyPath, topology); err != nil {
		return err
	}
	if err := m.L2.reload(ctx); err != nil {
		return err
	}
	return m.L3.reload(ctx)
}

// awaitMetering has the metering agent read the topology only now, so that its answer covers the newest routers.
func (m *Member) awaitMetering(ctx context.Context) error {
	if err := m.Metering.reload(ctx); err != nil {
		return err
	}
	return m.Metering.awaitSync(ctx)
}

// Sync waits until the node's running agents are in sync and have dealt with every plugged port.
func (m *Member) Sync(ctx context.Context) error {
	// Routers come first, because they plug ports.
	if err := m.L3.awaitSync(ctx); err != nil {
		return err
	}
	if err := m.awaitMetering(ctx); err != nil {
		return err
	}
	if m.L2.Process == nil {
		return nil
	}
	// An agent that has yet to hear of a port from OVSDB is in sync as far as it knows.
	devices, err := m.Run(ctx, "ovs-vsctl", "--bare", "--columns=name", "find", "Interface", `external_ids:iface-id!=""`, "type!=patch")
	if err != nil {
		return err
	}
	err = m.L2.await(ctx, func() error {
		status, err := m.SwitchStatus(ctx)
		if err != nil {
			return err
		}
		states := map[string]admin.PortState{}
		for _, port := range status.Ports {
			states[port.Device] = port.State
		}
		for device := range strings.FieldsSeq(devices) {
			if state, known := states[device]; !known && !m.wiredAsTrunk(ctx, device, status.Ports) || state == admin.PortWaiting {
				return fmt.Errorf("%s is not wired yet (%+v)", device, status.Sync)
			}
		}
		return m.L2.inSync(status.Status)
	})
	if err != nil {
		return err
	}
	// The L3 agent may only now have maps to fill.
	return m.L3.awaitSync(ctx)
}
