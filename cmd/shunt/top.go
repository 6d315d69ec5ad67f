package main

import (
	"cmp"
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
	"shunt/agent/diagnose/top"
	"shunt/agent/model"
)

// How many connections are listed for each port and router, and for one that is asked for by name.
const fewConnections, manyConnections = 3, 20

func topCommand() *cli.Command {
	return &cli.Command{
		Name:  "top",
		Usage: "rank ports and routers by their traffic, with their busiest connections",
		Description: "Counts what takes OVS as well as what is accelerated, over one second. Refreshes in a terminal until it is\n" +
			"interrupted, and prints once otherwise.\n\n" +
			"Examples:\n  shunt top\n  shunt top --sort drops --json | jq '.ports[0] | {name, drop_reasons}'",
		Flags: append(configFlags(), runDirFlag(),
			&cli.StringFlag{Name: "sort", Value: string(top.ByBytes), Usage: "rank by `KEY`: bytes, packets, connections or drops"},
			&cli.StringFlag{Name: "port", Usage: "show only `PORT`, with more connections: " + admin.PortForms},
			&cli.StringFlag{Name: "router", Usage: "show only `ROUTER`, with more connections: a name, an id or the start of one"},
			&cli.BoolFlag{Name: "once", Usage: "print once, also in a terminal"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON, once"},
		),
		Action: runTop,
	}
}

func runTop(c *cli.Context) error {
	request := top.Request{
		Port: c.String("port"), Router: c.String("router"), Order: top.Order(c.String("sort")),
		Connections: fewConnections, Interval: rateInterval,
	}
	if !slices.Contains(top.Orders, request.Order) {
		return usageError(c, fmt.Errorf("--sort: %q is none of bytes, packets, connections and drops", request.Order), false)
	}
	if request.Port != "" || request.Router != "" {
		request.Connections = manyConnections
	}
	conf, err := loadConfig(c)
	if err != nil {
		return err
	}
	if request.RunDir, err = conf.RunDir(); err != nil {
		return err
	}
	for {
		report, err := top.Measure(c.Context, request)
		window := terminalOf(c.App.Writer)
		switch {
		case c.Err() != nil:
			return nil
		case err != nil:
			return err
		case c.Bool("json"):
			return printJSON(c.App.Writer, report)
		case window == nil || c.Bool("once"):
			_, err := fmt.Fprintln(c.App.Writer, strings.Join(slices.Concat(topTables(report)), "\n"))
			return err
		}
		title := fmt.Sprintf("%s, by %s; Ctrl-C ends it", time.Now().Format(time.TimeOnly), request.Order)
		if _, err := io.WriteString(c.App.Writer, topScreen(title, report, window)); err != nil {
			return err
		}
	}
}

// terminalOf returns nil unless w is a terminal.
func terminalOf(w io.Writer) *unix.Winsize {
	file, ok := w.(*os.File)
	if !ok {
		return nil
	}
	window, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ)
	if err != nil {
		return nil
	}
	// A serial line has no size.
	return &unix.Winsize{Row: cmp.Or(window.Row, 24), Col: cmp.Or(window.Col, 80)}
}

// topScreen cuts the tables to a terminal. Routers get a third of it, or what the ports leave.
func topScreen(title string, report *top.Report, window *unix.Winsize) string {
	const home, clearLine, clearRest = "\x1b[H", "\x1b[K", "\x1b[J"
	const firstRow = 3 // It follows an empty line and the heading.
	warnings, ports, routers := topTables(report)
	room := max(int(window.Row)-2-len(warnings), 0)
	routers = routers[:min(len(routers), room, max(firstRow, room/3, room-len(ports)))]
	ports = ports[:min(len(ports), room-len(routers))]
	screen := home
	for _, line := range slices.Concat([]string{title}, warnings, ports, routers) {
		screen += fmt.Sprintf("%.*s%s\n", int(window.Col)-1, line, clearLine)
	}
	return screen + clearRest
}

// topTables returns lines. A connection has its rates in the columns of its port's or router's.
func topTables(report *top.Report) (warnings, ports, routers []string) {
	for _, warning := range report.Warnings {
		warnings = append(warnings, "Warning: "+warning)
	}
	ports = topTable("BYTES/S\tPACKETS/S\tNEW/S\tDROPS/S\tSENT\tPORT", func(w io.Writer) {
		for _, p := range report.Ports {
			var sent string
			if p.Bytes > 0 {
				sent = fmt.Sprintf("%.0f%%", 100*p.Sent.Bytes/p.Bytes)
			}
			printLoad(w, p.Load, sent, strings.TrimSpace(talkerLabel(p.ID, p.Name)+" "+joinAddresses(p.Addresses)))
		}
	})
	if len(report.Routers) == 0 {
		return warnings, ports, nil
	}
	routers = topTable("BYTES/S\tPACKETS/S\tNEW/S\tDROPS/S\tROUTER", func(w io.Writer) {
		for _, r := range report.Routers {
			printLoad(w, r.Load, talkerLabel(r.ID, r.Name))
		}
	})
	if len(report.Ports) == 0 {
		return warnings, nil, routers
	}
	return warnings, ports, slices.Insert(routers, 0, "")
}

func topTable(heading string, rows func(io.Writer)) []string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	rows(table)
	_ = table.Flush() // A Builder never fails.
	return strings.Split(strings.TrimSuffix(text.String(), "\n"), "\n")
}

func printLoad(w io.Writer, load top.Load, more ...string) {
	printRow(w, append([]string{scaled(load.Bytes), scaled(load.Packets), scaled(load.NewConnections), scaled(load.Drops)}, more...)...)
	for _, c := range load.Connections {
		fmt.Fprintf(w, "  %s\t  %s\t\t%s  %s\n", scaled(c.Bytes), scaled(c.Packets), strings.Repeat("\t", len(more)), describeConnection(c))
	}
}

// talkerLabel does not repeat a topology's id as its name.
func talkerLabel[ID ~string](id ID, name model.Name) string {
	if name == model.Name(id) {
		name = ""
	}
	return shortLabel(id, name)
}

func describeConnection(c top.Connection) string {
	end := func(address netip.Addr, port uint16) string {
		if c.SourcePort == 0 && c.DestinationPort == 0 {
			return address.String()
		}
		return netip.AddrPortFrom(address, port).String()
	}
	if !c.Source.IsValid() {
		return "not IP"
	}
	text := fmt.Sprintf("%s %s > %s", c.Protocol, end(c.Source, c.SourcePort), end(c.Destination, c.DestinationPort))
	if c.Accelerated {
		return text + ", fast"
	}
	return text
}
