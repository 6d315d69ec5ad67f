package process

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/backoff"
)

const (
	// readyPatience bounds how long the units that follow an agent wait for its first sync.
	readyPatience = 10 * time.Second
	// The status is read often until the agent is ready, and then only to keep "systemctl status" current.
	startingPoll = 100 * time.Millisecond
	runningPoll  = 5 * time.Second
)

// NotifySystemd has group keep systemd informed until ctx ends. Outside a unit it does nothing.
//
// It must come before the agent starts any daemon: keepalived and haproxy would speak in the agent's name if they
// inherited systemd's variables.
func NotifySystemd(ctx context.Context, group *errgroup.Group, log *slog.Logger, status func() admin.Status, alive func() error) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	_ = os.Unsetenv("NOTIFY_SOCKET") // That fails only on Windows.
	limit, limitErr := daemon.SdWatchdogEnabled(true)
	notify := func(state string) {
		conn, err := net.Dial("unixgram", socket)
		if err == nil {
			defer conn.Close()
			_, err = io.WriteString(conn, state)
		}
		if err != nil {
			log.Warn("cannot notify systemd", "error", err)
		}
	}
	group.Go(func() error {
		reportProgress(ctx, notify, status)
		return nil
	})
	group.Go(func() error {
		if limitErr != nil {
			return fmt.Errorf("read systemd's watchdog settings: %w", limitErr)
		}
		feedWatchdog(ctx, notify, limit, alive, log)
		return nil
	})
}

// reportProgress says that the agent is ready when it is in sync, but also when its source cannot be reached: the
// broker may be on this very node, and start later in the boot.
func reportProgress(ctx context.Context, notify func(string), status func() admin.Status) {
	defer notify(daemon.SdNotifyStopping)
	poll, reported := startingPoll, ""
	for start := time.Now(); backoff.Sleep(ctx, poll); {
		now := status()
		if line := summary(now); line != reported {
			notify("STATUS=" + line)
			reported = line
		}
		if poll == startingPoll && (now.Sync.InSync || now.Source.Error != "" || time.Since(start) >= readyPatience) {
			notify(daemon.SdNotifyReady)
			poll = runningPoll
		}
	}
}

// summary is a single line, because a line break would start another assignment in the notification.
func summary(status admin.Status) string {
	line := "syncing"
	switch {
	case status.Source.Error != "":
		line = status.Source.Kind + ": " + status.Source.Error
	case status.Sync.Error != "":
		line = "retrying: " + status.Sync.Error
	case status.Sync.InSync:
		line = "in sync"
	case len(status.Sync.WaitingFor) > 0:
		line += ": waiting for " + status.Sync.WaitingFor[0]
	}
	return fmt.Sprintf("%.500s", strings.Join(strings.Fields(line), " "))
}

// feedWatchdog only waits for ctx if limit is zero.
func feedWatchdog(ctx context.Context, notify func(string), limit time.Duration, alive func() error, log *slog.Logger) {
	for ticks := time.Tick(limit / 3); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		if err := alive(); err != nil {
			log.Error("leaving it to systemd's watchdog to restart the agent", "error", err)
		} else {
			notify(daemon.SdNotifyWatchdog)
		}
	}
}
