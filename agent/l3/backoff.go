package l3

import (
	"math/rand/v2"
	"time"
)

const (
	firstRetry = 500 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// backoff spaces out the attempts at something that keeps failing. The zero value is ready.
type backoff struct {
	failures int
	at       time.Time
	// err is why the last attempt failed.
	err error
}

func (b *backoff) ready(now time.Time) bool { return !b.at.After(now) }

// record notes how an attempt ended.
func (b *backoff) record(err error, now time.Time) {
	if err == nil {
		*b = backoff{}
		return
	}
	pause := min(firstRetry<<min(b.failures, 10), lastRetry)
	// The jitter keeps the nodes of a cloud from coming back at a recovering server all at once.
	*b = backoff{b.failures + 1, now.Add(pause/2 + rand.N(pause/2)), err}
}

// chore is a task of which one runs at a time, and which is repeated until it succeeds.
type chore struct {
	due, running bool
	backoff
}

// start reports whether the chore is to run now, and if so notes that it does.
func (c *chore) start(now time.Time) bool {
	if !c.due || c.running || !c.ready(now) {
		return false
	}
	c.due, c.running = false, true
	return true
}

func (c *chore) finish(err error) {
	c.running, c.due = false, c.due || err != nil
	c.record(err, time.Now())
}

func (c *chore) idle() bool { return !c.due && !c.running }

// earliestAfter returns the first of times that is later than now, or the zero time.
func earliestAfter(now time.Time, times ...time.Time) time.Time {
	var earliest time.Time
	for _, t := range times {
		if t.After(now) && (earliest.IsZero() || t.Before(earliest)) {
			earliest = t
		}
	}
	return earliest
}
