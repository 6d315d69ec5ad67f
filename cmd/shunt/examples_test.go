package main

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestEveryCommandHasAnExampleOfItsOwnFlags(t *testing.T) {
	flagsOf := map[string][]string{}
	walkCommands("shunt", newApp().Commands, func(path string, command *cli.Command) {
		parent := path[:strings.LastIndex(path, " ")]
		for _, flag := range command.Flags {
			flagsOf[path] = append(flagsOf[path], flag.Names()...)
			flagsOf[parent] = append(flagsOf[parent], flag.Names()...)
		}
	})
	walkCommands("shunt", newApp().Commands, func(path string, _ *cli.Command) {
		help, err := runShunt(t, append(strings.Fields(path)[1:], "--help")...)
		_, examples, _ := strings.Cut(strings.ReplaceAll(help, "\\\n", ""), "Example")
		lines := regexp.MustCompile(path+`\b[^|\n]*`).FindAllString(examples, -1)
		if err != nil || lines == nil {
			t.Errorf("%s --help has no example (%v):\n%s", path, err, help)
		}
		for _, word := range strings.Fields(strings.Join(lines, " ")) {
			if name, ok := strings.CutPrefix(word, "--"); ok && !slices.Contains(flagsOf[path], name) {
				t.Errorf("an example of %s has the unknown flag %s", path, word)
			}
		}
	})
}
