// Shunt replaces Neutron's Open vSwitch, L3, DHCP, metadata and metering agents, and carries established traffic in eBPF.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"shunt/agent/process"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newApp().RunContext(ctx, commandLine(os.Args))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "shunt:", err)
		os.Exit(1)
	}
}

// commandLine turns that of a stock agent into Shunt's. Started under that name, the binary is that agent.
func commandLine(args []string) []string {
	for agent, program := range process.StockProgram {
		switch {
		case filepath.Base(args[0]) != program:
		case slices.Contains(args, "--version"):
			return []string{"shunt", "--version"}
		default:
			return append([]string{"shunt", string(agent)}, args[1:]...)
		}
	}
	return args
}

func newApp() *cli.App {
	app := &cli.App{
		Name:  "shunt",
		Usage: "Neutron's Open vSwitch, L3, DHCP, metadata and metering agents, with an eBPF fast path",
		Description: "Started under a stock agent's name, such as neutron-l3-agent, shunt runs that agent.\n\n" +
			"Example:\n  shunt demo",
		Version: version(),
		Commands: []*cli.Command{
			l2AgentCommand(),
			l3AgentCommand(),
			dhcpAgentCommand(),
			metadataAgentCommand(),
			meteringAgentCommand(),
			configCommand(),
			checkCommand(),
			bundleCommand(),
			statusCommand(),
			topCommand(),
			flowsCommand(),
			watchCommand(),
			traceCommand(),
			fastPathCommand(),
			demoCommand(),
			benchCommand(),
			versionCommand(),
			completionCommand(),
			manCommand(),
		},
		Action: func(c *cli.Context) error {
			if c.Args().Present() {
				return fmt.Errorf("no command %q; see shunt --help", c.Args().First())
			}
			return cli.ShowAppHelp(c)
		},
		OnUsageError: usageError,
	}
	for _, command := range app.Commands {
		command.OnUsageError = usageError
		if command.ArgsUsage == "" && command.Subcommands == nil && command.Before == nil {
			command.Before = refuseArguments
		}
	}
	return app
}

// usageError keeps the cause from scrolling away under the help text.
func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see %s --help", err, c.Command.HelpName)
}

// refuseArguments matters because parsing stops at the first argument: any flag after it would be ignored.
func refuseArguments(c *cli.Context) error {
	if c.Args().Present() {
		return fmt.Errorf("unexpected argument %q; see %s --help", c.Args().First(), c.Command.HelpName)
	}
	return nil
}

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
