package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"
)

func manCommand() *cli.Command {
	return &cli.Command{
		Name:        "man",
		Usage:       "print the manual page, in roff",
		Description: "Example:\n  shunt man | man -l -",
		Action: func(c *cli.Context) error {
			_, err := io.WriteString(c.App.Writer, manPage(c.App))
			return err
		},
	}
}

// walkCommands visits commands and those below them, each with the words that name it, such as "shunt fastpath on".
func walkCommands(parent string, commands []*cli.Command, visit func(path string, command *cli.Command)) {
	for _, command := range commands {
		if !command.Hidden && command.Name != "help" {
			path := parent + " " + command.Name
			visit(path, command)
			walkCommands(path, command.Subcommands, visit)
		}
	}
}

const manTrailer = `.SH FILES
.TP
.I /run/shunt
The agents' status sockets.
.TP
.I /sys/fs/bpf/shunt
The fast path's pinned maps and links.
.SH EXIT STATUS
Zero on success, and non-zero if a command fails or finds something wrong.
.SH SEE ALSO
.BR ovs\-vsctl (8),
.BR bpftool (8),
and the pages in the folder
.I share/doc/shunt
beside this installation.
`

func manPage(app *cli.App) string {
	var page strings.Builder
	fmt.Fprintf(&page, ".TH SHUNT 8 \"\" Shunt \"System Manager's Manual\"\n.nh\n.ad l\n.SH NAME\nshunt \\- %s\n", roff(app.Usage))
	page.WriteString(".SH SYNOPSIS\n.B shunt\n.I command\n.RI [ options ]\n.SH DESCRIPTION\n")
	writeRoffText(&page, app.Description)
	page.WriteString(".SH COMMANDS\n")
	walkCommands(app.Name, app.Commands, func(path string, command *cli.Command) {
		fmt.Fprintf(&page, ".SS %s\n", roff(strings.TrimSpace(path+" "+command.ArgsUsage)))
		writeRoffText(&page, strings.ToUpper(command.Usage[:1])+command.Usage[1:]+".\n\n"+command.Description)
		for _, flag := range command.VisibleFlags() {
			if flag != cli.HelpFlag {
				names, usage, _ := strings.Cut(flag.String(), "\t")
				fmt.Fprintf(&page, ".TP\n.B %s\n%s\n", roff(names), roff(strings.TrimSuffix(usage, " (default: false)")))
			}
		}
	})
	return page.String() + manTrailer
}

// writeRoffText fills paragraphs, and keeps indented lines, which are examples, as they are.
func writeRoffText(page *strings.Builder, text string) {
	for line := range strings.SplitSeq(strings.TrimSpace(text), "\n") {
		switch {
		case line == "":
			page.WriteString(".PP\n")
		case line[0] == ' ':
			fmt.Fprintf(page, ".EX\n%s\n.EE\n", roff(line))
		default:
			fmt.Fprintln(page, roff(line))
		}
	}
}

var roffEscapes = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, `"`, `\(dq`)

// roff escapes a line of text. The empty glyph in front keeps a leading full stop from being taken for a request.
func roff(line string) string { return `\&` + roffEscapes.Replace(line) }
