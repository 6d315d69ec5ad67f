package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"shunt/lab/bench"
)

func benchCommand() *cli.Command {
	return &cli.Command{
		Name:  "bench",
		Usage: "measure a bare wire, Open vSwitch and the fast path on two sealed nodes",
		Description: "Workloads: " + strings.Join(bench.Names(), ", ") +
			"\n\nExamples:\n  shunt bench --only vxlan-udp,fip-udp\n  shunt bench --from bench.json --plot bench.svg",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
			&cli.StringSliceFlag{Name: "only", Usage: "run only the workloads `NAME,...`"},
			&cli.IntFlag{Name: "half", DefaultText: "both", Usage: "run only half `N` of the workloads, 1 or 2"},
			&cli.StringFlag{Name: "agents", TakesFile: true, DefaultText: "this one", Usage: "measure the agents of the shunt program in `FILE`"},
			&cli.StringFlag{Name: "profiles", TakesFile: true, Usage: "also profile each measurement with perf, into a file in `DIR`"},
			&cli.StringFlag{Name: "plot", TakesFile: true, Usage: "also draw the results as a chart in `FILE.svg`"},
			&cli.StringSliceFlag{Name: "from", TakesFile: true, Usage: "measure nothing, and show the reports that --json saved in `FILE,...` as one"},
		},
		Action: func(c *cli.Context) error {
			report, err := benchReport(c)
			if err != nil {
				return err
			}
			if c.Bool("json") {
				err = printJSON(c.App.Writer, report)
			} else {
				err = report.WriteTable(c.App.Writer)
			}
			// The chart comes last, so that a bad path does not cost the measurements.
			if err != nil || !c.IsSet("plot") {
				return err
			}
			return report.WritePlot(c.String("plot"))
		},
	}
}

func benchReport(c *cli.Context) (*bench.Report, error) {
	if c.IsSet("from") {
		return bench.ReadReport(c.StringSlice("from"), c.StringSlice("only"))
	}
	binary, err := agentsBinary(c)
	if err != nil {
		return nil, err
	}
	options := bench.Options{
		Binary: binary, Only: c.StringSlice("only"), Half: c.Int("half"), Unit: bench.Nanoseconds,
		Profiles: c.String("profiles"), Progress: c.App.ErrWriter,
	}
	// scripts/guest sets this where it makes the clock count instructions.
	if os.Getenv("ICOUNT") != "" {
		options.Unit = bench.Instructions
	}
	report, err := bench.Run(c.Context, options)
	if err != nil {
		return nil, blameInterrupt(c.Context, err)
	}
	return report, nil
}

func agentsBinary(c *cli.Context) (string, error) {
	if !c.IsSet("agents") {
		return os.Executable()
	}
	binary, err := filepath.Abs(c.String("agents"))
	if err == nil {
		_, err = exec.LookPath(binary)
	}
	if err != nil {
		return "", fmt.Errorf("--agents must name a shunt program: %w", err)
	}
	return binary, nil
}
