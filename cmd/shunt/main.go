// Shunt replaces Neutron's Open vSwitch and L3 agents, and carries established traffic in eBPF.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/urfave/cli/v2"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newApp().RunContext(ctx, os.Args)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "shunt:", err)
		os.Exit(1)
	}
}

func newApp() *cli.App {
	app := &cli.App{
		Name:    "shunt",
		Usage:   "Neutron's Open vSwitch and L3 agents, with an eBPF fast path",
		Version: version(),
		Commands: []*cli.Command{
			l2AgentCommand(),
			l3AgentCommand(),
			statusCommand(),
			flowsCommand(),
			traceCommand(),
			fastPathCommand(),
			demoCommand(),
			benchCommand(),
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

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "unknown"
}
