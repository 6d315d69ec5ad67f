package main

import (
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/urfave/cli/v2"

	"shunt/agent/config"
)

// logFlags returns oslo.log's flags, so that a stock unit file needs only its command changed.
func logFlags() []cli.Flag {
	flags := []cli.Flag{
		&cli.BoolFlag{Name: "debug", Aliases: []string{"d"}, Usage: "log in detail"},
		&cli.StringFlag{Name: "log-file", Aliases: []string{"logfile"}, Usage: "append the log to `FILE`"},
		&cli.StringFlag{Name: "log-dir", Aliases: []string{"logdir"}, Usage: "the `DIR` of a relative or unnamed log file"},
		&cli.BoolFlag{Name: "use-json", Usage: "log JSON lines"},
		&cli.BoolFlag{Name: "use-syslog", Usage: "log to syslog"},
		&cli.BoolFlag{Name: "use-journal", Usage: "log to systemd's journal"},
	}
	for _, name := range []string{"syslog-log-facility", "log-config-append", "log-config", "log_config", "log-date-format"} {
		flags = append(flags, &cli.StringFlag{Name: name, Hidden: true})
	}
	for _, name := range []string{
		"watch-log-file", "nodebug", "nouse-json", "nouse-syslog", "nouse-journal", "nowatch-log-file",
	} {
		flags = append(flags, &cli.BoolFlag{Name: name, Hidden: true})
	}
	return flags
}

// newLogger opens the log for the rest of the process's life.
func newLogger(settings config.Logging, program string, sockets logSockets) (*slog.Logger, error) {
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
	var daemons []logDaemon
	if settings.Syslog {
		daemons = append(daemons, syslogDaemon(sockets.syslog, program, settings.Facility))
	}
	if settings.Journal {
		daemons = append(daemons, journalDaemon(sockets.journal, program, settings.Facility))
	}
	var unreachable []error
	for _, daemon := range daemons {
		if err := daemon.reach(); err != nil {
			unreachable = append(unreachable, err)
		}
		// It may be on its way up.
		handlers = append(handlers, daemon.handlers(format)...)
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
