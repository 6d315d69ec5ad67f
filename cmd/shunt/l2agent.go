package main

import (
	"context"
	"log/slog"

	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/l2"
	"shunt/agent/model"
	"shunt/agent/netlog"
	"shunt/agent/process"
	neutronl2 "shunt/agent/source/neutron/l2"
	"shunt/agent/source/topology"
)

func l2AgentCommand() *cli.Command {
	return &cli.Command{
		Name:        string(admin.L2),
		Usage:       "run in the place of neutron-openvswitch-agent",
		Description: "Example:\n  shunt l2-agent --accelerate" + exampleFiles[admin.L2],
		Flags:       agentFlags(),
		Action:      agentAction(admin.L2, runL2Agent),
	}
}

func runL2Agent(ctx context.Context, p *agentProcess) error {
	if err := process.RequireFastPathCapabilities(); err != nil && p.FastPath.Enabled {
		p.warnings = append(p.warnings, err.Error())
	}
	var agent *l2.Agent
	p.Server.Health = func() error { return agent.Health() }
	source, err := p.switchSource()
	if err != nil {
		return err
	}
	socket, err := admin.Listen(p.RunDir, admin.L2)
	if err != nil {
		return err
	}
	port := p.openMetricsPort()
	options := switchOptions(p.Settings, p.log)
	options.Warnings = append(p.logWarnings(), port.warnings...)
	if settings := p.Switch.NetworkLog; settings != nil {
		if options.NetworkLog, err = process.OpenNetworkLog(*settings, process.StockProgram[admin.L2], netlog.SecurityGroupLogger); err != nil {
			return err
		}
	}
	agent = l2.New(options, source)
	p.fleet.Follow(func() admin.Acceleration { return agent.Status().FastPath.Acceleration() })
	admin.Offer(socket, admin.TopicWiring, agent.Wiring)
	admin.OfferStream(socket, admin.TopicEvents, agent.Watch)
	admin.Offer(socket, admin.TopicDrops, agent.FreshDrops)
	admin.OfferDirectory(socket, source.Directory)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return admin.Serve(ctx, socket, agent.StatusWithDrops) })
	go p.serveMetrics(ctx, port, agent, agent.Metrics())
	process.NotifySystemd(ctx, group, p.log, func() admin.Status { return agent.Status().Status }, agent.Alive)
	group.Go(func() error { return agent.Run(ctx) })
	return group.Wait()
}

// switchOptions are those of the agent, and of its dry run.
func switchOptions(s *process.Settings, log *slog.Logger) l2.Options {
	return l2.Options{
		Switch: s.Switch, FastPath: s.FastPath, Extensions: switchExtensions(s.Switch), StallTimeout: s.Monitoring.StallTimeout, Log: log,
	}
}

// switchSource serves the agent, and traces.
type switchSource interface {
	l2.Source
	Directory(context.Context, model.NetworkID) (model.Directory, error)
}

func (p *agentProcess) switchSource() (switchSource, error) {
	if p.Topology != nil {
		return topology.NewSwitchSource(p.TopologyPath, p.Switch, p.reloads, p.log)
	}
	return neutronl2.New(p.Server, p.Switch, p.log)
}
