// Package netns makes, opens and enters named network namespaces, and runs programs in them.
package netns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/files"
)

// Dir is where "ip netns" keeps named namespaces.
const Dir = "/var/run/netns"

// Namespace is an open network namespace.
type Namespace struct {
	file *os.File
	// Handle sends its routing netlink requests to the namespace.
	*netlink.Handle
}

// Current is the namespace of the process. Using it takes no right to enter one. It is never closed, and has no FD.
var Current = &Namespace{Handle: new(netlink.Handle)}

// Open returns fs.ErrNotExist also for a name on which no namespace is mounted.
func Open(name string) (*Namespace, error) {
	file, err := os.Open(filepath.Join(Dir, name))
	if err != nil {
		return nil, err
	}
	ns := &Namespace{file: file}
	var stat unix.Statfs_t
	if err = unix.Fstatfs(ns.FD(), &stat); err == nil && stat.Type != unix.NSFS_MAGIC {
		err = fs.ErrNotExist
	}
	if err == nil {
		err = ns.Do(func() (err error) {
			ns.Handle, err = netlink.NewHandle(unix.NETLINK_ROUTE)
			return err
		})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open namespace %s: %w", name, err), file.Close())
	}
	return ns, nil
}

// Create makes a named namespace.
func Create(name string) error {
	if err := shareDir(); err != nil {
		return fmt.Errorf("prepare %s: %w", Dir, err)
	}
	path := filepath.Join(Dir, name)
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o444)
	if err != nil {
		return err
	}
	defer file.Close()
	return DoInScratch(func() error { return unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "") })
}

// DoInScratch runs f in a new namespace, which ends with it unless f gives it a name.
func DoInScratch(f func() error) error {
	return onThrowawayThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		return f()
	})
}

var dirLock sync.Mutex

// shareDir makes the folder a shared mount, as "ip netns add" does. Otherwise the first such command would
// mount over it and hide our namespaces' mounts, and containers would not see them come and go.
func shareDir() error {
	dirLock.Lock()
	defer dirLock.Unlock()
	if err := os.MkdirAll(Dir, 0o755); err != nil {
		return err
	}
	share := func() error { return unix.Mount("", Dir, "", unix.MS_SHARED|unix.MS_REC, "") }
	if err := share(); !errors.Is(err, unix.EINVAL) {
		return err
	}
	if err := unix.Mount(Dir, Dir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	return share()
}

// Delete removes a name, if it exists. The namespace lasts while a process is in it.
func Delete(name string) error {
	path := filepath.Join(Dir, name)
	if err := unix.Unmount(path, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete namespace %s: %w", name, err)
	}
	return files.Remove(path)
}

// FD returns a descriptor that is valid until Close.
func (ns *Namespace) FD() int { return int(ns.file.Fd()) }

// Is reports whether both are open on the same namespace.
func (ns *Namespace) Is(other *Namespace) bool {
	a, errA := ns.file.Stat()
	b, errB := other.file.Stat()
	return errA == nil && errB == nil && os.SameFile(a, b)
}

// Close lets go of the namespace.
func (ns *Namespace) Close() {
	ns.Handle.Close()
	ns.Handle = nil // A closed one would send its requests to the process's own namespace.
	_ = ns.file.Close()
}

// Do runs f inside the namespace. Sockets, files under /proc/sys/net and processes that f opens stay in it.
func (ns *Namespace) Do(f func() error) error {
	if ns == Current {
		return f()
	}
	return onThrowawayThread(func() error {
		if err := unix.Setns(ns.FD(), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the namespace: %w", err)
		}
		return f()
	})
}

// onThrowawayThread runs f on a thread that ends with it, so that no other goroutine inherits its namespace.
func onThrowawayThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- f()
			return
		}
		// The main thread never ends, and its namespace counts as the process's. Hold it, so that f gets another.
		defer runtime.UnlockOSThread()
		done <- onThrowawayThread(f)
	}()
	return <-done
}

// List lists the named network namespaces, whoever made them.
func List() ([]string, error) {
	entries, err := os.ReadDir(Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list namespaces: %w", err)
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, nil
}
