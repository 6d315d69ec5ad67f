package main

import (
	"os"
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

func TestExamplesReadTheFilesOfTheSystemdUnits(t *testing.T) {
	fileFlags := regexp.MustCompile(`(\s+\\?\s*--config-(file|dir) \S+)+`)
	words := func(text string) string { return strings.Join(strings.Fields(strings.ReplaceAll(text, `\`, "")), " ") }
	unitOf := map[string]string{}
	for _, agent := range []string{"l2-agent", "l3-agent", "dhcp-agent", "metadata-agent", "metering-agent"} {
		unit, err := os.ReadFile("../../packaging/systemd/shunt-" + agent + ".service.in")
		if err != nil {
			t.Fatal(err)
		}
		unitOf[words(fileFlags.FindString(string(unit)))] = agent
	}
	var checked []string
	walkCommands("shunt", newApp().Commands, func(path string, command *cli.Command) {
		for _, files := range fileFlags.FindAllString(command.Description, -1) {
			agent := unitOf[words(files)]
			if agent == "" {
				t.Errorf("an example of %s reads other files than the units: %s", path, words(files))
			} else if command.Name == "check" && strings.Contains(command.Description, "--agent "+agent) {
				checked = append(checked, agent)
			}
		}
	})
	if len(checked) != len(unitOf) {
		t.Errorf("shunt check has examples for %v, not for all agents", checked)
	}
}
