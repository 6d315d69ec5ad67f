package bench

import (
	"context"
	"embed"
	"strings"

	"shunt/agent/model"
	"shunt/agent/topology"
	"shunt/lab"
)

//go:embed sites
var topologies embed.FS

// A site is a cluster of two nodes. Workloads that need other settings than the rest have one of their own.
type site struct {
	// name is that of its topology file.
	name    string
	options lab.Options
}

var (
	basic       = &site{name: "basic"}
	ipv6        = &site{name: "ipv6"}
	distributed = &site{"distributed", lab.Options{
		Config:     "[agent]\nenable_distributed_routing = true",
		NodeConfig: map[string]string{"node1": "[DEFAULT]\nagent_mode = dvr_snat", "node2": "[DEFAULT]\nagent_mode = dvr"},
	}}
	hybrid = &site{"hybrid", lab.Options{Firewall: model.HybridFirewall}}
	// More ports on the hybrid site would lengthen the iptables chains that its own workload passes.
	hybridTaps = &site{"hybrid-taps", hybrid.options}
)

// The hybrid sites come last: they load br_netfilter, which would weigh on the others' cabling.
var sites = []*site{basic, ipv6, distributed, hybrid, hybridTaps}

func (s *site) deploy(ctx context.Context, l *lab.Lab, binary string) (*lab.Cluster, error) {
	text, err := topologies.ReadFile("sites/" + s.name + ".yaml")
	if err != nil {
		return nil, err
	}
	file, err := topology.Parse("the benchmark's "+s.name+" topology", text)
	if err != nil {
		return nil, err
	}
	options := s.options
	options.Binary, options.Accelerate, options.L2Population, options.NICs = binary, true, true, map[string]lab.NIC{}
	for _, port := range file.Ports {
		// The userspace datapath cannot carry TSO, which is what the taps are for.
		if strings.HasPrefix(port.Name, "tcp-") && l.Datapath == model.KernelDatapath {
			options.NICs[port.Name] = lab.PolledTap
		}
	}
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	cluster, err := l.Deploy(ctx, file, options)
	if err != nil {
		return nil, err
	}
	return cluster, cluster.AwaitFastPath(ctx, true)
}
