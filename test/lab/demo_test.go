//go:build e2e

package lab_test

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/lab"
	"shunt/lab/labtest"
)

// inventory lists all that a command could leave on a machine. The shell's own processes are left out.
const inventory = `
for name in /proc/[0-9]*/comm; do [ "$name" = /proc/$$/comm ] || { read -r command <"$name" && echo "$command"; }; done
cat /proc/self/mounts
find /run /sys/class/net /sys/fs/bpf
`

// machine is a host on which nothing else happens, so that whatever changes on it is the command's doing.
type machine struct {
	*lab.Host
	clean string
}

func newMachine(ctx context.Context, t *testing.T) machine {
	t.Helper()
	host, err := labtest.New(t).AddHost("machine")
	labtest.Must(t, err)
	clean, err := host.Run(ctx, "sh", "-c", inventory)
	labtest.Must(t, err)
	return machine{host, clean}
}

func (m machine) start(t *testing.T, args ...string) *lab.Process {
	t.Helper()
	process, err := m.Start("shunt", append([]string{"TMPDIR=/run", labtest.Binary(t)}, args...)...)
	labtest.Must(t, err)
	return process
}

func (m machine) leftovers(ctx context.Context) error {
	now, err := m.Run(ctx, "sh", "-c", inventory)
	if err != nil {
		return err
	}
	if diff := cmp.Diff(m.clean, now); diff != "" {
		return fmt.Errorf("the machine has changed (-before +after):\n%s", diff)
	}
	return nil
}

func TestDemoShowsItsScenesAndLeavesNothing(t *testing.T) {
	ctx := deadline(t, 10*time.Minute)
	m := newMachine(ctx, t)
	demo := m.start(t, "demo")
	status, err := demo.Wait(ctx)
	labtest.Must(t, err)
	if status != 0 {
		t.Fatal(demo.Exited())
	}
	for _, line := range []string{
		`OVS (kernel|userspace) datapath`,
		`:80 +allowed`, `:22 +blocked`, `dropped +web +ingress +tcp \S+ -> \S+:22 +no rule allows it`, `:22 +allowed`,
		`203.0.113.12:80 +reaches web`, `web .* arrives from 203.0.113.12\n`, `client .* arrives from 203.0.113.2\n`,
		`floating IP .* packets/s .* packets/s .* 0 off, [1-9]\d* on`,
		`TCP, client -> web .* Mbit/s .* Mbit/s .* 0 off, [1-9]\d* on`,
		`UDP, client -> web .* packets/s .* packets/s .* 0 off, [1-9]\d* on`,
	} {
		if !regexp.MustCompile(line).MatchString(demo.Log()) {
			t.Errorf("no line of the demo matches %q", line)
		}
	}
	labtest.Must(t, m.leftovers(ctx))
}

// startedDemo returns a demo whose agents are running.
func startedDemo(ctx context.Context, t *testing.T, m machine) *lab.Process {
	t.Helper()
	demo := m.start(t, "demo")
	labtest.Must(t, lab.Await(ctx, func() error {
		if strings.Contains(demo.Log(), "Security groups") {
			return nil
		}
		if err := demo.Exited(); err != nil {
			return err
		}
		return fmt.Errorf("the demo has said only %q", demo.Log())
	}))
	if err := m.leftovers(ctx); err == nil || !strings.Contains(err.Error(), "ovs-vswitchd") {
		t.Fatalf("the inventory does not show the running demo's daemons: %v", err)
	}
	return demo
}

func TestInterruptedDemoLeavesNothing(t *testing.T) {
	ctx := deadline(t, 10*time.Minute)
	m := newMachine(ctx, t)
	demo := startedDemo(ctx, t, m)
	labtest.Must(t, demo.Signal(syscall.SIGINT))
	status, err := demo.Wait(ctx)
	labtest.Must(t, err)
	if status != 1 || !strings.HasSuffix(demo.Log(), "shunt: interrupted\n") {
		t.Errorf("want status 1 and \"interrupted\", but %v", demo.Exited())
	}
	labtest.Must(t, m.leftovers(ctx))
}

func TestKilledDemoLeavesNothing(t *testing.T) {
	ctx := deadline(t, 10*time.Minute)
	m := newMachine(ctx, t)
	startedDemo(ctx, t, m).Kill()
	labtest.Must(t, lab.Await(deadline(t, time.Minute), func() error { return m.leftovers(ctx) }))
}
