package main

import (
	"context"
	"log/slog"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/dhcp"
	"shunt/agent/process"
	neutrondhcp "shunt/agent/source/neutron/dhcp"
)

func dhcpAgentCommand() *cli.Command {
	return &cli.Command{
		Name:        string(admin.DHCP),
		Usage:       "serve DHCP and DNS to networks, in place of neutron-dhcp-agent",
		Description: "Example:\n  shunt dhcp-agent" + exampleFiles[admin.DHCP],
		Flags:       agentFlags("accelerate", "topology"),
		Action:      agentAction(admin.DHCP, runDHCPAgent),
	}
}

func runDHCPAgent(ctx context.Context, p *agentProcess) error {
	source, err := neutrondhcp.New(p.Server, p.DHCP, p.log)
	if err != nil {
		return err
	}
	socket, port, warnings, err := p.open()
	if err != nil {
		return err
	}
	options := dhcpOptions(p.Settings, p.log)
	options.Warnings = warnings
	agent, err := dhcp.New(options, source)
	if err != nil {
		return err
	}
	return runAgent(ctx, p, socket, port, agent, agent.Status, agent.Metrics())
}

// dhcpOptions are those of the agent, and of its dry run.
func dhcpOptions(s *process.Settings, log *slog.Logger) dhcp.Config {
	return dhcp.Config{Settings: s.DHCP, StallTimeout: s.Monitoring.StallTimeout, Log: log}
}
