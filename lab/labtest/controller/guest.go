package controller

import (
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"shunt/lab/labtest"
)

// Under emulation the services would take many minutes to start. So a test that needs the guest's kernel leaves them
// on this machine, and runs itself again in a guest whose controller only passes connections on.

const relayVariable = "SHUNT_CONTROLLER_IS_OUTSIDE"

// InGuest reports whether RunInGuest has started this process.
func InGuest() bool { return os.Getenv(relayVariable) != "" }

// RunInGuest runs the test t in a guest that reaches this controller and nothing else. script is scripts/guest. The
// variables have the form NAME=VALUE.
func (c *Controller) RunInGuest(t testing.TB, script string, variables ...string) {
	t.Helper()
	guest := exec.CommandContext(t.Context(), script, slices.Concat(
		[]string{"env", relayVariable + "=1", "SHUNT_BIN=" + labtest.Binary(t)}, variables,
		[]string{labtest.Value(os.Executable())(t), "-test.v", "-test.run", "^" + t.Name() + "$"})...)
	guest.Env = append(os.Environ(), "CPUS=1", "NETNS="+filepath.Join(filepath.Dir(c.Path("/")), "ns/net"))
	guest.Stdout, guest.Stderr = t.Output(), t.Output()
	labtest.Must(t, guest.Run())
}

// relay takes the place of the services in the guest.
func (c *Controller) relay() error {
	for _, address := range []string{BrokerAddress, strings.TrimPrefix(APIURL, "http://")} {
		listener, err := c.Listen("tcp", address)
		if err != nil {
			return err
		}
		go func() {
			for inside, err := listener.Accept(); err == nil; inside, err = listener.Accept() {
				go pipe(inside, address)
			}
		}()
	}
	return nil
}

// pipe dials from the guest's own namespace, which has the network card. Both ends notice a failure.
func pipe(inside net.Conn, address string) {
	defer inside.Close()
	outside, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	go func() {
		defer outside.Close()
		_, _ = io.Copy(outside, inside)
	}()
	_, _ = io.Copy(inside, outside)
}
