package main

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/l3"
	"shunt/agent/netlog"
	"shunt/agent/process"
	neutronl3 "shunt/agent/source/neutron/l3"
	"shunt/agent/source/topology"
)

func l3AgentCommand() *cli.Command {
	return &cli.Command{
		Name:        "l3-agent",
		Usage:       "run routers and floating IPs, in place of neutron-l3-agent",
		Description: "Example:\n  shunt l3-agent --accelerate" + exampleFiles[admin.L3],
		Flags:       agentFlags(),
		Action:      agentAction(admin.L3, runL3Agent),
	}
}

func runL3Agent(ctx context.Context, p *agentProcess) error {
	source, err := p.routerSource()
	if err != nil {
		return err
	}
	socket, port, warnings, err := p.open()
	if err != nil {
		return err
	}
	options := routerOptions(p.Settings, p.log)
	options.Warnings = warnings
	if options.NetworkLog, err = p.openRouterLog(); err != nil {
		return err
	}
	agent, err := l3.New(options, source)
	if err != nil {
		return err
	}
	admin.Offer(socket, admin.TopicRouterWiring, agent.Wiring)
	p.fleet.Follow(agent.Acceleration)
	return runAgent(ctx, p, socket, port, agent, agent.Status, agent.Metrics())
}

// routerOptions are those of the agent, and of its dry run.
func routerOptions(s *process.Settings, log *slog.Logger) l3.Config {
	return l3.Config{Settings: s.Router, FastPath: s.FastPath, Extensions: routerExtensions, StallTimeout: s.Monitoring.StallTimeout, Log: log}
}

// openRouterLog returns nil if nothing can be logged.
func (p *agentProcess) openRouterLog() (*netlog.RouterLog, error) {
	settings, program := p.Router.NetworkLog, process.StockProgram[admin.L3]
	if settings == nil {
		return nil, nil
	}
	snat, errSNAT := process.OpenNetworkLog(*settings, program, netlog.SNATLogger)
	firewall, errFirewall := process.OpenNetworkLog(*settings, program, netlog.FirewallLogger)
	return netlog.NewRouterLog(*settings, snat, firewall, p.log), cmp.Or(errSNAT, errFirewall)
}

func (p *agentProcess) routerSource() (l3.Source, error) {
	if p.Topology != nil {
		return topology.NewRouterSource(p.TopologyPath, p.Host, p.reloads, p.log)
	}
	return neutronl3.New(p.Server, p.Router, p.log)
}
