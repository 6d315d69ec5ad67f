// Package daemon starts, reloads, finds and stops programs that detach themselves. All that it knows of one is in its
// pidfile and configuration file, so it adopts a daemon that another process has started.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/backoff"
	"shunt/agent/linux/files"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

const (
	// patience is how long a daemon gets to write its pidfile, and to heed a signal.
	patience = 10 * time.Second
	poll     = 10 * time.Millisecond
)

// Supervisor runs daemons. The zero value signals them itself.
type Supervisor struct {
	// KillScripts is a folder that may hold a script SERVICE-kill, which then delivers that daemon's signals.
	KillScripts string
}

// PID returns the daemon's process, or zero. A pidfile outlives its process and even a reboot, so the
// process must also have the daemon's marker.
func PID(d model.Daemon) int {
	text, err := os.ReadFile(d.PIDFile)
	if err != nil {
		return 0
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return 0
	}
	commandLine, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil || !strings.Contains(string(commandLine), d.Marker) {
		return 0
	}
	return pid
}

// Current reports whether the daemon's file holds its configuration.
func Current(d model.Daemon) bool {
	config, _ := os.ReadFile(d.ConfigFile) // A file that cannot be read differs, and is written anew.
	return d.Matches(string(config))
}

// Exposed reports whether the daemon's file holds a secret that others than its owner can read.
func Exposed(d model.Daemon) bool {
	info, err := os.Stat(d.ConfigFile)
	return d.Secret && err == nil && info.Mode().Perm()&0o077 != 0
}

// conceal needs no reload. It replaces the file, because only the owner could change its mode.
func conceal(d model.Daemon) error {
	if !Exposed(d) {
		return nil
	}
	running, err := os.ReadFile(d.ConfigFile)
	if err != nil {
		return err
	}
	d.Config = string(running)
	return writeConfig(d)
}

// Apply starts, reloads or stops the daemon, so that it runs in ns with its configuration, or not at all.
func (s Supervisor) Apply(ctx context.Context, ns *netns.Namespace, d model.Daemon) error {
	switch pid := PID(d); {
	case d.Config == "":
		return s.Stop(ctx, d)
	case pid != 0 && Current(d):
		return conceal(d)
	case pid != 0 && !d.NoReload:
		return s.reload(ctx, d, pid)
	}
	if err := s.Stop(ctx, d); err != nil {
		return err
	}
	if err := Start(ctx, ns, d); err != nil {
		return err
	}
	return Await(ctx, d)
}

// Await waits until a daemon that was started has written its pidfile.
func Await(ctx context.Context, d model.Daemon) error {
	if !await(ctx, patience, func() bool { return PID(d) != 0 }) {
		return fmt.Errorf("%s was started, but %s names no such process; see the system log", d.Service, d.PIDFile)
	}
	return nil
}

func (s Supervisor) reload(ctx context.Context, d model.Daemon, pid int) error {
	if err := writeConfig(d); err != nil {
		return err
	}
	if err := s.signal(ctx, d, pid, unix.SIGHUP); err != nil {
		// The next call must not take the file for what the daemon has read.
		return errors.Join(err, files.Remove(d.ConfigFile))
	}
	return nil
}

// Reload has a daemon that runs read its files again.
func (s Supervisor) Reload(ctx context.Context, d model.Daemon) error {
	pid := PID(d)
	if pid == 0 {
		return fmt.Errorf("%s does not run", d.Service)
	}
	return s.signal(ctx, d, pid, unix.SIGHUP)
}

// Start writes the configuration of a daemon that does not run, and runs its program. It does not wait for a pidfile.
func Start(ctx context.Context, ns *netns.Namespace, d model.Daemon) error {
	if err := errors.Join(writeConfig(d), os.MkdirAll(filepath.Dir(d.PIDFile), 0o755)); err != nil {
		return err
	}
	return ns.Detach(ctx, tag(d), string(d.Service), d.Args...)
}

// tag is the variable by which a wrapper names the daemon's container, and a kill script finds it.
func tag(d model.Daemon) []string {
	return []string{"PROCESS_TAG=" + string(d.Service) + "-" + d.Owner}
}

