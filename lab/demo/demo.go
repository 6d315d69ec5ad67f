// Package demo shows Shunt at work on a small sealed cluster.
package demo

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

//go:embed topology.yaml
var topologyText []byte

// timeout only ends a demo that is stuck. It allows for emulation.
const timeout = 5 * time.Minute

type demo struct {
	*lab.Cluster
	binary string
	out    io.Writer
}

// Run builds a cluster with the shunt at binary, tells out what it does there, and removes the cluster.
func Run(ctx context.Context, binary string, out io.Writer) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errors.New("the demo is stuck"))
	defer cancel()
	file, err := topology.Parse("the demo's topology", topologyText)
	if err != nil {
		return err
	}
	programs := lab.Programs{}
	programs.AddFor(file, model.OVSFirewall)
	if err := programs.Require(); err != nil {
		return err
	}
	l, err := lab.New()
	if err != nil {
		return err
	}
	defer func() {
		l.Close()
		fmt.Fprintln(out, "\nRemoved the nodes and all that ran on them.")
	}()

	fmt.Fprintf(out, "Building two sealed nodes on the %s\n", lab.DescribeDatapath(l.Datapath))
	cluster, err := l.Deploy(ctx, file, lab.Options{Binary: binary, Accelerate: true, L2Population: true, Unaddressed: true})
	if err != nil {
		return err
	}
	d := demo{cluster, binary, out}
	for _, port := range file.Ports {
		vm := d.VM(port.Name)
		if err := useDHCP(ctx, vm); err != nil {
			return err
		}
		d.item("VM %-6s  %-10s  on %s, VXLAN network %s, addressed by DHCP", port.Name, vm.IPv4(), port.Node, port.Network)
	}
	router := file.Routers[0]
	d.item("Router     %-10s  on %s, gateway %s", router.Interfaces[0].Addresses[0], router.Node, router.Gateway.Addresses[0])
	for _, scene := range []func(context.Context) error{d.showSecurityGroup, d.showRouter, d.showThroughput} {
		if err := scene(ctx); err != nil {
			return err
		}
	}
	return nil
}

// floatingIP returns that of the VM called web.
func (d demo) floatingIP() netip.Addr { return d.Topology.Routers[0].FloatingIPs[0].Address }

func (d demo) heading(text string) { fmt.Fprintf(d.out, "\n%s\n", text) }

func (d demo) item(format string, args ...any) { fmt.Fprintf(d.out, "  "+format+"\n", args...) }
