package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestManPageRendersEveryCommandAndFlag(t *testing.T) {
	page, err := runShunt(t, "man")
	if err != nil {
		t.Fatal(err)
	}
	var warnings strings.Builder
	man := exec.Command("man", "--warnings", "--local-file", "-")
	man.Stdin, man.Stderr, man.Env = strings.NewReader(page), &warnings, append(os.Environ(), "LC_ALL=C", "MANWIDTH=200")
	text, err := man.Output()
	if err != nil || warnings.Len() > 0 {
		t.Fatalf("man: %v\n%s", err, &warnings)
	}
	// The heading of a subcommand is indented.
	flush := strings.ReplaceAll(string(text), "\n   shunt ", "\nshunt ")
	walkCommands("shunt", newApp().Commands, func(path string, command *cli.Command) {
		_, section, found := strings.Cut(flush, "\n"+path)
		if !found {
			t.Errorf("the page has no section for %s", path)
		}
		section, _, _ = strings.Cut(section, "\nshunt ")
		for _, flag := range command.VisibleFlags() {
			if !strings.Contains(section, "--"+flag.Names()[0]) {
				t.Errorf("the section for %s lacks --%s", path, flag.Names()[0])
			}
		}
	})
}

func TestShellsComplete(t *testing.T) {
	// Each prints the completions of $LINE, one to a line. That of zsh stands in for its line editor.
	for shell, script := range map[string]string{
		"bash": `source $SCRIPT; COMP_WORDS=($LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _shunt; printf '%s\n' "${COMPREPLY[@]}"`,
		"zsh": `compdef() { :; }; compadd() { shift; print -l -- ${(M)@:#$PREFIX*}; }; source $SCRIPT
			words=(${=LINE}); CURRENT=$#words; PREFIX=$words[-1]; _shunt`,
		"fish": `source $SCRIPT; complete --do-complete $LINE | cut -f1`,
	} {
		text, err := runShunt(t, "completion", shell)
		if err != nil {
			t.Fatal(err)
		}
		home := t.TempDir()
		if err := os.WriteFile(filepath.Join(home, "script"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		for line, want := range map[string]string{
			"shunt l2-a": "l2-agent", "shunt fastpath det": "detach", "shunt l3-agent --debug --accel": "--accelerate",
			"shunt fastpath off --pin": "--pin-path",
		} {
			cmd := exec.Command(shell, "-c", script)
			cmd.Dir, cmd.Env = home, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + home, "SCRIPT=./script", "LINE=" + line}
			if got, err := cmd.CombinedOutput(); err != nil || strings.TrimSpace(string(got)) != want {
				t.Errorf("%s completes %q with %q (%v), want %q", shell, line, got, err, want)
			}
		}
	}
	if _, err := runShunt(t, "completion", "csh"); err == nil || !strings.Contains(err.Error(), `"csh"`) {
		t.Errorf("an unknown shell: %v", err)
	}
}

func TestVersion(t *testing.T) {
	text, err := runShunt(t, "version", "--json")
	if err != nil {
		t.Fatal(err)
	}
	var got map[string]string
	if err := json.Unmarshal([]byte(text), &got); err != nil || got["version"] == "" || got["go"] != runtime.Version() ||
		got["platform"] != "linux/"+runtime.GOARCH {
		t.Errorf("printed %s (%v)", text, err)
	}
	if text, err = runShunt(t, "version"); err != nil || !strings.Contains(text, got["version"]) {
		t.Errorf("printed %q (%v)", text, err)
	}
}

func TestStockNamesChooseTheAgent(t *testing.T) {
	for line, want := range map[string]string{
		"/usr/bin/neutron-openvswitch-agent --config-file a": "shunt l2-agent --config-file a",
		"neutron-l3-agent":           "shunt l3-agent",
		"neutron-dhcp-agent":         "shunt dhcp-agent",
		"neutron-metadata-agent":     "shunt metadata-agent",
		"neutron-metering-agent":     "shunt metering-agent",
		"neutron-l3-agent --version": "shunt --version",
		"shunt status":               "shunt status",
	} {
		if got := strings.Join(commandLine(strings.Fields(line)), " "); got != want {
			t.Errorf("%q runs %q, want %q", line, got, want)
		}
	}
}