// writeConfig makes the file read-only, because radvd refuses one that it could write.
func writeConfig(d model.Daemon) error {
	mode := fs.FileMode(0o444)
	if d.Secret {
		mode = 0o400
	}
	if err := files.Replace(d.ConfigFile, d.Config, mode); err != nil {
		return fmt.Errorf("write the configuration of %s: %w", d.Service, err)
	}
	if folder, err := os.Stat(filepath.Dir(d.ConfigFile)); err == nil && d.Secret {
		// The folder's owner may run the daemon after this process. Only root can give a file away, or needs to.
		_ = os.Lchown(d.ConfigFile, int(folder.Sys().(*syscall.Stat_t).Uid), -1)
	}
	return nil
}

// Stop ends those of the daemons that run, and removes their files.
func (s Supervisor) Stop(ctx context.Context, daemons ...model.Daemon) error {
	var errs []error
	for _, d := range daemons {
		errs = append(errs, s.stop(ctx, d))
	}
	return errors.Join(errs...)
}

func (s Supervisor) stop(ctx context.Context, d model.Daemon) error {
	signals := []unix.Signal{unix.SIGTERM, unix.SIGKILL}
	if d.Abrupt {
		signals = signals[1:]
	}
	for _, signal := range signals {
		if pid := PID(d); pid != 0 {
			if err := s.signal(ctx, d, pid, signal); err != nil {
				return err
			}
			await(ctx, cmp.Or(d.Grace, patience), func() bool { return PID(d) == 0 })
		}
	}
	if pid := PID(d); pid != 0 {
		return fmt.Errorf("%s, process %d, does not stop", d.Service, pid)
	}
	return errors.Join(files.Remove(d.PIDFile), files.Remove(d.ConfigFile))
}

// signal goes through the kill script if there is one, since the daemon may be in a container.
func (s Supervisor) signal(ctx context.Context, d model.Daemon, pid int, signal unix.Signal) error {
	script := filepath.Join(s.KillScripts, string(d.Service)+"-kill")
	if _, err := os.Stat(script); err != nil || s.KillScripts == "" {
		if err := unix.Kill(pid, signal); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("signal %s, process %d: %w", d.Service, pid, err)
		}
		return nil
	}
	// Scripts compare the signal as text, with "HUP", "15" and "9".
	name := strconv.Itoa(int(signal))
	if signal == unix.SIGHUP {
		name = "HUP"
	}
	return netns.Current.Detach(ctx, tag(d), script, name, strconv.Itoa(pid))
}

// await reports whether done came true within the limit.
func await(ctx context.Context, limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for !done() {
		if !backoff.Sleep(ctx, poll) {
			return false
		}
	}
	return true
}

// Inhabits returns a test of whether a process, named by its id, runs in ns.
func Inhabits(ns *netns.Namespace) (func(pid string) bool, error) {
	// Unlike ns/net, this file may be looked at in any user's process, and is as much a namespace's own.
	const token = "/net/dev"
	var here os.FileInfo
	err := ns.Do(func() (err error) { here, err = os.Stat("/proc/thread-self" + token); return err })
	return func(pid string) bool {
		there, err := os.Stat("/proc/" + pid + token)
		return err == nil && os.SameFile(here, there)
	}, err
}

// RecordPID writes the pidfile of a daemon that writes none, if it runs in ns.
func RecordPID(ns *netns.Namespace, d model.Daemon) error {
	inhabits, err := Inhabits(ns)
	if err != nil {
		return err
	}
	processes, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		return err
	}
	for _, process := range processes {
		// A process may end at any moment, and is then not the one.
		if commandLine, _ := os.ReadFile(process + "/cmdline"); !strings.HasSuffix(string(commandLine), strings.Join(d.Args, "\x00")+"\x00") {
			continue
		}
		if pid := filepath.Base(process); inhabits(pid) {
			return files.Replace(d.PIDFile, pid, 0o644)
		}
	}
	return nil
}
