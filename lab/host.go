package lab

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// StateDir is a folder in every host's own memory file system, for configuration and state.
const StateDir = "/run/lab"

// initScript is the first process of a host. It ends when its input is closed, and the kernel then kills all others.
// Ignoring SIGCHLD reaps the daemons that it inherits. The files in /etc are covered because DHCP clients write them.
const initScript = `
mount -n -t proc proc /proc
mount -n -t sysfs sysfs /sys
mount -n -t bpf bpf /sys/fs/bpf
mount -n -t tmpfs -o mode=755 tmpfs /run
mkdir "$HOME" /run/lock /run/openvswitch
printf '127.0.0.1 localhost %s\n' "$0" >"$HOME/hosts"
echo 'nameserver 127.0.0.1' >"$HOME/resolv.conf"
for file in hosts resolv.conf; do
	if [ -e /etc/$file ]; then mount -n --bind "$HOME/$file" /etc/$file; fi
done
echo ready
exec env --ignore-signal=CHLD cat
`

// Host is a machine in a lab. It has its own network, host name, process ids, /run, /sys and BPF file system, and
// shares all other files with the real machine.
type Host struct {
	*Namespace
	ManagementIP netip.Addr

	init     *exec.Cmd
	lifeline io.Closer

	mu        sync.Mutex
	processes []*Process
	// releases undo, last first, what was made in the host.
	releases []func()
	closed   bool
}

func newHost(name string) (*Host, error) {
	h := &Host{init: exec.Command("/bin/sh", "-ec", initScript, name)}
	if err := h.boot(name); err != nil {
		h.close()
		return nil, fmt.Errorf("make host %s: %w", name, err)
	}
	return h, nil
}

func (h *Host) boot(name string) (err error) {
	var complaints strings.Builder
	h.init.Env, h.init.Dir, h.init.Stderr = environment(), "/", &complaints
	h.init.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWUTS,
		// Asked for here, the new mount namespace is also made private.
		Unshareflags: unix.CLONE_NEWNS,
	}
	if h.lifeline, err = h.init.StdinPipe(); err != nil {
		return err
	}
	output, err := h.init.StdoutPipe()
	if err != nil {
		return err
	}
	if err := h.init.Start(); err != nil {
		return err
	}
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		return errors.Join(h.init.Wait(), errors.New(strings.TrimSpace(complaints.String())))
	}
	handle, err := netns.GetFromPid(h.init.Process.Pid)
	if err != nil {
		return err
	}
	if h.Namespace, err = h.adopt(name, handle); err != nil {
		return err
	}
	if err := h.Enter(func() error { return unix.Sethostname([]byte(name)) }); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	return h.initialize()
}

// join moves the calling thread into the host's files and name, and its future children into the host's process ids.
func (h *Host) join() error {
	// A thread can change its mount namespace only once it has a root and a working folder of its own.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	// The mount namespace comes last, because it changes what /proc shows.
	for _, kind := range []string{"uts", "pid", "mnt"} {
		file, err := os.Open(fmt.Sprintf("/proc/%d/ns/%s", h.init.Process.Pid, kind))
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(file.Fd()), 0), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Path returns the name by which this process reaches one of the host's files or Unix sockets.
func (h *Host) Path(path string) string {
	return filepath.Join(fmt.Sprintf("/proc/%d/root", h.init.Process.Pid), path)
}

// WriteFile replaces a file in one step, making its folder if need be. Only files under /run are the host's own.
func (h *Host) WriteFile(path, content string) error {
	if !strings.HasPrefix(filepath.Clean(path), "/run/") {
		return fmt.Errorf("write %s on %s: only /run is private to a host", path, h.Name)
	}
	path = h.Path(path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", []byte(content), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (h *Host) onClose(release func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.releases = append(h.releases, release)
}

func (h *Host) started() []*Process {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.processes)
}

func (h *Host) close() {
	h.mu.Lock()
	releases, closed := h.releases, h.closed
	h.closed = true
	h.mu.Unlock()
	if closed || h.init.Process == nil {
		return
	}
	_ = h.lifeline.Close()
	_ = h.init.Wait() // It returns once every process of the host has gone; how init ended does not matter.
	for _, release := range slices.Backward(releases) {
		release()
	}
}
