package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/router"
)

const (
	// daemonPatience is how long a daemon gets to write its pidfile, and to heed a signal.
	daemonPatience = 10 * time.Second
	daemonPoll     = 10 * time.Millisecond
)

// DeadDaemons returns the daemons that should run by plan, and do not.
func DeadDaemons(plan *router.Plan) []router.Service {
	var dead []router.Service
	for _, ns := range plan.Namespaces() {
		for _, daemon := range allDaemons(ns) {
			if daemon.Config != "" && runningPID(daemon) == 0 {
				dead = append(dead, daemon.Service)
			}
		}
	}
	return dead
}

func allDaemons(ns *router.Namespace) []router.Daemon {
	if e := ns.Election; e != nil {
		return append([]router.Daemon{e.Keepalived, e.Conntrackd, e.Monitor}, ns.Daemons...)
	}
	return ns.Daemons
}

// runningPID returns the daemon's process, or zero. A pidfile outlives its process and even a reboot, so the
// process must also have the daemon's marker.
func runningPID(daemon router.Daemon) int {
	text, err := os.ReadFile(daemon.PIDFile)
	if err != nil {
		return 0
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 0
	}
	commandLine, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil || !strings.Contains(string(commandLine), daemon.Marker) {
		return 0
	}
	return pid
}

func (p *pass) applyDaemon(ctx context.Context, daemon router.Daemon) error {
	if daemon.Config == "" {
		return p.node.stopDaemon(ctx, daemon)
	}
	pid := runningPID(daemon)
	if pid != 0 && configIsCurrent(daemon) {
		return nil
	}
	p.Changed = true
	if pid != 0 && daemon.Service != router.HAProxy {
		if err := writeConfig(daemon); err != nil {
			return err
		}
		if err := p.node.signal(ctx, daemon, pid, unix.SIGHUP); err != nil {
			// The next pass must not take the file for what the daemon has read.
			return errors.Join(err, removeFile(daemon.ConfigFile))
		}
		return nil
	}
	if err := p.node.stopDaemon(ctx, daemon); err != nil {
		return err
	}
	if err := errors.Join(writeConfig(daemon), os.MkdirAll(filepath.Dir(daemon.PIDFile), 0o755)); err != nil {
		return err
	}
	if err := p.ns.detach(ctx, string(daemon.Service), daemon.Args...); err != nil {
		return err
	}
	if !await(ctx, func() bool { return runningPID(daemon) != 0 }) {
		return fmt.Errorf("%s was started, but %s names no such process; see the system log", daemon.Service, daemon.PIDFile)
	}
	return nil
}

func configIsCurrent(daemon router.Daemon) bool {
	// A file that cannot be read differs, and is written anew.
	config, _ := os.ReadFile(daemon.ConfigFile)
	return daemon.Matches(string(config))
}

// writeConfig makes the file read-only, because radvd refuses one that it could write.
func writeConfig(daemon router.Daemon) error {
	if err := replaceFile(daemon.ConfigFile, daemon.Config, 0o444); err != nil {
		return fmt.Errorf("write the configuration of %s: %w", daemon.Service, err)
	}
	return nil
}

func (n *Node) stopDaemons(ctx context.Context, daemons ...router.Daemon) error {
	var errs []error
	for _, daemon := range daemons {
		errs = append(errs, n.stopDaemon(ctx, daemon))
	}
	return errors.Join(errs...)
}

// stopDaemon ends the daemon if it runs, and removes its files.
func (n *Node) stopDaemon(ctx context.Context, daemon router.Daemon) error {
	signals := []unix.Signal{unix.SIGTERM, unix.SIGKILL}
	if daemon.Service == router.Radvd || daemon.Service == router.StockMonitor {
		// Given the chance, radvd tells guests to forget the router, which may only be moving to another node. The
		// monitor takes seconds to end, and has nothing to save.
		signals = signals[1:]
	}
	for _, signal := range signals {
		if pid := runningPID(daemon); pid != 0 {
			if err := n.signal(ctx, daemon, pid, signal); err != nil {
				return err
			}
			await(ctx, func() bool { return runningPID(daemon) == 0 })
		}
	}
	if pid := runningPID(daemon); pid != 0 {
		return fmt.Errorf("%s, process %d, does not stop", daemon.Service, pid)
	}
	return errors.Join(removeFile(daemon.PIDFile), removeFile(daemon.ConfigFile))
}

// signal goes through the deployment's kill script if there is one, since the daemon may be in a container.
func (n *Node) signal(ctx context.Context, daemon router.Daemon, pid int, signal unix.Signal) error {
	script := filepath.Join(n.settings.Daemons.KillScripts, string(daemon.Service)+"-kill")
	if _, err := os.Stat(script); err != nil || n.settings.Daemons.KillScripts == "" {
		if err := unix.Kill(pid, signal); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("signal %s, process %d: %w", daemon.Service, pid, err)
		}
		return nil
	}
	// Scripts compare the signal as text, with "HUP", "15" and "9".
	name := strconv.Itoa(int(signal))
	if signal == unix.SIGHUP {
		name = "HUP"
	}
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, script, name, strconv.Itoa(pid))
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Credential: asRoot()}, time.Second
	output, err := cmd.CombinedOutput()
	return commandError(script, err, string(output))
}

// await reports whether done came true within daemonPatience.
func await(ctx context.Context, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, daemonPatience)
	defer cancel()
	for !done() {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(daemonPoll):
		}
	}
	return true
}
