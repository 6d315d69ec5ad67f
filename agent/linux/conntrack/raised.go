package conntrack

import (
	"errors"
	"io/fs"
	"strconv"
	"time"

	"shunt/agent/model"
)

// defaultLossTimeout is the kernel's Timeouts.Unacknowledged and Timeouts.Retransmitting.
const defaultLossTimeout = 300 * time.Second

// RestoreTimeouts undoes what Shunt's first release did to the current namespace, if it finds that: the timeouts for
// lost segments equal to that of an established connection, and old RSTs accepted. bypassed says in which zones
// packets went around conntrack.
//
// Entries that are known to have had a short timeout get it back. The others of those zones keep their time, because
// conntrack does not know whether their connections are idle or dead.
func RestoreTimeouts(bypassed func(model.Zone) bool) error {
	raised, err := ReadTimeouts()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || raised.Established <= defaultLossTimeout || raised.Unacknowledged != raised.Established || raised.Retransmitting != raised.Established {
		return err
	}
	repair := func(entry Entry) (change Change) {
		switch {
		case entry.State != Established:
		case entry.Replied && bypassed(entry.Zone):
			change.Clear = entry.Flags & (Unacknowledged | ChecksResets)
		case (!entry.Replied || entry.Flags&Unacknowledged != 0) && entry.Timeout > defaultLossTimeout:
			idle := max(0, raised.Established-entry.Timeout)
			change.Timeout = max(defaultLossTimeout-idle, time.Second)
		}
		return change
	}
	var table Table
	defer table.Close()
	entries, err := table.Find(func(entry Entry) bool { return repair(entry) != Change{} })
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := table.Update(entry, repair(entry)); err != nil {
			return err
		}
	}
	// Linux has the first setting since 5.14. The timeouts come last, because they say that there is work to do.
	if err := setTCP("ignore_invalid_rst", "0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	seconds := strconv.Itoa(int(defaultLossTimeout / time.Second))
	return errors.Join(setTCP("timeout_unacknowledged", seconds), setTCP("timeout_max_retrans", seconds))
}
