package process

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/coreos/go-systemd/v22/journal"

	"shunt/agent/model"
	"shunt/agent/netlog"
)

// OpenNetworkLog returns where the records of Neutron's logging API go. A line in a file begins as oslo.log's do by
// default, with logger for its name. A log daemon gets the bare message, as program's.
func OpenNetworkLog(settings model.NetworkLogSettings, program, logger string) (netlog.Output, error) {
	if file := logFile(settings.File); file != "" {
		if _, err := file.Write(nil); err != nil {
			return nil, fmt.Errorf("open [network_log] local_output_log_base: %w", err)
		}
		pid := os.Getpid()
		return func(at time.Time, message string) error {
			_, err := fmt.Fprintf(file, "%s %d INFO %s [-] %s\n", at.Format("2006-01-02 15:04:05.000"), pid, logger, message)
			return err
		}, nil
	}
	const userFacility = 1
	daemon := syslogDaemon(program, userFacility)
	if settings.Journal {
		daemon = journalDaemon(program, userFacility)
	}
	return func(_ time.Time, message string) error {
		if settings.Journal && !journal.Enabled() {
			return errors.New("nothing listens on the journal's socket")
		}
		return daemon(journal.PriInfo, message)
	}, nil
}
