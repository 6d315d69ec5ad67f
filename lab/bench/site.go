package bench

import (
	"context"
	"embed"
	"errors"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

//go:embed sites
var topologies embed.FS

// A site is a cluster of two nodes. Workloads that need other settings than the rest have one of their own.
type site struct {
	// name is that of its topology file.
	name    string
	options lab.Options
	// direct has the uplinks receive frames as a NIC does, where the kernel datapath is in use.
	direct bool
}

var (
	basic       = &site{name: "basic", options: lab.Options{Config: withNetworkLog}}
	ipv6        = &site{name: "ipv6"}
	distributed = &site{name: "distributed", options: lab.Options{
		Config:     "[agent]\nenable_distributed_routing = true",
		NodeConfig: map[string]string{"node1": "[DEFAULT]\nagent_mode = dvr_snat", "node2": "[DEFAULT]\nagent_mode = dvr"},
	}}
	kinds = &site{name: "kinds", options: lab.Options{
		TunnelTypes: []model.NetworkType{model.NetworkVXLAN, model.NetworkGeneve, model.NetworkGRE},
	}}
	// Only one node has native XDP, so the two directions compare it with TC.
	direct = &site{name: "direct", direct: true, options: lab.Options{NodeConfig: map[string]string{"node2": "[fastpath]\nuplink_xdp = true"}}}
	hybrid = &site{name: "hybrid", options: lab.Options{Firewall: model.HybridFirewall}}
)

// The hybrid site comes last: it loads br_netfilter, which would weigh on the others' cabling.
var sites = []*site{basic, ipv6, distributed, kinds, direct, hybrid}

// half is 1 for the basic site, which has most workloads, and 2 for the others.
func (s *site) half() int {
	if s == basic {
		return 1
	}
	return 2
}

func (s *site) topology() (*topology.File, error) {
	text, err := topologies.ReadFile("sites/" + s.name + ".yaml")
	if err != nil {
		return nil, err
	}
	return topology.Parse("the benchmark's "+s.name+" topology", text)
}

// requirePrograms names all that the workloads' sites would miss.
func requirePrograms(chosen []workload, profiling bool) error {
	programs := lab.Programs{}
	if profiling {
		programs["perf"] = "linux-perf"
	}
	for _, w := range chosen {
		file, err := w.site.topology()
		if err != nil {
			return err
		}
		programs.AddFor(file, w.site.options.Firewall)
	}
	return programs.Require()
}

// deploy gives the L2 agents the extension log if logs is set, by a topology that has one when they start.
func (s *site) deploy(ctx context.Context, l *lab.Lab, binary string, logs bool) (*lab.Cluster, error) {
	file, err := s.topology()
	if err != nil {
		return nil, err
	}
	options := s.options
	options.Binary, options.Accelerate, options.L2Population = binary, true, true
	// The userspace datapath cannot carry a tap's offloads.
	if l.Datapath == model.KernelDatapath {
		options.NIC = lab.PolledTap
	}
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	first := *file
	if logs {
		first.Logs = everything
	}
	cluster, err := l.Deploy(ctx, &first, options)
	if err == nil && logs {
		err = cluster.Apply(ctx, file)
	}
	if err != nil {
		return nil, err
	}
	if s.direct && l.Datapath == model.KernelDatapath {
		if err := errors.Join(l.JoinUplinks(cluster.Members[0].Node, cluster.Members[1].Node), awaitNativeXDP(ctx, cluster.Members[1])); err != nil {
			return nil, err
		}
	}
	if err := addSubports(cluster); err != nil {
		return nil, err
	}
	return cluster, cluster.AwaitFastPath(ctx, true)
}

// hasVLANDevices says whether a trunk's VM uses its subport. A kernel without OVS's module often lacks 8021q too.
func hasVLANDevices(c *lab.Cluster) bool { return c.Datapath == model.KernelDatapath }

func addSubports(c *lab.Cluster) (err error) {
	for _, parent := range c.Topology.Ports {
		if len(parent.Subports) > 0 && hasVLANDevices(c) {
			port := c.Topology.Port(parent.Subports[0].Port)
			subport := model.Subport{MAC: port.MAC, VLAN: parent.Subports[0].VLAN}
			err = errors.Join(err, c.VM(parent.Name).AddSubport(subport, netip.PrefixFrom(port.Addresses[0], 24)))
		}
	}
	return err
}
