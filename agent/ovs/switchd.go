package ovs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"shunt/agent/model"
)

// Switchd reaches ovs-vswitchd through the sockets in its run folder. It is safe for concurrent use.
type Switchd struct {
	runDir   string
	timeout  time.Duration
	liveness *liveness
	starts   atomic.Uint64
	// fenced has the names of the bridges for which no stray bundle can be under way.
	fenced sync.Map
}

// NewSwitchd returns a handle on the daemon, which need not be running yet.
func NewSwitchd(settings model.OVSSettings) *Switchd {
	return &Switchd{runDir: settings.RunDir, timeout: cmp.Or(settings.Timeout, defaultTimeout), liveness: newLiveness("ovs-vswitchd")}
}

// dial finds the control socket by trying each one. The pidfile is of no use: in a container the pid means nothing,
// and a daemon that was killed leaves both behind.
func (s *Switchd) dial(ctx context.Context) (*rpcConn, error) {
	entries, err := os.ReadDir(s.runDir)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "ovs-vswitchd.") || !strings.HasSuffix(entry.Name(), ".ctl") {
			continue
		}
		var socket net.Conn
		if socket, err = new(net.Dialer).DialContext(ctx, "unix", filepath.Join(s.runDir, entry.Name())); err == nil {
			return newRPCConn(socket, nil), nil
		}
	}
	return nil, fmt.Errorf("find ovs-vswitchd in %s; %w %w", s.runDir, ErrGone, cmp.Or(err, errors.New("no control socket")))
}

// Watch returns a channel that is closed when the daemon that runs now exits, or when ctx ends.
// Until then the daemon is probed, and whenever it hangs, commands fail with ErrHung instead of waiting for it.
func (s *Switchd) Watch(ctx context.Context) (<-chan struct{}, error) {
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	s.starts.Add(1)
	s.liveness.watch(conn, "version")
	go func() {
		select {
		case <-ctx.Done():
			conn.close()
		case <-conn.done:
		}
	}()
	return conn.done, nil
}

// Starts counts the daemons that Watch has found.
func (s *Switchd) Starts() uint64 { return s.starts.Load() }

// Err returns nil while the daemon is being watched and answers. It never blocks.
func (s *Switchd) Err() error { return s.liveness.err() }

// AtLeast reports whether the daemon is of a version or a later one.
func (s *Switchd) AtLeast(ctx context.Context, major, minor int) (bool, error) {
	output, err := s.Call(ctx, "version")
	if err != nil {
		return false, err
	}
	var hasMajor, hasMinor int
	if _, err := fmt.Sscanf(output, "ovs-vswitchd (Open vSwitch) %d.%d", &hasMajor, &hasMinor); err != nil {
		return false, fmt.Errorf("read the version in %.80q: %w", output, err)
	}
	return cmp.Or(cmp.Compare(hasMajor, major), cmp.Compare(hasMinor, minor)) >= 0, nil
}

// Call runs a command as ovs-appctl does, and returns its output.
func (s *Switchd) Call(ctx context.Context, command string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	ctx, release := s.liveness.bound(ctx)
	defer release()
	if ctx.Err() != nil {
		return "", context.Cause(ctx)
	}
	// The daemon serves a connection's commands in turn, so each gets its own and a slow one holds up no other.
	conn, err := s.dial(ctx)
	if err != nil {
		return "", err
	}
	defer conn.close()
	params := make([]any, len(args))
	for i, arg := range args {
		params[i] = arg
	}
	var output string
	if err := conn.call(ctx, command, params, func(data json.RawMessage) error { return json.Unmarshal(data, &output) }); err != nil {
		return "", fmt.Errorf("ovs-vswitchd: %s: %w", command, err)
	}
	return output, nil
}
