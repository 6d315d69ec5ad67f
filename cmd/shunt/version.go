package main

import (
	"cmp"
	"fmt"
	"runtime"
	"text/tabwriter"

	"github.com/urfave/cli/v2"
)

// build is the output of "shunt version --json".
type build struct {
	Version string `json:"version"`
	// Commit is left out of a binary that was not built by make in a Git checkout.
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

// The Makefile sets these.
var stampedVersion, stampedCommit string

func thisBuild() build {
	return build{Version: version(), Commit: stampedCommit, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
}

func version() string { return cmp.Or(stampedVersion, "unknown") }

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:        "version",
		Usage:       "show which build this is",
		Description: "Example:\n  shunt version --json",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print JSON"}},
		Action: func(c *cli.Context) error {
			b := thisBuild()
			if c.Bool("json") {
				return printJSON(c.App.Writer, b)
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
