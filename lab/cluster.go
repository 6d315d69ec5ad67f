package lab

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// Files on every member of a cluster. The agents are given both.
const (
	ConfigPath   = StateDir + "/shunt.conf"
	TopologyPath = StateDir + "/topology.yaml"
)

// Options shape a cluster. Only Binary must be set.
type Options struct {
	// Binary is the absolute path of shunt. It must not be under /run.
	Binary     string
	Accelerate bool
	// L2Population turns the ARP responder on too.
	L2Population bool
	// Firewall is by default the Open vSwitch firewall. With the hybrid one, every VM is plugged through a Linux bridge.
	Firewall model.Firewall
	// TunnelTypes is by default VXLAN alone.
	TunnelTypes []model.NetworkType
	// Underlay places the tunnel address on every node. The topology's addresses choose between IPv4 and IPv6.
	Underlay Underlay
	// Underlays overrides Underlay, by the name of a node.
	Underlays map[string]Underlay
	// Lease is the fast path's lease; zero leaves the default.
	Lease time.Duration
	// Config is INI text that is read after the lab's own, and so overrides it.
	Config string
	// NodeConfig is more of it, by the name of a node, and is read last.
	NodeConfig map[string]string
	// NIC is the kind of every VM's NIC, except for the ports that NICs names.
	NIC  NIC
	NICs map[string]NIC
	// Unaddressed plugs VMs without addresses, so that they can get them by DHCP.
	Unaddressed bool
	// BeforeAgents runs when the nodes are up and the VMs are plugged, but no agent has started.
	BeforeAgents func(*Cluster) error
}

// Cluster is a lab in which Shunt's agents follow a topology, with a VM on each of its ports. Every node runs an L2
// agent, an L3 agent too once there is a router, and a metering agent once there is a label. A VM has a default route if
// its subnet had a router when it was plugged.
type Cluster struct {
	*Lab
	// Topology is the one last applied. It may be edited and given to Apply again.
	Topology *topology.File
	// Members are in the order of the topology's nodes.
	Members []*Member

	options Options
	vms     map[string]*VM
}

