// Package strongswan runs one strongSwan in each network namespace. A daemon sees folders of its own as /etc and /var/run.
// All that is known of it is in those, so one that another process has started is adopted.
package strongswan

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/backoff"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/files"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Service names the daemon in logs and dry runs.
const Service model.Service = "strongswan"

const (
	// patience is how long the daemon gets to start, to load its connections, and to answer.
	patience = 30 * time.Second
	poll     = 200 * time.Millisecond
)

// Daemon is a pair of processes: starter reads ipsec.conf, and passes it to charon, which speaks IKE.
type Daemon struct {
	// Dir holds its files. Its last element must be one that no other daemon's has.
	Dir string
	// Defaults is copied to its /etc/strongswan.d whenever it starts.
	Defaults string
}

func (d Daemon) starter() model.Daemon {
	return model.Daemon{Service: "starter", PIDFile: d.path(runDir + "/starter.charon.pid"), Marker: "starter"}
}

func (d Daemon) charon() model.Daemon {
	return model.Daemon{Service: "charon", PIDFile: d.path(runDir + "/charon.pid"), Marker: "charon"}
}

// pid returns zero unless the process runs. All daemons have the same command line, but not the same /etc.
func (d Daemon) pid(process model.Daemon) int {
	pid := daemon.PID(process)
	mounts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid)) // There is no process zero.
	if !strings.Contains(string(mounts), "/"+filepath.Base(d.Dir)+"/etc /etc ") {
		return 0
	}
	return pid
}

// PID returns charon's process, or zero unless both processes run.
func (d Daemon) PID() int {
	if d.pid(d.starter()) == 0 {
		return 0
	}
	return d.pid(d.charon())
}

// RunsIn reports whether both processes run, and in that namespace, which may be nil.
func (d Daemon) RunsIn(ns *netns.Namespace) bool {
	pid := d.PID()
	if pid == 0 || ns == nil {
		return false
	}
	inhabits, err := daemon.Inhabits(ns)
	return err == nil && inhabits(strconv.Itoa(pid))
}

// Exists reports whether the daemon has a folder.
func (d Daemon) Exists() bool {
	_, err := os.Stat(d.Dir)
	return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR)
}

// Start starts the daemon in ns, once an earlier one has been removed. It does not wait for the tunnels.
func (d Daemon) Start(ctx context.Context, ns *netns.Namespace, connections []model.IPsecConnection) error {
	pidDir, err := PIDDir(ctx)
	if err != nil {
		return err
	}
	_, deepest := d.syslogDirs(pidDir)
	errs := []error{os.MkdirAll(deepest, 0o755), d.write(ns, connections), files.Replace(d.path(settingsFile), settings, 0o644)}
	// charon logs an error for each of these that it misses.
	for _, name := range []string{"aacerts", "acerts", "cacerts", "crls", "ocspcerts"} {
		errs = append(errs, os.MkdirAll(d.path("etc/ipsec.d/"+name), 0o755))
	}
	if err := errors.Join(append(errs, d.copyDefaults(ns), d.notePending(set.Sorted(parseConfig(Config(connections)))))...); err != nil {
		return fmt.Errorf("write its files, with a copy of %s: %w", d.Defaults, err)
	}
	if err := d.enter(ctx, ns, func() error { return netns.Current.Detach(ctx, nil, Program, "start") }); err != nil {
		return err
	}
	d.await(ctx, ns, func(s Status) bool {
		return !slices.ContainsFunc(connections, func(c model.IPsecConnection) bool { return !s.Tunnels[c.Name].Loaded() })
	})
	if d.PID() == 0 {
		return errors.New("charon does not run; see the system log")
	}
	return d.initiate(ctx, ns, connections)
}

// Update has a daemon that runs follow its Changes. The tunnels of other connections stay up.
func (d Daemon) Update(ctx context.Context, ns *netns.Namespace, connections []model.IPsecConnection) error {
	changes, old := d.Changes(connections), parseConfig(d.read(configFile))
	resumed := d.read(pendingFile) != ""
	before, err := d.Status(ctx, ns)
	if err != nil {
		return err
	}
	if err := d.notePending(set.Sorted(changes)); err != nil {
		return err
	}
	if err := d.reload(ctx, ns, connections); err != nil {
		return err
	}
	// A new key alone changes nothing in ipsec.conf. For anything else, starter replaces the connection's trap.
	now := parseConfig(Config(connections))
	d.await(ctx, ns, func(s Status) bool {
		return !slices.ContainsFunc(set.Sorted(changes), func(name string) bool {
			replaced := resumed || s.Tunnels[name].trap != before.Tunnels[name].trap || maps.Equal(old[name], now[name])
			return !replaced || (s.Tunnels[name].trap != "") != (now[name] != nil)
		})
	})
	interrupted, err := d.terminate(ctx, ns, changes)
	if err != nil {
		return err
	}
	return d.initiate(ctx, ns, slices.DeleteFunc(slices.Clone(connections), func(c model.IPsecConnection) bool {
		return changes[c.Name] == "" && !slices.Contains(interrupted, c.Name)
	}))
}

func (d Daemon) reload(ctx context.Context, ns *netns.Namespace, connections []model.IPsecConnection) error {
	if err := d.write(ns, connections); err != nil {
		return err
	}
	if _, err := d.stroke(ctx, ns, "rereadsecrets"); err != nil {
		return err
	}
	pid := d.pid(d.starter())
	if pid == 0 {
		return errors.New("starter has died")
	}
	return unix.Kill(pid, unix.SIGHUP)
}

// terminate ends the tunnels of connections that have changed or gone. Left alone, they would last until they expire.
// It returns the other connections whose negotiation it may have cut short.
func (d Daemon) terminate(ctx context.Context, ns *netns.Namespace, changes map[string]model.Action) (interrupted []string, err error) {
	status, err := d.Status(ctx, ns)
	if err != nil {
		return nil, err
	}
	associations, interrupted := status.obsolete(changes)
	for _, association := range associations {
		if _, err := d.stroke(ctx, ns, "down-nb", association); err != nil {
			return nil, err
		}
	}
	return interrupted, nil
}

// initiate is the last step of a start or an update.
func (d Daemon) initiate(ctx context.Context, ns *netns.Namespace, connections []model.IPsecConnection) error {
	for _, c := range connections {
		if !c.Initiate {
			continue
		}
		if _, err := d.stroke(ctx, ns, "up-nb", c.Name); err != nil {
			return err
		}
	}
	return files.Remove(d.path(pendingFile))
}

// await gives up without an error: a connection that strongSwan does not load stays down, and must not hold up others.
func (d Daemon) await(ctx context.Context, ns *netns.Namespace, done func(Status) bool) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for backoff.Sleep(ctx, poll) {
		if status, err := d.Status(ctx, ns); err == nil && done(status) {
			return
		}
	}
}

// Remove stops the daemon, and removes its files. A killed one leaves its keys and policies in the kernel, so those
// namespaces in which it may have run are cleared too.
func (d Daemon) Remove(ctx context.Context, namespaces ...*netns.Namespace) error {
	if !d.Exists() {
		return nil
	}
	for _, process := range []model.Daemon{d.starter(), d.charon()} {
		if d.pid(process) == 0 {
			continue
		}
		if err := (daemon.Supervisor{}).Stop(ctx, process); err != nil {
			return err
		}
	}
	for _, ns := range namespaces {
		if err := clearKernel(ns); err != nil {
			return fmt.Errorf("remove the kernel's IPsec policies: %w", err)
		}
	}
	return os.RemoveAll(d.Dir)
}
