package main

import (
	"encoding/json"
	"fmt"
	"runtime"
	"runtime/debug"
	"text/tabwriter"

	"github.com/urfave/cli/v2"
)

// build is the output of "shunt version --json".
type build struct {
	Version string `json:"version"`
	// Commit is left out of a binary that was not built in a Git checkout.
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func thisBuild() build {
	b := build{Version: "unknown", Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		b.Version = info.Main.Version
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				b.Commit = setting.Value
			}
		}
	}
	return b
}

func version() string { return thisBuild().Version }

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:        "version",
		Usage:       "show which build this is",
		Description: "Example:\n  shunt version --json",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print JSON"}},
		Action: func(c *cli.Context) error {
			b := thisBuild()
			if c.Bool("json") {
				encoder := json.NewEncoder(c.App.Writer)
				encoder.SetIndent("", "  ")
				return encoder.Encode(b)
			}
			table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
			fmt.Fprintf(table, "Version\t%s\n", b.Version)
			if b.Commit != "" {
				fmt.Fprintf(table, "Commit\t%s\n", b.Commit)
			}
			fmt.Fprintf(table, "Go\t%s\nPlatform\t%s\n", b.Go, b.Platform)
			return table.Flush()
		},
	}
}
