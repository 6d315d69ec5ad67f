//go:build e2e

package packaging

import (
	"testing"

	"shunt/lab/labtest"
)

func TestDemoAndBenchNameEveryMissingProgramFirst(t *testing.T) {
	machine := newMachine(t)
	// This removes them only from the machine's view, which is in memory.
	labtest.For(t).Shell(machine.Namespace, `for program in haproxy ovsdb-server iptables-restore modprobe; do
		for folder in /usr/bin /usr/sbin; do rm -f $folder/$program; done
	done`)
	for command, want := range map[string]string{
		"demo":  "haproxy, iptables-restore, ovsdb-server; on Debian, run: apt install haproxy iptables openvswitch-switch",
		"bench": "haproxy, iptables-restore, modprobe, ovsdb-server; on Debian, run: apt install haproxy iptables kmod openvswitch-switch",
	} {
		labtest.Must(t, labtest.Matches(labtest.For(t).Shell(machine.Namespace, `! "$1" "$2" 2>&1`, labtest.Binary(t), command), "^shunt: these programs are missing: "+want+"\n$"))
	}
}
