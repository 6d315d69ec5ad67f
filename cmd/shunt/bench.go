package main

import (
	"encoding/json"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"shunt/lab/bench"
)

func benchCommand() *cli.Command {
	return &cli.Command{
		Name:        "bench",
		Usage:       "measure a bare wire, Open vSwitch and the fast path on two sealed nodes",
		Description: "Workloads: " + strings.Join(bench.Names(), ", "),
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
			&cli.StringSliceFlag{Name: "only", Usage: "run only the workloads `NAME,...`"},
		},
		Action: func(c *cli.Context) error {
			binary, err := os.Executable()
			if err != nil {
				return err
			}
			options := bench.Options{Binary: binary, Only: c.StringSlice("only"), Unit: bench.Nanoseconds, Progress: c.App.ErrWriter}
			// scripts/guest sets this where it makes the clock count instructions.
			if os.Getenv("ICOUNT") != "" {
				options.Unit = bench.Instructions
			}
			report, err := bench.Run(c.Context, options)
			if err != nil {
				return blameInterrupt(c.Context, err)
			}
			if c.Bool("json") {
				encoder := json.NewEncoder(c.App.Writer)
				encoder.SetIndent("", "  ")
				return encoder.Encode(report)
			}
			return report.WriteTable(c.App.Writer)
		},
	}
}
