// Package lifetime keeps conntrack's entries for accelerated TCP connections true.
//
// Conntrack sees only a few segments of such a connection. It may therefore wait for an ACK that has gone around it,
// miss that data is never acknowledged, and take a genuine RST for a stray or a stray for a genuine one. The programs
// see every segment, and a Keeper gives each entry the timeout and the state that it would have had.
package lifetime

import (
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/maps"
)

const (
	// slack covers the rounding of timeouts, and the time between reading a connection and its entry.
	slack = 3 * time.Second
	// resetMemory is how long an RST is acted on. Later the tuple may have a connection that the programs never saw.
	resetMemory = 5 * time.Minute
)

// correction returns what makes an entry agree with its connection. stray says that a stray FIN or RST has just
// passed.
func correction(entry conntrack.Entry, c maps.Connection, stray bool, timeouts conntrack.Timeouts) (change conntrack.Change) {
	switch {
	// Where conntrack sees one direction only, as in a distributed router, it keeps nothing for long anyway.
	case !entry.Replied:
		return change
	case c.Reset:
		if entry.State != conntrack.Closed && c.Idle < resetMemory {
			change.State, change.Timeout = conntrack.Closed, max(timeouts.Closed-c.Idle, time.Second)
		}
		return change
	}
	if c.Bulk {
		change.Clear = entry.Flags & conntrack.ChecksResets
	}
	misled := stray && !c.Finishing && (entry.State == conntrack.FinWait || entry.State == conntrack.CloseWait || entry.State == conntrack.Closed)
	if misled {
		change.State = conntrack.Established
	} else if entry.State != conntrack.Established {
		return change
	}
	// The flag would stay for good, because conntrack no longer finds any ACK in its window.
	change.Clear |= entry.Flags & conntrack.Unacknowledged

	want := timeouts.Established
	if c.Unanswered {
		want = min(want, timeouts.Unacknowledged)
	}
	if c.WindowClosed {
		want = min(want, timeouts.Retransmitting)
	}
	want -= c.Idle
	switch {
	case want <= 0:
	case entry.Timeout > want+slack && (c.Unanswered || c.WindowClosed):
		change.Timeout = want
	case entry.Timeout < want-slack && (stray || cutShortByBypass(entry, c, timeouts)):
		change.Timeout = want
	}
	return change
}

// cutShortByBypass tells a short timeout that stems from the segments that conntrack missed from one that it has set
// for a segment which the programs missed, while they were detached.
func cutShortByBypass(entry conntrack.Entry, c maps.Connection, timeouts conntrack.Timeouts) bool {
	if entry.Flags&conntrack.Unacknowledged != 0 {
		return true
	}
	return entry.Timeout > timeouts.Closed && entry.Timeout <= max(timeouts.Unacknowledged, timeouts.Retransmitting)-c.Idle+slack
}
