//go:build e2e

package packaging

import (
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
)

func run(t *testing.T, folder string, argv ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Dir = folder
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", argv, err, output)
	}
	return string(output)
}

// newMachine returns a host on which changes to the system's folders go to memory, where nothing else sees them.
func newMachine(t *testing.T) *lab.Host {
	host, err := labtest.New(t).AddHost("machine")
	labtest.Must(t, err)
	labtest.For(t).Shell(host.Namespace, `for folder in usr etc var; do
		mkdir -p /run/changed/$folder /run/work/$folder
		mount -n -t overlay -o lowerdir=/$folder,upperdir=/run/changed/$folder,workdir=/run/work/$folder overlay /$folder
	done`)
	return host
}

// expectInstallation checks that nothing was started or enabled, and then that all parts work.
func expectInstallation(t *testing.T, machine *lab.Host, prefix, commit string) {
	t.Helper()
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, "pgrep -l shunt || true; find /run/changed -path '*.wants*' -o -path '*/etc/systemd*'"), "^$"))
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `"$1/bin/shunt" version`, prefix), "Commit +"+commit))
	// systemd-analyze finds the units by name, and checks that their program and manual page are there.
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, "systemd-analyze verify shunt-l2-agent.service shunt-l3-agent.service shunt-dhcp-agent.service shunt-metadata-agent.service shunt-metering-agent.service 2>&1"), "^$"))
	for agent, stock := range map[string]string{
		"l2": "neutron-openvswitch-agent", "l3": "neutron-l3-agent", "dhcp": "neutron-dhcp-agent", "metadata": "neutron-metadata-agent",
		"metering": "neutron-metering-agent",
	} {
		labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `cat "$1"`, prefix+"/lib/systemd/system/shunt-"+agent+"-agent.service"),
			"(?s)\nConflicts="+stock+".service\n.*\nType=notify\nExecStart="+prefix+"/bin/shunt "+agent+"-agent .*\nWatchdogSec="))
	}
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `cat "$1/lib/systemd/system/shunt-l2-agent.service"`, prefix),
		"\nExecStopPost="+prefix+"/bin/shunt fastpath hand-over "))
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `bash -c 'source "$0" && complete -p shunt' "$1/share/bash-completion/completions/shunt"
		zsh -fc 'autoload -U +X _shunt'`, prefix), "-F _shunt"))
	labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `cd /; "$1/bin/shunt" demo`, prefix), "(?s)allowed.*blocked.*reaches web.*Removed the nodes"))
}

// TestInstallations tests the last commit, not the working tree.
func TestInstallations(t *testing.T) {
	source, err := filepath.Abs("../..")
	labtest.Must(t, err)
	folder := t.TempDir()
	clone := filepath.Join(folder, "clone")
	run(t, folder, "git", "clone", "--quiet", "file://"+source, clone)
	commit := strings.TrimSpace(run(t, clone, "git", "rev-parse", "HEAD"))
	run(t, clone, "make", "install", "DESTDIR="+filepath.Join(folder, "staged here"))
	deb := func(arch string) string {
		run(t, clone, "make", "deb", "ARCH="+arch)
		run(t, folder, "sh", "-c", `mv clone/bin/shunt_*_"$0".deb "$0".deb`, arch)
		return filepath.Join(folder, arch+".deb")
	}
	native := deb(runtime.GOARCH)

	run(t, folder, "dpkg-deb", "--raw-extract", deb("arm64"), "arm64")
	labtest.Must(t, labtest.Matches(readFile(t, folder+"/arm64/DEBIAN/control"), `\nVersion: \d.*\nArchitecture: arm64\n`))
	binary, err := elf.Open(folder + "/arm64/usr/bin/shunt")
	labtest.Must(t, err)
	defer binary.Close()
	if binary.Machine != elf.EM_AARCH64 || binary.Section(".interp") != nil {
		t.Errorf("the package for arm64 holds a binary for %s, or one that is not static", binary.Machine)
	}
	labtest.Must(t, os.RemoveAll(clone))
	expectManual(t, folder+"/staged here/usr/local/share/doc/shunt")
	expectManual(t, folder+"/arm64/usr/share/doc/shunt")

	t.Run("make install", func(t *testing.T) {
		t.Parallel()
		machine := newMachine(t)
		labtest.For(t).Shell(machine.Namespace, `tar -C "$1/usr/local" -c . | tar -C /usr/local -x --keep-directory-symlink`, filepath.Join(folder, "staged here"))
		expectInstallation(t, machine, "/usr/local", commit)
	})
	t.Run("make deb", func(t *testing.T) {
		t.Parallel()
		machine := newMachine(t)
		// The machine seems to run systemd, and notes what the package asks of it.
		labtest.For(t).Shell(machine.Namespace, `mkdir -p /run/systemd/system
			printf '#!/bin/sh\necho "$@" >>/run/systemctl.log\n' >/usr/bin/systemctl
			dpkg --no-triggers --install "$1"`, native)
		labtest.Must(t, labtest.Matches(readFile(t, machine.Path("/run/systemctl.log")), "^daemon-reload\n$"))
		expectInstallation(t, machine, "/usr", commit)
		labtest.For(t).Shell(machine.Namespace, "dpkg --no-triggers --purge shunt")
		labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, "find /run/changed/usr -name '*shunt*'; cat /run/systemctl.log"),
			"^daemon-reload\ndisable --now shunt-l2-agent.service shunt-l3-agent.service shunt-dhcp-agent.service shunt-metadata-agent.service shunt-metering-agent.service\n(daemon-reload\n)+$"))
	})
}
