package main

import (
	"github.com/urfave/cli/v2"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/l3"
	"shunt/agent/model"
	neutronl3 "shunt/agent/source/neutron/l3"
	"shunt/agent/source/topology"
)

func l3AgentCommand() *cli.Command {
	return &cli.Command{
		Name:  "l3-agent",
		Usage: "run routers and floating IPs, in place of neutron-l3-agent",
		Description: "Example:\n  shunt l3-agent --accelerate --config-file /etc/neutron/neutron.conf \\\n" +
			"    --config-file /etc/neutron/l3_agent.ini",
		Flags:  agentFlags(),
		Action: agentAction(stockProgram[admin.L3], runL3Agent),
	}
}

func runL3Agent(c *cli.Context, p *process) error {
	settings, err := p.config.Router()
	if err != nil {
		return err
	}
	if err := requireRouterCapabilities(); err != nil {
		return err
	}
	monitoring, err := p.config.RouterMonitoring()
	if err != nil {
		return err
	}
	source, err := p.routerSource(settings)
	if err != nil {
		return err
	}
	socket, err := admin.Listen(p.runDir, admin.L3)
	if err != nil {
		return err
	}
	port := p.openMetricsPort(monitoring.Address)
	agent, err := l3.New(l3.Config{
		Settings: settings, FastPath: p.fastPath, StallTimeout: monitoring.StallTimeout,
		Warnings: append(p.logWarnings(), port.warnings...), Log: p.log,
	}, source)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(c.Context)
	group.Go(func() error { return admin.Serve(ctx, socket, agent.Status) })
	go p.serveMetrics(ctx, port, admin.L3, agent, agent.Metrics())
	notifySystemd(ctx, group, p.log, func() admin.Status { return agent.Status().Status }, agent.Alive)
	group.Go(func() error { return agent.Run(ctx) })
	return group.Wait()
}

func (p *process) routerSource(settings model.RouterSettings) (l3.Source, error) {
	if p.topology != "" {
		return topology.NewRouterSource(p.topology, p.host, p.reloads, p.log)
	}
	server, err := p.serverSettings()
	if err != nil {
		return nil, err
	}
	return neutronl3.New(server, settings, p.log)
}
