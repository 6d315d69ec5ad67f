// Package labtest is the harness of the end-to-end tests. It closes a lab when its test ends, and shows the lab's logs
// if the test failed. The methods of [T] and [Cluster] fail the test instead of returning errors.
package labtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/source/topology"
	"shunt/lab"
)

const (
	logLines = 60
	// deployTimeout allows for emulation on a busy machine.
	deployTimeout = 5 * time.Minute
)

// New returns a lab without hosts that lasts as long as the test.
func New(t testing.TB) *lab.Lab {
	t.Helper()
	l := Value(lab.New())(t)
	t.Cleanup(func() {
		if t.Failed() {
			l.WriteLogs(t.Output(), logLines)
		}
		l.Close()
	})
	return l
}

// Deploy returns a cluster that is in sync with a topology, given as YAML, and lasts as long as the test. It fills in
// options.Binary.
func Deploy(t testing.TB, text string, options lab.Options) *lab.Cluster {
	t.Helper()
	file := Value(topology.Parse(t.Name(), []byte(text)))(t)
	options.Binary = Binary(t)
	ctx, cancel := context.WithTimeout(t.Context(), deployTimeout)
	defer cancel()
	return Value(New(t).Deploy(ctx, file, options))(t)
}

// Binary returns the path of the shunt binary: $SHUNT_BIN if that is set, or else one built from this source tree.
func Binary(t testing.TB) string {
	t.Helper()
	return Value(binary())(t)
}

var binary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("SHUNT_BIN"); path != "" {
		return filepath.Abs(path)
	}
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("find the source tree (or set SHUNT_BIN): %w", err)
	}
	root, err := os.Open(filepath.Dir(strings.TrimSpace(string(module))))
	if err != nil {
		return "", err
	}
	defer root.Close()
	// Test binaries run side by side, and must not write the file together.
	if err := unix.Flock(int(root.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	path := filepath.Join(root.Name(), "bin", "e2e", "shunt")
	build := exec.Command("go", "build", "-o", path, "./cmd/shunt")
	build.Dir, build.Env = root.Name(), append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build shunt: %w\n%s", err, output)
	}
	return path, nil
})
