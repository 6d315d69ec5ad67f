package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"strconv"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/metering"
	"shunt/agent/process"
	neutronmetering "shunt/agent/source/neutron/metering"
	"shunt/agent/source/topology"
)

func meteringAgentCommand() *cli.Command {
	return &cli.Command{
		Name:        string(admin.Metering),
		Usage:       "count and report routers' traffic by label, in place of neutron-metering-agent",
		Description: "Example:\n  shunt metering-agent" + exampleFiles[admin.Metering],
		Flags:       agentFlags("accelerate"),
		Action:      agentAction(admin.Metering, runMeteringAgent),
	}
}

func runMeteringAgent(ctx context.Context, p *agentProcess) error {
	source, err := p.meteringSource()
	if err != nil {
		return err
	}
	notifier, err := neutronmetering.NewNotifier(p.Host, p.Notifications, p.NotificationBroker, p.log)
	if err != nil {
		return err
	}
	socket, port, warnings, err := p.open()
	if err != nil {
		return err
	}
	options := meteringOptions(p.Settings, p.log)
	options.Warnings = warnings
	agent, err := metering.New(options, source, notifier)
	if err != nil {
		return err
	}
	return runAgent(ctx, p, socket, port, agent, agent.Status, agent.Metrics())
}

// meteringOptions are those of the agent, and of its dry run.
func meteringOptions(s *process.Settings, log *slog.Logger) metering.Config {
	return metering.Config{Settings: s.Metering, PinPath: s.FastPath.PinPath, StallTimeout: s.Monitoring.StallTimeout, Log: log}
}

func (p *agentProcess) meteringSource() (metering.Source, error) {
	if p.Topology != nil {
		return topology.NewMeteringSource(p.TopologyPath, p.Host, p.reloads, p.log)
	}
	return neutronmetering.New(p.Server, p.Metering, p.log)
}

func printMetering(w io.Writer, status *admin.MeteringStatus) {
	printField(w, "Unreported", strconv.Itoa(status.Unreported))
	if len(status.Labels) == 0 {
		printField(w, "Labels", "none")
		return
	}
	fmt.Fprintln(w, "\nLABEL\tNAME\tROUTER\tPACKETS\tBYTES\tFAST PACKETS")
	for _, label := range status.Labels {
		printRow(w, string(label.ID), label.Name.Short(), string(label.Router), fmt.Sprint(label.Packets), fmt.Sprint(label.Bytes), fmt.Sprint(label.FastPackets))
	}
}
