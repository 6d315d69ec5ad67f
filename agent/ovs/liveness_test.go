package ovs

import (
	"context"
	"errors"
	"os/exec"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// spinner returns a process that computes until the test ends, for a minute at most.
func spinner(t *testing.T) *exec.Cmd {
	cmd := exec.Command("sh", "-c", "ulimit -t 60; while :; do :; done")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	// The shell may sleep while it is being loaded, but not once it has computed for a while.
	awaitThread(t, cmd.Process.Pid, func(ticks uint64, _ bool) bool { return ticks > 2 })
	return cmd
}

func awaitThread(t *testing.T, pid int, wanted func(ticks uint64, runnable bool) bool) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if ticks, runnable, visible := mainThread(pid); visible && wanted(ticks, runnable) {
			return
		}
	}
	t.Fatalf("process %d has not reached the state wanted", pid)
}

func TestSilenceIsAHangUnlessTheDaemonWorks(t *testing.T) {
	stopped := spinner(t)
	if err := stopped.Process.Signal(syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	awaitThread(t, stopped.Process.Pid, func(_ uint64, runnable bool) bool { return !runnable })
	for name, c := range map[string]struct {
		pid       int
		bundled   int64
		hungAfter time.Duration
	}{
		"stopped":                         {stopped.Process.Pid, 0, maxSilence},
		"stopped in a large bundle":       {stopped.Process.Pid, 100_000, maxSilence},
		"computing":                       {spinner(t).Process.Pid, 0, openFlowTimeout},
		"out of sight":                    {0, 0, maxSilence},
		"out of sight, in a large bundle": {0, 100_000, maxSilence + 100*time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			l, answered := newLiveness("daemon"), make(chan struct{})
			l.bundled.Store(c.bundled)
			command, release := l.bound(t.Context())
			defer release()
			start := time.Now()
			go l.await(answered, c.pid)
			<-command.Done()
			if took := time.Since(start); took < c.hungAfter || took > c.hungAfter+probeInterval || !errors.Is(context.Cause(command), ErrHung) {
				t.Errorf("%s: a command ended after %s with %v, want %s", name, took, context.Cause(command), c.hungAfter)
			}
			close(answered)
			synctest.Wait()
			next, release := l.bound(t.Context())
			defer release()
			if next.Err() != nil {
				t.Errorf("%s: after an answer, a command fails with %v", name, context.Cause(next))
			}
		})
	}
}
