package process

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/coreos/go-systemd/v22/journal"

	"shunt/agent/config"
)

// NewLogger opens the log for the rest of the process's life. Log daemons are told that it is program's.
func NewLogger(settings config.Logging, program string) (*slog.Logger, error) {
	format := func(w io.Writer) slog.Handler {
		options := new(slog.HandlerOptions)
		if settings.Debug {
			options.Level = slog.LevelDebug
		}
		if settings.JSON {
			return slog.NewJSONHandler(w, options)
		}
		return slog.NewTextHandler(w, options)
	}
	var handlers []slog.Handler
	if settings.File != "" {
		if _, err := logFile(settings.File).Write(nil); err != nil {
			return nil, fmt.Errorf("open the log file: %w", err)
		}
		handlers = append(handlers, format(logFile(settings.File)))
	}
	// A daemon that cannot be reached is still written to: it may be on its way up.
	var unreachable []error
	if settings.Syslog {
		handlers = append(handlers, syslogDaemon(program, settings.Facility).handlers(format)...)
		if conn, err := dialSyslog(); err != nil {
			unreachable = append(unreachable, err)
		} else {
			conn.Close()
		}
	}
	if settings.Journal {
		handlers = append(handlers, journalDaemon(program, settings.Facility).handlers(format)...)
		if !journal.Enabled() {
			unreachable = append(unreachable, errors.New("nothing listens on the journal's socket"))
		}
	}
	if settings.Stderr || unreachable != nil {
		handlers = append(handlers, format(os.Stderr))
	}
	log := slog.New(slog.NewMultiHandler(handlers...))
	for _, err := range unreachable {
		log.Warn("a log daemon is not reachable; logging to standard error too", "error", err)
	}
	return log, nil
}

// A logFile is opened for each record, so it may be rotated in any way. The agents log too little for that to cost.
type logFile string

func (path logFile) Write(record []byte) (int, error) {
	file, err := os.OpenFile(string(path), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.Write(record)
}
