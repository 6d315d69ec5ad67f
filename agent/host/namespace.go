package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// NamespaceDir is where "ip netns" keeps named namespaces.
const NamespaceDir = "/var/run/netns"

// commandTimeout is long because a wrapper may have to start a container.
const commandTimeout = 2 * time.Minute

// namespace is an open network namespace.
type namespace struct {
	file    *os.File
	netlink *netlink.Handle
}

// openNamespace returns fs.ErrNotExist also for a name on which no namespace is mounted.
func openNamespace(name string) (*namespace, error) {
	file, err := os.Open(filepath.Join(NamespaceDir, name))
	if err != nil {
		return nil, err
	}
	ns := &namespace{file: file}
	var stat unix.Statfs_t
	if err = unix.Fstatfs(ns.fd(), &stat); err == nil && stat.Type != unix.NSFS_MAGIC {
		err = fs.ErrNotExist
	}
	if err == nil {
		err = ns.do(func() (err error) {
			ns.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
			return err
		})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open namespace %s: %w", name, err), file.Close())
	}
	return ns, nil
}

func createNamespace(name string) error {
	if err := shareNamespaceDir(); err != nil {
		return fmt.Errorf("prepare %s: %w", NamespaceDir, err)
	}
	path := filepath.Join(NamespaceDir, name)
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o444)
	if err != nil {
		return err
	}
	defer file.Close()
	return onThrowawayThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		return unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, "")
	})
}

var namespaceDirLock sync.Mutex

// shareNamespaceDir makes the folder a shared mount, as "ip netns add" does. Otherwise the first such command would
// mount over it and hide our namespaces' mounts, and containers would not see them come and go.
func shareNamespaceDir() error {
	namespaceDirLock.Lock()
	defer namespaceDirLock.Unlock()
	if err := os.MkdirAll(NamespaceDir, 0o755); err != nil {
		return err
	}
	share := func() error { return unix.Mount("", NamespaceDir, "", unix.MS_SHARED|unix.MS_REC, "") }
	if err := share(); !errors.Is(err, unix.EINVAL) {
		return err
	}
	if err := unix.Mount(NamespaceDir, NamespaceDir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	return share()
}

func deleteNamespace(name string) error {
	path := filepath.Join(NamespaceDir, name)
	if err := unix.Unmount(path, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete namespace %s: %w", name, err)
	}
	return removeFile(path)
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// replaceFile writes a file in one step, and makes its folder if need be.
func replaceFile(path, text string, mode fs.FileMode) error {
	temporary := path + ".new"
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), removeFile(temporary)); err != nil {
		return err
	}
	if err := os.WriteFile(temporary, []byte(text), mode); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

func (ns *namespace) fd() int { return int(ns.file.Fd()) }

func (ns *namespace) is(other *namespace) bool {
	a, errA := ns.file.Stat()
	b, errB := other.file.Stat()
	return errA == nil && errB == nil && os.SameFile(a, b)
}

func (ns *namespace) close() {
	ns.netlink.Close()
	_ = ns.file.Close()
}

// do runs f inside the namespace. Sockets, files under /proc/sys/net and processes that f opens stay in it.
func (ns *namespace) do(f func() error) error {
	return onThrowawayThread(func() error {
		if err := unix.Setns(ns.fd(), unix.CLONE_NEWNET); err != nil {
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

// run runs a program in the namespace and returns what it printed.
func (ns *namespace) run(ctx context.Context, input, program string, args ...string) (stdout, stderr string, err error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	var out, diagnostics bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &out, &diagnostics
	cmd.WaitDelay = time.Second
	if err = ns.do(cmd.Start); err == nil {
		err = cmd.Wait()
	}
	return out.String(), diagnostics.String(), commandError(program, err, diagnostics.String())
}

// detach runs a program that leaves a daemon behind in the namespace.
func (ns *namespace) detach(ctx context.Context, program string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	// Unlike a pipe, a file does not kill a daemon that still writes to it when the agent has gone.
	fd, err := unix.MemfdCreate("output", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	output := os.NewFile(uintptr(fd), "output")
	defer output.Close()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: asRoot()}
	if err = ns.do(cmd.Start); err == nil {
		err = cmd.Wait()
	}
	const maxOutput = 4096
	printed, _ := io.ReadAll(io.NewSectionReader(output, 0, maxOutput)) // It only adorns the error.
	return commandError(program, err, string(printed))
}

// asRoot returns the credential for daemons and their kill scripts. A daemon loses its capabilities only when it
// changes from root to its own user: started as the agent's, it would face tenants with all that the agent may do.
func asRoot() *syscall.Credential {
	if os.Geteuid() == 0 {
		return nil
	}
	return &syscall.Credential{}
}

func commandError(program string, err error, output string) error {
	if err == nil {
		return nil
	}
	if output = strings.Join(strings.Fields(output), " "); output != "" {
		return fmt.Errorf("%s: %w: %s", program, err, output)
	}
	return fmt.Errorf("%s: %w", program, err)
}

// consistent repeats a netlink dump that a concurrent change has interrupted.
func consistent[T any](dump func() (T, error)) (result T, err error) {
	for range 5 {
		if result, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}
