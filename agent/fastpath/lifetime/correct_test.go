package lifetime

import (
	"testing"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/maps"
)

func TestCorrection(t *testing.T) {
	const (
		s         = time.Second
		days      = 432000 * s
		idle      = 20 * s
		unacked   = conntrack.Unacknowledged
		checks    = conntrack.ChecksResets
		open      = conntrack.Established
		closed    = conntrack.Closed
		timeWait  = conntrack.TCPState(7)
		longSince = time.Hour
	)
	timeouts := conntrack.Timeouts{Established: days, Unacknowledged: 300 * s, Retransmitting: 200 * s, Closed: 10 * s}
	entry := func(state conntrack.TCPState, left time.Duration, flags conntrack.TCPFlags) conntrack.Entry {
		return conntrack.Entry{Replied: true, State: state, Timeout: left, Flags: flags}
	}
	type seen = maps.Connection
	type change = conntrack.Change
	for name, c := range map[string]struct {
		entry conntrack.Entry
		seen  seen
		stray bool
		want  change
	}{
		"a true entry":                    {entry: entry(open, days-idle, checks), seen: seen{Idle: idle}},
		"the ACK went around":             {entry(open, 280*s, checks|unacked), seen{Idle: idle}, false, change{Timeout: days - idle, Clear: unacked}},
		"the window opened unseen":        {entry(open, 180*s, 0), seen{Idle: idle}, false, change{Timeout: days - idle}},
		"the agent returns after 4 min":   {entry(open, 40*s, unacked), seen{Idle: 260 * s}, false, change{Timeout: days - 260*s, Clear: unacked}},
		"the peer has vanished":           {entry(open, days, 0), seen{Idle: idle, Unanswered: true}, false, change{Timeout: 280 * s}},
		"the window is closed":            {entry(open, days, 0), seen{Idle: idle, WindowClosed: true}, false, change{Timeout: 180 * s}},
		"an RST":                          {entry(open, 299*s, 0), seen{Idle: s, Reset: true}, false, change{State: closed, Timeout: 9 * s}},
		"an RST while the agent was away": {entry(open, 60*s, 0), seen{Idle: 240 * s, Reset: true}, false, change{State: closed, Timeout: s}},
		"an RST that conntrack believed":  {entry: entry(closed, 9*s, 0), seen: seen{Reset: true}},
		"a stray RST":                     {entry(open, 9*s, checks), seen{Idle: idle}, true, change{Timeout: days - idle}},
		"a stray RST that closed":         {entry(closed, 9*s, 0), seen{Idle: idle}, true, change{State: open, Timeout: days - idle}},
		"a stray FIN":                     {entry(conntrack.CloseWait, 59*s, 0), seen{Idle: idle}, true, change{State: open, Timeout: days - idle}},
		"a stray after a genuine FIN":     {entry: entry(conntrack.CloseWait, 59*s, 0), seen: seen{Finishing: true}, stray: true},
		"FINs from both ends":             {entry: entry(timeWait, 119*s, 0), stray: true},
		"bulk":                            {entry(open, days, checks), seen{Bulk: true}, false, change{Clear: checks}},
		"one direction only":              {entry: conntrack.Entry{State: open, Timeout: 280 * s, Flags: unacked}, seen: seen{Idle: idle}},

		// Conntrack has seen more than the programs, which were detached.
		"a later RST":                {entry: entry(open, 299*s, checks), seen: seen{Idle: idle}},
		"a later RST, older kernel":  {entry: entry(open, 9*s, checks), seen: seen{Idle: idle}},
		"a later connection":         {entry: entry(open, days, checks), seen: seen{Idle: longSince, Reset: true}},
		"a later answer to the data": {entry: entry(open, days, checks), seen: seen{Idle: longSince, Unanswered: true}},
	} {
		if got := correction(c.entry, c.seen, c.stray, timeouts); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestConntrackIsAskedOnlyWhenThereIsNews(t *testing.T) {
	var (
		w   watch
		now time.Duration
	)
	c := maps.Connection{ID: 1}
	looks := func(when string, rounds, want int, each func()) {
		t.Helper()
		got := 0
		for range rounds {
			now += roundInterval
			each()
			w.update(c, now)
			if silent := w.silent(now, longestPause); w.urgent(c) || silent && !w.settled {
				w.corrected(c, now, silent)
				got++
			}
		}
		if got != want {
			t.Fatalf("%s: %d looks, want %d", when, got, want)
		}
	}
	busy, idle := func() { c.Progress++ }, func() {}
	looks("busy", 100, 0, busy)
	c.Bulk = true
	looks("bulk", 100, 1, busy)
	looks("a pause", 19, 0, idle)
	looks("silence", 100, 1, idle)
	c.Strays++
	looks("a stray", 100, 6, idle)
	c.Reset, c.Progress = true, c.Progress+1
	looks("an RST", 1, 1, idle)
	looks("after the RST", 100, 0, idle)
	c = maps.Connection{ID: 2, Idle: time.Minute}
	looks("a connection that fell silent before the agent began", 1, 1, idle)
}
