package main

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"shunt/loader"
)

func fastPathCommand() *cli.Command {
	return &cli.Command{
		Name:        "fastpath",
		Usage:       "work the fast path's kill switch",
		Description: "The switch acts at once, needs no running agent, and keeps its position until the node reboots.",
		Subcommands: []*cli.Command{
			modeCommand("on", loader.On, "accelerate traffic again", "the fast path is on"),
			modeCommand("off", loader.Off, "pass every packet to OVS", "the fast path is off; all traffic takes OVS"),
			modeCommand("detach", loader.Detached, "switch off, and take the programs from their devices",
				"the fast path is detached; all traffic takes OVS"),
		},
		Action: func(c *cli.Context) error {
			return fmt.Errorf("say on, off or detach; see %s --help", c.Command.HelpName)
		},
	}
}

func modeCommand(name string, mode loader.Mode, usage, done string) *cli.Command {
	return &cli.Command{
		Name:         name,
		Usage:        usage,
		Flags:        append(configFlags(), &cli.StringFlag{Name: "pin-path", Usage: "the `DIR` of the pinned maps; equals [fastpath] pin_path"}),
		Before:       refuseArguments,
		OnUsageError: usageError,
		Action: func(c *cli.Context) error {
			conf, err := loadConfig(c)
			if err != nil {
				return err
			}
			settings, err := conf.FastPath()
			if err != nil {
				return err
			}
			err = loader.SetMode(settings.PinPath, mode)
			if errors.Is(err, loader.ErrNotLoaded) {
				return fmt.Errorf("%w; if the agent uses another pin path, pass its --config-file, or --pin-path", err)
			}
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(c.App.Writer, done)
			return err
		},
	}
}
