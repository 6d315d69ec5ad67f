package strongswan

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
)

// Program is strongSwan's command. Libreswan has one of the same name.
const Program = "ipsec"

var knownPIDDir atomic.Pointer[string]

// PIDDir returns the folder in which strongSwan keeps its pidfiles and sockets. It fails unless Program is strongSwan's.
func PIDDir(ctx context.Context) (string, error) {
	if dir := knownPIDDir.Load(); dir != nil {
		return *dir, nil
	}
	printed, _, err := netns.Current.Run(ctx, "", Program, "--piddir")
	if err != nil {
		return "", fmt.Errorf("find strongSwan: %w", err)
	}
	dir, err := filepath.EvalSymlinks(strings.TrimSpace(printed))
	if err != nil {
		return "", fmt.Errorf("find strongSwan's folder of pidfiles: %w", err)
	}
	knownPIDDir.Store(&dir)
	return dir, nil
}

// enter runs f on a thread that is in ns and has the daemon's folders in place. The thread and its mounts end with f,
// unless a process that f has started keeps the mounts.
func (d Daemon) enter(ctx context.Context, ns *netns.Namespace, f func() error) error {
	pidDir, err := PIDDir(ctx)
	if err != nil {
		return err
	}
	binds := [][2]string{{d.path("etc"), "/etc"}}
	if outside, inside := d.syslogDirs(pidDir); outside != "" {
		if _, err := os.Stat(inside); err == nil {
			binds = append(binds, [2]string{outside, inside})
		}
	}
	binds = append(binds, [2]string{d.path(runDir), pidDir})
	return ns.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("make a mount namespace: %w", err)
		}
		// No mount reaches the host, and the daemon keeps no namespace alive that the host unmounts.
		if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("detach the mounts from the host's: %w", err)
		}
		for _, bind := range binds {
			if err := unix.Mount(bind[0], bind[1], "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
				return fmt.Errorf("mount %s on %s: %w", bind[0], bind[1], err)
			}
		}
		return f()
	})
}

// syslogDirs returns the folder of the system log's socket if the daemon's own pidDir would hide that, and its place there.
func (d Daemon) syslogDirs(pidDir string) (outside, inside string) {
	socket, err := filepath.EvalSymlinks("/dev/log")
	below, hidden := strings.CutPrefix(filepath.Dir(socket), pidDir+"/")
	if err != nil || !hidden {
		return "", d.path(runDir)
	}
	return filepath.Dir(socket), d.path(runDir + "/" + below)
}

// stroke sends a command to charon.
func (d Daemon) stroke(ctx context.Context, ns *netns.Namespace, args ...string) (printed string, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err = d.enter(ctx, ns, func() (err error) {
		printed, _, err = netns.Current.Run(ctx, "", Program, append([]string{"stroke"}, args...)...)
		return err
	})
	if err != nil {
		return "", fmt.Errorf("tell charon %q: %w", args[0], err)
	}
	return printed, nil
}
