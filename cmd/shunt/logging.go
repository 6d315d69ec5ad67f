package main

import (
	"fmt"
	"io"
	"log/slog"
	"log/syslog"
	"os"
	"strings"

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
	}
	for _, name := range []string{"syslog-log-facility", "log-config-append", "log-date-format"} {
		flags = append(flags, &cli.StringFlag{Name: name, Hidden: true})
	}
	for _, name := range []string{
		"use-journal", "watch-log-file", "nodebug", "nouse-json", "nouse-syslog", "nouse-journal", "nowatch-log-file",
	} {
		flags = append(flags, &cli.BoolFlag{Name: name, Hidden: true})
	}
	return flags
}

var syslogFacilities = map[string]syslog.Priority{
	"user": syslog.LOG_USER, "daemon": syslog.LOG_DAEMON, "syslog": syslog.LOG_SYSLOG,
	"local0": syslog.LOG_LOCAL0, "local1": syslog.LOG_LOCAL1, "local2": syslog.LOG_LOCAL2, "local3": syslog.LOG_LOCAL3,
	"local4": syslog.LOG_LOCAL4, "local5": syslog.LOG_LOCAL5, "local6": syslog.LOG_LOCAL6, "local7": syslog.LOG_LOCAL7,
}

// newLogger opens the log for the rest of the process's life.
func newLogger(settings config.Logging, program string) (*slog.Logger, error) {
	var handlers []slog.Handler
	add := func(w io.Writer) {
		options := new(slog.HandlerOptions)
		if settings.Debug {
			options.Level = slog.LevelDebug
		}
		if settings.JSON {
			handlers = append(handlers, slog.NewJSONHandler(w, options))
		} else {
			handlers = append(handlers, slog.NewTextHandler(w, options))
		}
	}
	if settings.File != "" {
		if _, err := logFile(settings.File).Write(nil); err != nil {
			return nil, fmt.Errorf("open the log file: %w", err)
		}
		add(logFile(settings.File))
	}
	var syslogErr error
	if settings.Syslog {
		facility, ok := syslogFacilities[strings.TrimPrefix(strings.ToLower(settings.Facility), "log_")]
		if !ok {
			return nil, fmt.Errorf("[DEFAULT] syslog_log_facility: %q is not LOG_USER, LOG_DAEMON, LOG_SYSLOG "+
				"or one of LOG_LOCAL0 to LOG_LOCAL7", settings.Facility)
		}
		var writer *syslog.Writer
		if writer, syslogErr = syslog.New(facility|syslog.LOG_INFO, program); syslogErr == nil {
			add(writer)
		}
	}
	if settings.Stderr || syslogErr != nil {
		add(os.Stderr)
	}
	log := slog.New(slog.NewMultiHandler(handlers...))
	if syslogErr != nil {
		log.Warn("syslog is not reachable; logging to standard error instead", "error", syslogErr)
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
