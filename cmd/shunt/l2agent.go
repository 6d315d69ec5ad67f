package main

import (
	"errors"

	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/l2"
	"shunt/agent/topology"
)

func l2AgentCommand() *cli.Command {
	return &cli.Command{
		Name:   string(admin.L2),
		Usage:  "run in the place of neutron-openvswitch-agent",
		Flags:  agentFlags(),
		Action: agentAction("neutron-openvswitch-agent", runL2Agent),
	}
}

func runL2Agent(c *cli.Context, p *process) error {
	settings, err := p.switchSettings()
	if err != nil {
		return err
	}
	source, err := switchSource(p)
	if err != nil {
		return err
	}
	socket, err := admin.Listen(p.runDir, admin.L2)
	if err != nil {
		return err
	}
	agent := l2.New(l2.Options{Switch: settings, FastPath: p.fastPath, Warnings: p.logWarnings(), Log: p.log}, source)
	group, ctx := errgroup.WithContext(c.Context)
	group.Go(func() error { return admin.Serve(ctx, socket, agent.Status) })
	group.Go(func() error { return agent.Run(ctx) })
	return group.Wait()
}

func switchSource(p *process) (l2.Source, error) {
	if p.topology == "" {
		return nil, errors.New("no source of desired state; pass --topology")
	}
	return topology.NewSwitchSource(p.topology, p.host, p.reloads, p.log)
}
