package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/metadata"
	neutronmetadata "shunt/agent/source/neutron/metadata"
)

func metadataAgentCommand() *cli.Command {
	return &cli.Command{
		Name:        string(admin.Metadata),
		Usage:       "pass guests' requests for metadata on to Nova, in place of neutron-metadata-agent",
		Description: "Example:\n  shunt metadata-agent" + exampleFiles[admin.Metadata],
		Flags:       agentFlags("accelerate", "topology"),
		Action:      agentAction(admin.Metadata, runMetadataAgent),
	}
}

func runMetadataAgent(ctx context.Context, p *agentProcess) error {
	// The agent keeps about a megabyte, and Go would let four of garbage gather on every node.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(25)
	}
	source, err := neutronmetadata.New(p.Server, p.Metadata, p.log)
	if err != nil {
		return err
	}
	socket, port, warnings, err := p.open()
	if err != nil {
		return err
	}
	agent, err := metadata.New(metadata.Config{Settings: p.Metadata, Warnings: warnings, Log: p.log}, source)
	if err != nil {
		return err
	}
	return runAgent(ctx, p, socket, port, agent, agent.Status, agent.Metrics())
}
