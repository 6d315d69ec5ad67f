package loader

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/maps"
)

const sealedVariable = "SHUNT_LOADER_TEST_SEALED"

// TestMain runs the tests again in network and mount namespaces of their own.
func TestMain(m *testing.M) {
	if os.Getenv(sealedVariable) != "" {
		if err := useMutantIfGiven(); err != nil {
			panic(err)
		}
		os.Exit(m.Run())
	}
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env = append(os.Environ(), sealedVariable+"=1")
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS}
	err := child.Run()
	if exit := new(exec.ExitError); err != nil && !errors.As(err, &exit) {
		fmt.Fprintln(os.Stderr, "these tests need root:", err)
	}
	if err != nil {
		os.Exit(1)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newSettings(t testing.TB) model.FastPathSettings {
	t.Helper()
	mount := t.TempDir()
	must(t, unix.Mount("bpf", mount, "bpf", 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(mount, unix.MNT_DETACH)) })
	// The lease outlasts any test, however slow the machine. Tests of time move a flow's clock instead.
	return model.FastPathSettings{PinPath: filepath.Join(mount, "shunt"), Lease: time.Hour, MaxFlows: 1 << 10}
}

func load(t testing.TB, settings model.FastPathSettings, hook Hook) *FastPath {
	t.Helper()
	fastPath, err := Load(settings, hook)
	must(t, err)
	t.Cleanup(fastPath.Close)
	t.Cleanup(func() { reportGuards(t, fastPath) })
	return fastPath
}

var devicesMade atomic.Int32

// newDevice returns one end of a veth pair that leads nowhere. It lasts as long as the namespace.
func newDevice(t testing.TB) maps.Ifindex {
	t.Helper()
	name := fmt.Sprintf("dev%d", devicesMade.Add(1))
	veth := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: name}, PeerName: name + "peer"}
	must(t, netlink.LinkAdd(veth))
	return maps.Ifindex(veth.Index)
}

func forEachHook(t *testing.T, test func(*testing.T, Hook)) {
	for _, hook := range []Hook{TC, XDP} {
		t.Run(string(hook), func(t *testing.T) { test(t, hook) })
	}
}