// Deploy builds a topology in the lab, starts the agents and waits until they are in sync. The topology may name one
// physical network, which is mapped to ExternalBridge.
func (l *Lab) Deploy(ctx context.Context, file *topology.File, options Options) (*Cluster, error) {
	text, file, err := checked(file)
	if err != nil {
		return nil, err
	}
	physicalNetwork, err := onlyPhysicalNetwork(file)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Lab: l, Topology: file, Members: make([]*Member, len(file.Nodes)), options: options, vms: map[string]*VM{}}
	var group errgroup.Group
	for i, spec := range file.Nodes {
		group.Go(func() error {
			node, err := l.addNode(ctx, spec.Name, spec.TunnelAddress, cmp.Or(options.Underlays[spec.Name], options.Underlay))
			if err != nil {
				return err
			}
			c.Members[i] = newMember(node, options)
			if err := node.WriteFile(ConfigPath, configuration(node, physicalNetwork, options)); err != nil {
				return err
			}
			return node.WriteFile(TopologyPath, text)
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if err := c.plugMissing(ctx); err != nil {
		return nil, err
	}
	if options.BeforeAgents != nil {
		if err := options.BeforeAgents(c); err != nil {
			return nil, err
		}
	}
	if err := c.each(func(m *Member) error {
		if err := m.L2.Start(ctx); err != nil {
			return err
		}
		return c.startRouterAgents(ctx, m)
	}); err != nil {
		return nil, err
	}
	return c, c.Sync(ctx)
}

// startRouterAgents starts a member's L3 agent for the cluster's first router, wherever that is: a distributed router
// follows its VMs. Its metering agent starts for the first label. An agent that was stopped stays so.
func (c *Cluster) startRouterAgents(ctx context.Context, m *Member) error {
	for agent, work := range map[*Agent]int{m.L3: len(c.Topology.Routers), m.Metering: len(c.Topology.MeteringLabels)} {
		if everStarted := agent.revision > 0; everStarted || work == 0 {
			continue
		}
		if err := agent.Start(ctx); err != nil {
			return err
		}
	}
	return nil
}

// checked returns a topology's text, and a copy of it that is known to be valid.
func checked(file *topology.File) (string, *topology.File, error) {
	text, err := file.Marshal()
	if err != nil {
		return "", nil, err
	}
	file, err = topology.Parse("topology", text)
	return string(text), file, err
}

func onlyPhysicalNetwork(file *topology.File) (string, error) {
	var names []string
	for _, network := range file.Networks {
		if name := network.PhysicalNetwork; name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	switch len(names) {
	case 0:
		return "external", nil
	case 1:
		return names[0], nil
	}
	return "", fmt.Errorf("a lab has one physical network, but the topology names %q", names)
}

// Member returns the member of that name, or nil.
func (c *Cluster) Member(name string) *Member {
	for _, member := range c.Members {
		if member.Name == name {
			return member
		}
	}
	return nil
}

// VM returns the VM on the port of that name, or nil.
func (c *Cluster) VM(port string) *VM { return c.vms[port] }

func (c *Cluster) each(f func(*Member) error) error {
	var group errgroup.Group
	for _, member := range c.Members {
		group.Go(func() error { return f(member) })
	}
	return group.Wait()
}

// Apply gives every node a changed topology, and waits until the agents that are running have put it in force.
// A port without a VM gets one. VMs that exist stay as they are, also if their port has changed or gone.
func (c *Cluster) Apply(ctx context.Context, file *topology.File) error {
	text, _, err := checked(file)
	if err != nil {
		return err
	}
	c.Topology = file
	if err := c.each(func(m *Member) error { return m.reload(ctx, text) }); err != nil {
		return err
	}
	if err := c.plugMissing(ctx); err != nil {
		return err
	}
	if err := c.each(func(m *Member) error { return c.startRouterAgents(ctx, m) }); err != nil {
		return err
	}
	return c.Sync(ctx)
}

// Sync waits until the agents that are running are in sync and have dealt with every plugged port.
func (c *Cluster) Sync(ctx context.Context) error {
	return c.each(func(m *Member) error { return m.Sync(ctx) })
}

// Unplug destroys the VM on a port. The next Apply makes a new one if the topology still has the port.
func (c *Cluster) Unplug(ctx context.Context, port string) error {
	vm := c.vms[port]
	if vm == nil {
		return fmt.Errorf("no VM is plugged into port %s", port)
	}
	delete(c.vms, port)
	return vm.Unplug(ctx)
}

func (c *Cluster) plugMissing(ctx context.Context) error {
	plugged := make([]*VM, len(c.Topology.Ports))
	err := c.each(func(m *Member) (err error) {
		for i, port := range c.Topology.Ports {
			if port.Node == m.Name && c.vms[port.Name] == nil && !isSubport(c.Topology, port.Name) {
				if plugged[i], err = m.Plug(ctx, c.vmSpec(port)); err != nil {
					return err
				}
			}
		}
		return nil
	})
	for _, vm := range plugged {
		if vm != nil {
			c.vms[string(vm.Port)] = vm
		}
	}
	return err
}

func (c *Cluster) vmSpec(port topology.Port) VMSpec {
	network := c.Topology.Network(port.Network)
	spec := VMSpec{Port: model.PortID(port.Name), MAC: port.MAC, MTU: network.EffectiveMTU(), NIC: c.options.NIC}
	spec.Hybrid = c.options.Firewall == model.HybridFirewall
	if len(port.Subports) > 0 {
		spec.Bridge = TrunkBridge(model.TrunkID(port.Name))
	}
	if nic, ok := c.options.NICs[port.Name]; ok {
		spec.NIC = nic
	}
	if c.options.Unaddressed {
		return spec
	}
	for _, address := range port.Addresses {
		bits := usualSubnetBits(address)
		if subnet, ok := network.Subnet(address); ok {
			bits = subnet.Bits()
		}
		spec.Addresses = append(spec.Addresses, netip.PrefixFrom(address, bits))
	}
	spec.Gateways = c.gateways(port.Network, spec.Addresses)
	return spec
}

// gateways returns, for each family, the first address of a router's interface that shares a subnet with addresses.
func (c *Cluster) gateways(network string, addresses []netip.Prefix) []netip.Addr {
	var gateways []netip.Addr
	for _, router := range c.Topology.Routers {
		port := router.Interface(network)
		if port == nil {
			continue
		}
		for _, gateway := range port.Addresses {
			if slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return p.Contains(gateway) }) &&
				!slices.ContainsFunc(gateways, func(other netip.Addr) bool { return other.Is4() == gateway.Is4() }) {
				gateways = append(gateways, gateway)
			}
		}
	}
	return gateways
}

// Counters returns the hits and misses of the fast path, summed over the nodes.
func (c *Cluster) Counters(ctx context.Context) (hits, misses uint64, err error) {
	for _, member := range c.Members {
		status, err := member.SwitchStatus(ctx)
		if err != nil {
			return 0, 0, err
		}
		hits, misses = hits+status.FastPath.Hits, misses+status.FastPath.Misses
	}
	return hits, misses, nil
}

// Shunt runs the shunt command with these arguments on every node.
func (c *Cluster) Shunt(ctx context.Context, args ...string) error {
	return c.each(func(m *Member) error {
		_, err := m.Shunt(ctx, args...)
		return err
	})
}

// AwaitFastPath waits until every L2 agent reports the fast path as enabled, or as not enabled.
func (c *Cluster) AwaitFastPath(ctx context.Context, enabled bool) error {
	return c.each(func(m *Member) error {
		return m.L2.await(ctx, func() error {
			status, err := m.SwitchStatus(ctx)
			if err == nil && status.FastPath.Enabled != enabled {
				err = fmt.Errorf("fastpath.enabled is %t: %s", status.FastPath.Enabled, status.FastPath.Reason)
			}
			return err
		})
	})
}
