package main

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/config"
	"shunt/agent/dhcp"
	"shunt/agent/diagnose"
	"shunt/agent/l2"
	"shunt/agent/l3"
	"shunt/agent/metering"
	"shunt/agent/process"
)

func checkCommand() *cli.Command {
	return &cli.Command{
		Name:  "check",
		Usage: "say whether an agent would work on this node, and change nothing",
		Description: `Give it an agent's flags, and run it as that agent runs: same user, capabilities and mounts.
It exits with 1 if it finds an error. The examples read the same files as Shunt's systemd units.

Examples:
  shunt check --agent l2-agent` + exampleFiles[admin.L2] + "\n  shunt check --agent l3-agent --diff" + exampleFiles[admin.L3] +
			"\n  shunt check --agent dhcp-agent" + exampleFiles[admin.DHCP] + "\n  shunt check --agent metadata-agent" + exampleFiles[admin.Metadata] +
			"\n  shunt check --agent metering-agent" + exampleFiles[admin.Metering],
		Flags: append([]cli.Flag{
			&cli.StringFlag{Name: "agent", Usage: "check for `AGENT`, " + agentChoice + ", with any other that a topology needs here"},
			&cli.BoolFlag{Name: "diff", Usage: "also list the flows, ports and rules that the agent would change"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
		}, agentFlags()...),
		Action: runCheck,
	}
}

func runCheck(c *cli.Context) error {
	agent, err := chosenAgent(c)
	if err != nil {
		return err
	}
	noLog := slog.New(slog.DiscardHandler)
	checkup := diagnose.Check(c.Context, diagnose.Request{
		Agent: agent, Guessed: c.String("agent") == "", Diff: c.Bool("diff"),
		Load: func(agent admin.Agent) (process.Inputs, error) { return agentInputs(c, agent) },
		Switch: func(ctx context.Context, s *process.Settings, read diagnose.ReadPorts) (admin.SwitchDryRun, error) {
			return l2.DryRun(ctx, switchOptions(s, noLog), read)
		},
		Router: func(ctx context.Context, s *process.Settings, read diagnose.ReadRouters) (admin.RoutingDryRun, error) {
			return l3.DryRun(ctx, routerOptions(s, noLog), read)
		},
		DHCP: func(ctx context.Context, s *process.Settings, read diagnose.ReadNetworks) (admin.DHCPDryRun, error) {
			return dhcp.DryRun(ctx, dhcpOptions(s, noLog), read)
		},
		Metering: func(ctx context.Context, s *process.Settings, read diagnose.ReadLabels) (admin.MeteringDryRun, error) {
			return metering.DryRun(ctx, meteringOptions(s, noLog), read)
		},
	})
	if c.Bool("json") {
		err = printJSON(c.App.Writer, checkup)
	} else {
		err = checkup.Print(c.App.Writer)
	}
	if failed := checkup.Count(diagnose.SeverityError); failed > 0 && err == nil {
		return fmt.Errorf("%d of %d findings are errors", failed, len(checkup.Findings))
	}
	return err
}

const (
	agentNames  = "l2-agent, l3-agent, dhcp-agent, metadata-agent or metering-agent"
	agentChoice = agentNames + "; by default the one that a configuration file is named after, and otherwise l2-agent"
)

// chosenAgent returns the one that --agent names, or else the one that the configuration files are named after.
func chosenAgent(c *cli.Context) (admin.Agent, error) {
	if agent := admin.Agent(c.String("agent")); slices.Contains(admin.Agents, agent) {
		return agent, nil
	} else if agent != "" {
		return "", fmt.Errorf("--agent is %q, but must be %s", agent, agentNames)
	}
	// The L3 and DHCP agents are often given the metadata agent's file too, and the metering agent the L3 agent's.
	for _, agent := range []admin.Agent{admin.Metering, admin.L3, admin.DHCP, admin.Metadata} {
		if slices.ContainsFunc(configSources(c), func(source config.Source) bool {
			return strings.Contains(source.Path, agent.Short()+"_agent") || strings.Contains(source.Path, string(agent))
		}) {
			return agent, nil
		}
	}
	return admin.L2, nil
}
