package main

import (
	"context"
	"errors"
	"os"

	"github.com/urfave/cli/v2"

	"shunt/lab/demo"
)

func demoCommand() *cli.Command {
	return &cli.Command{
		Name:        "demo",
		Usage:       "build two sealed nodes on this machine, show Shunt at work on them, and remove them",
		Description: "Example:\n  sudo shunt demo",
		Action: func(c *cli.Context) error {
			binary, err := os.Executable()
			if err != nil {
				return err
			}
			return blameInterrupt(c.Context, demo.Run(c.Context, binary, c.App.Writer))
		},
	}
}

// blameInterrupt replaces the failure of whichever step a signal happened to cut short.
func blameInterrupt(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}
