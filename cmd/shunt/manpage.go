package main

import (
	"io"
	"regexp"
	"strings"

	"github.com/urfave/cli/v2"
)

func manCommand() *cli.Command {
	return &cli.Command{
		Name:        "man",
		Usage:       "print the manual page, in roff",
		Description: "Example:\n  shunt man | man -l -",
		Action: func(c *cli.Context) error {
			page, err := manPage()
			if err == nil {
				_, err = io.WriteString(c.App.Writer, page)
			}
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

// example matches indented lines.
var example = regexp.MustCompile(`(?m)(^ .*\n?)+`)

func manPage() (string, error) {
	markdown := func(description string) string { return example.ReplaceAllString(description, "\n```\n$0\n```\n") }
	app := newApp()
	app.Description = markdown(app.Description)
	// Of a command, the library shows only the last word of its name, its Usage and its flags.
	walkCommands(app.Name, app.Commands, func(path string, command *cli.Command) {
		command.Name = strings.TrimSpace(path + " " + command.ArgsUsage)
		command.Usage = strings.ToUpper(command.Usage[:1]) + command.Usage[1:] + ".\n\n" + markdown(command.Description)
	})
	page, err := app.ToMan()
	return page + manTrailer, err
}
