package ovs

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

var (
	// ErrGone matches the error of a daemon that cannot be reached.
	ErrGone = errors.New("is it running?")
	// ErrHung matches the error of a daemon that is running but has stopped answering.
	ErrHung = errors.New("does not answer")
)

const (
	probeInterval = time.Second
	// maxSilence is how long a daemon may leave a probe unanswered while it shows no sign of work.
	maxSilence = 15 * time.Second
	// timePerFlow extends that for each flow of a bundle, where the daemon's process cannot be seen.
	timePerFlow = time.Millisecond
)

// liveness says whether a daemon answers. It is safe for concurrent use.
//
// Both daemons answer on their main thread, which is also the one that commits a bundle or a transaction. A daemon
// that is silent is therefore taken for hung only if that thread has not run either.
type liveness struct {
	daemon string
	// bundled is the number of flows that are being written.
	bundled atomic.Int64

	mu   sync.Mutex
	conn *rpcConn
	// answering is cancelled when the daemon hangs, and replaced when it answers again or has gone.
	answering context.Context
	hang      context.CancelCauseFunc
}

func newLiveness(daemon string) *liveness {
	l := &liveness{daemon: daemon}
	l.answering, l.hang = context.WithCancelCause(context.Background())
	return l
}

// err returns nil while the daemon is connected and answers.
func (l *liveness) err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn == nil || !l.conn.alive() {
		return fmt.Errorf("%s is not connected; %w", l.daemon, ErrGone)
	}
	return context.Cause(l.answering)
}

// bound returns a context that also ends when the daemon hangs, with ErrHung for its cause.
func (l *liveness) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	l.mu.Lock()
	answering := l.answering
	l.mu.Unlock()
	ctx, cancel := context.WithCancelCause(ctx)
	if err := context.Cause(answering); err != nil {
		cancel(err)
	}
	stop := context.AfterFunc(answering, func() { cancel(context.Cause(answering)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// watch calls a method that does nothing, again and again until conn ends.
func (l *liveness) watch(conn *rpcConn, method string) {
	l.mu.Lock()
	l.conn = conn
	l.mu.Unlock()
	pid := peerPID(conn.socket)
	go func() {
		for {
			select {
			case <-time.After(probeInterval):
			case <-conn.done:
				return
			}
			answered := make(chan struct{})
			go func() {
				defer close(answered)
				// A refusal is an answer too, and any other error has ended the connection.
				_ = conn.call(context.Background(), method, []any{}, func(json.RawMessage) error { return nil })
			}()
			l.await(answered, pid)
		}
	}()
}

// await counts ticks, not time, so that a pause of this process or of the whole machine is not held against the daemon.
func (l *liveness) await(answered <-chan struct{}, pid int) {
	ticks := time.NewTicker(probeInterval)
	defer ticks.Stop()
	var silent, idle time.Duration
	var lastUsed uint64
	for {
		select {
		case <-answered:
			l.setHung(false)
			return
		case <-ticks.C:
		}
		silent, idle = silent+probeInterval, idle+probeInterval
		limit := maxSilence
		switch used, runnable, visible := mainThread(pid); {
		case !visible:
			limit += time.Duration(l.bundled.Load()) * timePerFlow
		case runnable || used != lastUsed:
			lastUsed, idle = used, 0
		}
		if idle >= limit || silent >= openFlowTimeout {
			l.setHung(true)
		}
	}
}

func (l *liveness) setHung(hung bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if hung {
		l.hang(fmt.Errorf("%s %w; it is stopped or hung, and may need a restart", l.daemon, ErrHung))
	} else if l.answering.Err() != nil {
		l.answering, l.hang = context.WithCancelCause(context.Background())
	}
}

// peerPID returns the process that listens on a Unix socket. It is zero for any other socket, and for a process in
// another container.
func peerPID(socket net.Conn) (pid int) {
	local, ok := socket.(*net.UnixConn)
	if !ok {
		return 0
	}
	if raw, err := local.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(peer.Pid)
			}
		})
	}
	return pid
}

// mainThread returns the clock ticks for which a process's first thread has run, and whether it wants to run now.
func mainThread(pid int) (ticks uint64, runnable, visible bool) {
	const state, utime, stime = 0, 11, 12 // Counted from the field after the name; see proc_pid_stat(5).
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/stat", pid))
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if err != nil || len(fields) <= stime {
		return 0, false, false
	}
	user, userErr := strconv.ParseUint(string(fields[utime]), 10, 64)
	system, systemErr := strconv.ParseUint(string(fields[stime]), 10, 64)
	return user + system, string(fields[state]) == "R", userErr == nil && systemErr == nil
}
