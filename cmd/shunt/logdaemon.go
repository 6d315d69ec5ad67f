package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"net"
	"os"
	"syscall"
	"time"
)

// logSockets are the paths at which log daemons listen.
type logSockets struct{ syslog, journal string }

var systemLogSockets = logSockets{syslog: "/dev/log", journal: "/run/systemd/journal/socket"}

// A logDaemon takes records at a local socket. That is opened for each record, so the daemon may restart at any time.
type logDaemon struct {
	socket string
	// frame wraps a record, which is one line without its end.
	frame func(severity syslog.Priority, record []byte) []byte
}

func syslogDaemon(socket, program string, facility int) logDaemon {
	return logDaemon{socket, func(severity syslog.Priority, record []byte) []byte {
		return fmt.Appendf(nil, "<%d>%s %s[%d]: %s\n",
			facility<<3|int(severity), time.Now().Format(time.Stamp), program, os.Getpid(), record)
	}}
}

func journalDaemon(socket, program string, facility int) logDaemon {
	return logDaemon{socket, func(severity syslog.Priority, record []byte) []byte {
		return fmt.Appendf(nil, "PRIORITY=%d\nSYSLOG_FACILITY=%d\nSYSLOG_IDENTIFIER=%s\nMESSAGE=%s\n",
			severity, facility, program, record)
	}}
}

// logTimeout keeps a daemon that has stopped reading from stopping the agent.
const logTimeout = 100 * time.Millisecond

func (d logDaemon) dial() (net.Conn, error) {
	conn, err := net.DialTimeout("unixgram", d.socket, logTimeout)
	if errors.Is(err, syscall.EPROTOTYPE) {
		return net.DialTimeout("unix", d.socket, logTimeout)
	}
	return conn, err
}

func (d logDaemon) reach() error {
	conn, err := d.dial()
	if err != nil {
		return err
	}
	return conn.Close()
}

// handlers returns one for each level, since a writer is not told a record's level.
func (d logDaemon) handlers(format func(io.Writer) slog.Handler) (handlers []slog.Handler) {
	for level, severity := range map[slog.Level]syslog.Priority{
		slog.LevelDebug: syslog.LOG_DEBUG, slog.LevelInfo: syslog.LOG_INFO,
		slog.LevelWarn: syslog.LOG_WARNING, slog.LevelError: syslog.LOG_ERR,
	} {
		handlers = append(handlers, levelHandler{format(severityWriter{d, severity}), level})
	}
	return handlers
}

type severityWriter struct {
	daemon   logDaemon
	severity syslog.Priority
}

func (w severityWriter) Write(record []byte) (int, error) {
	conn, err := w.daemon.dial()
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(logTimeout)); err != nil {
		return 0, err
	}
	if _, err := conn.Write(w.daemon.frame(w.severity, bytes.TrimSuffix(record, []byte("\n")))); err != nil {
		return 0, err
	}
	return len(record), nil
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
