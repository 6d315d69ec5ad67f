package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:        "completion",
		Usage:       "print a script that completes commands and flags",
		ArgsUsage:   "bash|zsh|fish",
		Description: "Example:\n  source <(shunt completion bash)",
		Action: func(c *cli.Context) (err error) {
			var script string
			switch shell := strings.Join(c.Args().Slice(), " "); shell {
			case "bash":
				script = fmt.Sprintf(bashCompletion, completionCases(c.App))
			case "zsh":
				script = fmt.Sprintf(zshCompletion, completionCases(c.App))
			case "fish":
				if script, err = c.App.ToFishCompletion(); err != nil {
					return err
				}
			default:
				return fmt.Errorf("no completion for the shell %q; say bash, zsh or fish", shell)
			}
			_, err = io.WriteString(c.App.Writer, script)
			return err
		},
	}
}

// The scripts hold the whole command tree, so that pressing Tab never runs a command. Where they have nothing to
// offer, the shell completes file names.
const (
	bashCompletion = `_shunt() {
	local line="shunt ${COMP_WORDS[*]:1:COMP_CWORD-1} " word=${COMP_WORDS[COMP_CWORD]} next flags
%s	[[ $word == -* ]] && next=$flags
	mapfile -t COMPREPLY < <(compgen -W "$next" -- "$word")
}
complete -o default -F _shunt shunt
`
	zshCompletion = `#compdef shunt
_shunt() {
	local line="shunt ${words[2,CURRENT-1]} " next flags
%s	[[ $PREFIX == -* ]] && next=$flags
	compadd -- ${=next} || _files
}
if [[ $funcstack[1] == _shunt ]]; then _shunt "$@"; else compdef _shunt shunt; fi
`
)

// completionCases returns shell code that sets $next and $flags to what may follow $line.
func completionCases(app *cli.App) string {
	cases := ""
	add := func(path string, commands []*cli.Command, flags []cli.Flag) {
		var commandNames []string
		for _, command := range commands {
			commandNames = append(commandNames, command.Name)
		}
		flagNames := []string{"--help"}
		for _, flag := range flags {
			if flag != cli.HelpFlag {
				flagNames = append(flagNames, "--"+flag.Names()[0])
			}
		}
		// The first pattern that matches counts, so a command goes before its parent.
		cases = fmt.Sprintf("\t'%s '*) next='%s' flags='%s' ;;\n",
			path, strings.Join(commandNames, " "), strings.Join(flagNames, " ")) + cases
	}
	add(app.Name, app.VisibleCommands(), app.VisibleFlags())
	walkCommands(app.Name, app.Commands, func(path string, command *cli.Command) {
		add(path, command.VisibleCommands(), command.VisibleFlags())
	})
	return "\tcase $line in\n" + cases + "\tesac\n"
}
