package process

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/coreos/go-systemd/v22/journal"
	"golang.org/x/sys/unix"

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
			if err := leavesRoom(filepath.Dir(settings.File)); err != nil {
				return err
			}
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

// leavesRoom keeps the last twentieth of a folder's file system, or its last GiB if that is less, for others. Guests
// decide how many records there are.
func leavesRoom(folder string) error {
	var disk unix.Statfs_t
	if err := unix.Statfs(folder, &disk); err != nil {
		return fmt.Errorf("find the free space in %s: %w", folder, err)
	}
	if block := uint64(disk.Bsize); disk.Bavail*block < min(disk.Blocks*block/20, 1<<30) {
		return fmt.Errorf("the file system of %s is nearly full", folder)
	}
	return nil
}
