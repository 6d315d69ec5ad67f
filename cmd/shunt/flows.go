package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
)

// rateInterval is the time over which rates are measured.
const rateInterval = time.Second

func flowsCommand() *cli.Command {
	return &cli.Command{
		Name:  "flows",
		Usage: "list the flows that the fast path carries, the busiest first",
		Description: "Rates are measured over one second. A segmentation-offloaded packet counts once.\n" +
			"A connection that has opened in the fast path is listed with its state and the rules that allow it.\n\n" +
			"Example:\n  shunt flows --port 10.1.0.11 --watch",
		Flags: append(configFlags(), runDirFlag(), pinPathFlag(),
			&cli.StringFlag{Name: "port", Usage: "only flows from or to `PORT`: " + admin.PortForms},
			&cli.BoolFlag{Name: "watch", Usage: "repeat every second until interrupted"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON; with --watch, one object a line"},
		),
		Action: listFlows,
	}
}

func listFlows(c *cli.Context) error {
	node, err := locateFastPath(c)
	if err != nil {
		return err
	}
	var only admin.Port
	if c.IsSet("port") {
		if only, err = node.findPort(c); err != nil {
			return err
		}
	}
	before, err := diagnose.SampleFlows(node.pinPath)
	for ticks := time.Tick(rateInterval); err == nil; {
		select {
		case <-c.Done():
			return nil
		case <-ticks:
		}
		var now diagnose.FlowSample
		if now, err = diagnose.SampleFlows(node.pinPath); err != nil {
			break
		}
		// The maps can be read without an agent. Devices then stand for their ports.
		status, statusErr := admin.Query[admin.SwitchStatus](c.Context, node.runDir, admin.L2)
		if statusErr != nil && !errors.Is(statusErr, admin.ErrNotRunning) && c.Err() == nil {
			return statusErr
		}
		talkers := slices.DeleteFunc(diagnose.Talkers(before, now, status.Ports), func(t diagnose.Talker) bool {
			return only.ID != "" && t.From.Device != only.Device && t.To.Device != only.Device
		})
		if slices.ContainsFunc(talkers, func(t diagnose.Talker) bool { return t.Connection != nil }) {
			wiring, err := admin.Ask[admin.Wiring](c.Context, node.runDir, admin.L2, admin.TopicWiring)
			if err != nil && !errors.Is(err, admin.ErrNotRunning) && c.Err() == nil {
				return err
			}
			diagnose.NewPolicies(wiring).Annotate(talkers)
		}
		if err = showTalkers(c, talkers); !c.Bool("watch") {
			break
		}
		before = now
	}
	return hintAtPinPath(err)
}

func showTalkers(c *cli.Context, talkers []diagnose.Talker) error {
	w := c.App.Writer
	if c.Bool("json") {
		return json.NewEncoder(w).Encode(struct {
			Flows []diagnose.Talker `json:"flows"`
		}{talkers})
	}
	if c.Bool("watch") {
		shown := len(talkers)
		if size, err := unix.IoctlGetWinsize(int(os.Stdout.Fd()), unix.TIOCGWINSZ); err == nil {
			const clearScreen, otherLines = "\x1b[H\x1b[2J", 3
			shown = min(shown, max(int(size.Row)-otherLines, 1))
			fmt.Fprint(w, clearScreen)
		}
		fmt.Fprintf(w, "%s, %d flows\n", time.Now().Format(time.TimeOnly), len(talkers))
		talkers = talkers[:shown]
	}
	return printTalkers(w, talkers)
}

func printTalkers(w io.Writer, talkers []diagnose.Talker) error {
	if len(talkers) == 0 {
		_, err := fmt.Fprintln(w, "The fast path carries no flow.")
		return err
	}
	translated := func(end netip.AddrPort, to netip.Addr, port uint16) string {
		if port != 0 {
			return fmt.Sprintf("%s as %s", end, netip.AddrPortFrom(cmp.Or(to, end.Addr()), port))
		}
		if to.IsValid() {
			return fmt.Sprintf("%s as %s", end, to)
		}
		return end.String()
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "FROM\tTO\tPROTO\tSOURCE\tDESTINATION\tPACKETS\tBYTES\tPACKETS/S\tBIT/S\tSTATE\tALLOWED BY")
	for _, t := range talkers {
		source, destination := translated(t.Source, t.NewSource, t.NewSourcePort), translated(t.Destination, t.NewDestination, t.NewDestinationPort)
		state := "lease"
		if t.Connection != nil {
			state = t.Connection.State
		} else if !t.Source.IsValid() {
			source, destination, state = t.SourceMAC.String(), t.DestinationMAC.String(), "path"
		}
		var rules []string
		for _, permit := range t.AllowedBy {
			rules = append(rules, permit.Rule)
		}
		printRow(table, t.From.String(), t.To.String(), t.Protocol, source, destination, scaled(float64(t.Packets)), scaled(float64(t.Bytes)),
			scaled(t.PacketsPerSecond), scaled(t.BitsPerSecond), state, strings.Join(rules, ","))
	}
	return table.Flush()
}

// scaled gives a number with an SI prefix.
func scaled(n float64) string {
	if n < 1000 {
		return fmt.Sprintf("%.0f", n)
	}
	prefixes := "kMGTPE"
	for n /= 1000; n >= 1000; n /= 1000 {
		prefixes = prefixes[1:]
	}
	return fmt.Sprintf("%.1f%c", n, prefixes[0])
}
