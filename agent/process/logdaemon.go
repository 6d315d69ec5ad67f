package process

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/journal"
)

// A logDaemon sends a record, which is one line without its end. The daemon may restart at any time.
type logDaemon func(severity journal.Priority, record string) error

// logTimeout keeps a daemon that has stopped reading from stopping the agent.
const logTimeout = 100 * time.Millisecond

// syslogDaemon does without log/syslog, whose writes have no deadline.
func syslogDaemon(program string, facility int) logDaemon {
	return func(severity journal.Priority, record string) error {
		conn, err := dialSyslog()
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := conn.SetDeadline(time.Now().Add(logTimeout)); err != nil {
			return err
		}
		_, err = fmt.Fprintf(conn, "<%d>%s %s[%d]: %s\n", facility<<3|int(severity), time.Now().Format(time.Stamp), program, os.Getpid(), record)
		return err
	}
}

func dialSyslog() (net.Conn, error) {
	const socket = "/dev/log"
	conn, err := net.DialTimeout("unixgram", socket, logTimeout)
	if errors.Is(err, syscall.EPROTOTYPE) {
		return net.DialTimeout("unix", socket, logTimeout)
	}
	return conn, err
}

// journalDaemon drops records while an earlier one is stuck, since journal.Send has no deadline.
func journalDaemon(program string, facility int) logDaemon {
	fields := map[string]string{"SYSLOG_FACILITY": strconv.Itoa(facility), "SYSLOG_IDENTIFIER": program}
	sending := make(chan struct{}, 1)
	return func(severity journal.Priority, record string) error {
		ctx, cancel := context.WithTimeout(context.Background(), logTimeout)
		defer cancel()
		select {
		case sending <- struct{}{}:
			go func() {
				_ = journal.Send(record, severity, fields) // There is nowhere to report that.
				<-sending
				cancel()
			}()
			<-ctx.Done()
		case <-ctx.Done():
		}
		return nil
	}
}

// handlers returns one for each level, since a writer is not told a record's level.
func (d logDaemon) handlers(format func(io.Writer) slog.Handler) (handlers []slog.Handler) {
	for level, severity := range map[slog.Level]journal.Priority{
		slog.LevelDebug: journal.PriDebug, slog.LevelInfo: journal.PriInfo,
		slog.LevelWarn: journal.PriWarning, slog.LevelError: journal.PriErr,
	} {
		handlers = append(handlers, levelHandler{format(severityWriter{d, severity}), level})
	}
	return handlers
}

type severityWriter struct {
	daemon   logDaemon
	severity journal.Priority
}

func (w severityWriter) Write(record []byte) (int, error) {
	return len(record), w.daemon(w.severity, strings.TrimSuffix(string(record), "\n"))
}

// A levelHandler takes the records of one level.
type levelHandler struct {
	slog.Handler
	level slog.Level
}

func (h levelHandler) Enabled(ctx context.Context, level slog.Level) bool {
	return level == h.level && h.Handler.Enabled(ctx, level)
}

func (h levelHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return levelHandler{h.Handler.WithAttrs(attrs), h.level}
}

func (h levelHandler) WithGroup(name string) slog.Handler {
	return levelHandler{h.Handler.WithGroup(name), h.level}
}
