package main

import (
	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/l2"
	"shunt/agent/model"
	neutronl2 "shunt/agent/source/neutron/l2"
	"shunt/agent/source/topology"
)

func l2AgentCommand() *cli.Command {
	return &cli.Command{
		Name:  string(admin.L2),
		Usage: "run in the place of neutron-openvswitch-agent",
		Description: "Example:\n  shunt l2-agent --accelerate --config-file /etc/neutron/neutron.conf \\\n" +
			"    --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini",
		Flags:  agentFlags(),
		Action: agentAction(stockProgram[admin.L2], runL2Agent),
	}
}

func runL2Agent(c *cli.Context, p *process) error {
	settings, err := p.switchSettings()
	if err != nil {
		return err
	}
	if err := requireSwitchCapabilities(settings); err != nil {
		return err
	}
	if err := requireCapabilities("the fast path", fastPathCapabilities); err != nil && p.fastPath.Enabled {
		p.warnings = append(p.warnings, err.Error())
	}
	monitoring, err := p.config.SwitchMonitoring()
	if err != nil {
		return err
	}
	var agent *l2.Agent
	source, err := switchSource(p, settings, func() error { return agent.Health() })
	if err != nil {
		return err
	}
	socket, err := admin.Listen(p.runDir, admin.L2)
	if err != nil {
		return err
	}
	port := p.openMetricsPort(monitoring.Address)
	agent = l2.New(l2.Options{
		Switch: settings, FastPath: p.fastPath, StallTimeout: monitoring.StallTimeout,
		Warnings: append(p.logWarnings(), port.warnings...), Log: p.log,
	}, source)
	admin.Offer(socket, admin.TopicWiring, agent.Wiring)
	group, ctx := errgroup.WithContext(c.Context)
	group.Go(func() error { return admin.Serve(ctx, socket, agent.Status) })
	go p.serveMetrics(ctx, port, admin.L2, agent, agent.Metrics())
	notifySystemd(ctx, group, p.log, func() admin.Status { return agent.Status().Status }, agent.Alive)
	group.Go(func() error { return agent.Run(ctx) })
	return group.Wait()
}

func switchSource(p *process, settings model.SwitchSettings, health func() error) (l2.Source, error) {
	if p.topology != "" {
		return topology.NewSwitchSource(p.topology, settings, p.reloads, p.log)
	}
	server, err := p.serverSettings()
	if err != nil {
		return nil, err
	}
	server.Health = health
	if server.ResourceProviders, err = p.config.ResourceProviders(settings); err != nil {
		return nil, err
	}
	return neutronl2.New(server, settings, p.log)
}
