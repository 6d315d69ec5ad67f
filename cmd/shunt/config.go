package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"shunt/agent/admin"
	"shunt/agent/config"
)

func configCommand() *cli.Command {
	return &cli.Command{
		Name:  "config",
		Usage: "print the options in force, with secrets masked",
		Description: `Give it an agent's flags. It fails for a value of the wrong type; shunt check also finds those that do not fit together.

Examples:
  shunt config` + exampleFiles[admin.L3] + "\n  shunt config --json" + exampleFiles[admin.L2] + " | jq .ovs.bridge_mappings",
		Flags: append([]cli.Flag{
			&cli.StringFlag{Name: "agent", Usage: "take the default files and values of `AGENT`, " + agentChoice},
			&cli.BoolFlag{Name: "all", Usage: "also list the options that have their default, as --json always does"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON"},
		}, agentFlags()...),
		Action: runConfig,
	}
}

func runConfig(c *cli.Context) error {
	agent, err := chosenAgent(c)
	if err != nil {
		return err
	}
	in, err := agentInputs(c, agent)
	if err == nil && (agent == admin.L2 || agent == admin.Metering) {
		_, err = in.FollowTopology()
	}
	if err != nil {
		return err
	}
	values, err := in.Config.Values()
	if err != nil {
		return err
	}
	for _, warning := range in.Config.Warnings() {
		fmt.Fprintln(c.App.ErrWriter, "Warning:", warning)
	}
	if c.Bool("json") {
		sections := map[string]map[string]any{}
		for _, v := range values {
			if sections[v.Section] == nil {
				sections[v.Section] = map[string]any{}
			}
			sections[v.Section][v.Name] = v.Value
		}
		return printJSON(c.App.Writer, sections)
	}
	if !c.Bool("all") {
		values = slices.DeleteFunc(values, func(v config.Value) bool { return v.Origin == "" })
	}
	return printValues(c.App.Writer, values)
}

func printValues(out io.Writer, values []config.Value) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	if len(values) == 0 {
		fmt.Fprintln(w, "No option is set; --all lists the defaults.")
	}
	for i, v := range values {
		if i == 0 || v.Section != values[i-1].Section {
			fmt.Fprintf(w, "[%s]\n", v.Section)
		}
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(v.Value); err != nil {
			return err
		}
		origin := cmp.Or(v.Origin, "default")
		if v.NoEffect {
			origin += " (without effect here)"
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\n", v.Name, bytes.TrimSpace(text.Bytes()), origin)
	}
	return w.Flush()
}
