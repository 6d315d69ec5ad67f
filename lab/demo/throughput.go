package demo

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"text/tabwriter"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/load"
)

const (
	burst = 1500 * time.Millisecond
	// firstPort starts the range that the topology's security groups allow for load.
	firstPort = 5000
)

type trial struct {
	title   string
	pattern load.Pattern
	path    load.Path
}

type outcome struct {
	load.Sample
	hits uint64
}

func (d demo) trials() []trial {
	client, web := d.VM("client"), d.VM("web")
	path := func(from *lab.Namespace, to *lab.VM, target netip.Addr) load.Path {
		return load.Path{Client: from, Server: to.Namespace, Target: netip.AddrPortFrom(target, firstPort)}
	}
	return []trial{
		{"TCP, client -> web", load.Bulk, path(client.Namespace, web, web.IPv4())},
		{"UDP, client -> web", load.Datagrams, path(client.Namespace, web, web.IPv4())},
		{"UDP, outside -> floating IP", load.Datagrams, path(d.Outside, web, d.floatingIP())},
	}
}

func (d demo) showThroughput(ctx context.Context) error {
	d.heading("Throughput on the " + lab.DescribeDatapath(d.Datapath) + ", with `shunt fastpath off` and `on`")
	trials := d.trials()
	off, err := d.try(ctx, trials, false)
	if err != nil {
		return err
	}
	on, err := d.try(ctx, trials, true)
	if err != nil {
		return err
	}
	table := tabwriter.NewWriter(d.out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\t\toff\ton\tspeed-up\tfast-path hits")
	var missed error
	for i, t := range trials {
		fmt.Fprintf(table, "\t%s\t%s\t%s\t%.1fx\t%d off, %d on\n",
			t.title, t.rate(off[i].Sample), t.rate(on[i].Sample), on[i].Rate()/off[i].Rate(), off[i].hits, on[i].hits)
		if on[i].hits == 0 {
			missed = fmt.Errorf("%s: the fast path was not hit", t.title)
		}
	}
	err = table.Flush()
	if d.Datapath == model.UserspaceDatapath {
		d.item("This kernel has no openvswitch module, and the userspace datapath is slow on veths, so these")
		d.item("speed-ups flatter Shunt. `make bench` compares it with the kernel datapath.")
	}
	return errors.Join(err, missed)
}

func (t trial) rate(sample load.Sample) string {
	if t.pattern == load.Bulk {
		return fmt.Sprintf("%.0f Mbit/s", sample.Rate()*load.BulkBytes*8/1e6)
	}
	return fmt.Sprintf("%.0f packets/s", sample.Rate())
}

func (d demo) try(ctx context.Context, trials []trial, accelerated bool) ([]outcome, error) {
	mode, port := "off", uint16(firstPort)
	if accelerated {
		mode, port = "on", port+uint16(len(trials))
	}
	if err := d.Shunt(ctx, "fastpath", mode); err != nil {
		return nil, err
	}
	switching, cancel := context.WithTimeout(ctx, allowedWithin)
	defer cancel()
	if err := d.AwaitFastPath(switching, accelerated); err != nil {
		return nil, err
	}
	outcomes := make([]outcome, len(trials))
	for i, t := range trials {
		var err error
		t.path.Target = netip.AddrPortFrom(t.path.Target.Addr(), port+uint16(i))
		if outcomes[i], err = d.run(ctx, t); err != nil {
			return nil, err
		}
	}
	return outcomes, nil
}

func (d demo) run(ctx context.Context, t trial) (outcome, error) {
	generator, err := load.Open(ctx, t.pattern, t.path)
	if err != nil {
		return outcome{}, err
	}
	defer generator.Close()
	before, _, err := d.Counters(ctx)
	if err != nil {
		return outcome{}, err
	}
	sample, err := generator.Run(ctx, burst)
	if err != nil {
		return outcome{}, err
	}
	after, _, err := d.Counters(ctx)
	return outcome{sample, after - before}, err
}
