package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// environment leaves out the caller's variables, such as proxies and OVS_RUNDIR, which point out of the lab.
func environment() []string {
	return []string{"PATH=" + searchPath(), "HOME=" + StateDir, "LANG=C.UTF-8"}
}

// command leaves finding the program to env, which searches the lab's PATH and not this process's.
func command(ctx context.Context, argv []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/usr/bin/env", argv...)
	cmd.Env = environment()
	// In a session of its own, a process does not get the terminal's Ctrl-C ahead of the lab's owner.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// Run runs a command in the namespace and returns its standard output, also if it fails. The error then holds its
// standard error and wraps an *exec.ExitError. As in a shell, NAME=VALUE words may come before the program.
func (n *Namespace) Run(ctx context.Context, argv ...string) (string, error) {
	// Files rather than pipes, because a daemon that the command leaves behind may hold them open.
	stdout, err := newLog()
	if err != nil {
		return "", err
	}
	defer stdout.Close()
	stderr, err := newLog()
	if err != nil {
		return "", err
	}
	defer stderr.Close()
	cmd := command(ctx, argv)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	if err = n.Enter(cmd.Start); err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("run %q in %s: %w: %s", strings.Join(argv, " "), n.Name, err, strings.TrimSpace(readLog(stderr)))
	}
	return readLog(stdout), err
}

// Process is a daemon in a lab. It runs until it is stopped or the lab is closed.
type Process struct {
	name string
	cmd  *exec.Cmd
	log  *os.File
	done chan struct{}
}

// Start starts a daemon in the namespace and keeps its output, which Lab.WriteLogs shows under the given name.
// As in a shell, NAME=VALUE words may come before the program.
func (n *Namespace) Start(name string, argv ...string) (*Process, error) {
	log, err := newLog()
	if err != nil {
		return nil, err
	}
	p := &Process{name + " on " + n.Name, command(context.Background(), argv), log, make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	if err := n.Enter(p.cmd.Start); err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", p, err), log.Close())
	}
	go func() {
		defer close(p.done)
		_ = p.cmd.Wait() // Exited reports the outcome.
	}()
	n.host.onClose(func() {
		<-p.done
		_ = log.Close()
	})
	n.host.mu.Lock()
	defer n.host.mu.Unlock()
	n.host.processes = append(n.host.processes, p)
	return p, nil
}

func (p *Process) String() string { return p.name }

// PID returns the process's id, as this process sees it.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Log returns all that the process has written to its standard output and error.
func (p *Process) Log() string { return readLog(p.log) }

// Exited returns nil while the process runs. After that it returns ErrExited, with its status and last words.
func (p *Process) Exited() error {
	select {
	case <-p.done:
		return fmt.Errorf("%s %w (%s):\n%s", p, ErrExited, p.cmd.ProcessState, lastLines(p.Log(), 10))
	default:
		return nil
	}
}

// Wait waits for the process to end and returns its exit status, which is -1 if a signal ended it.
func (p *Process) Wait(ctx context.Context) (int, error) {
	select {
	case <-p.done:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-ctx.Done():
		return 0, fmt.Errorf("wait for %s to end: %w", p, context.Cause(ctx))
	}
}

// Signal sends the process a signal.
func (p *Process) Signal(signal syscall.Signal) error {
	if err := p.cmd.Process.Signal(signal); err != nil {
		return fmt.Errorf("signal %s: %w", p, err)
	}
	return nil
}

// Stop sends SIGTERM, if the process still runs, and waits for it to end.
func (p *Process) Stop(ctx context.Context) error {
	if err := p.Signal(syscall.SIGTERM); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	_, err := p.Wait(ctx)
	return err
}

// Kill ends the process with SIGKILL, if it still runs.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // Fails only if it has ended.
	<-p.done
}

func newLog() (*os.File, error) {
	fd, err := unix.MemfdCreate("log", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a log file: %w", err)
	}
	log := os.NewFile(uintptr(fd), "log")
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_APPEND); err != nil {
		return nil, errors.Join(fmt.Errorf("make a log file: %w", err), log.Close())
	}
	return log, nil
}

func readLog(log *os.File) string {
	text, err := io.ReadAll(io.NewSectionReader(log, 0, math.MaxInt64))
	if err != nil {
		return fmt.Sprintf("%s(%v)\n", text, err)
	}
	return string(text)
}

func lastLines(text string, count int) string {
	lines := strings.SplitAfter(strings.TrimSuffix(text, "\n")+"\n", "\n")
	return strings.Join(lines[max(0, len(lines)-1-count):], "")
}
