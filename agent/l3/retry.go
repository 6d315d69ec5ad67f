package l3

import (
	"time"

	"shunt/agent/backoff"
)

const (
	firstRetry = 500 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// retry spaces out the attempts at something that keeps failing. The zero value is ready.
type retry struct {
	failures int
	at       time.Time
	// err is why the last attempt failed.
	err error
}

func (r *retry) ready(now time.Time) bool { return !r.at.After(now) }

// record notes how an attempt ended.
func (r *retry) record(err error, now time.Time) {
	if err == nil {
		*r = retry{}
		return
	}
	*r = retry{r.failures + 1, now.Add(backoff.Delay(r.failures, firstRetry, lastRetry)), err}
}

// task is a call of which one runs at a time, and which is repeated until it succeeds.
type task struct {
	due, running bool
	retry
}

// start reports whether the task is to run now, and if so notes that it does.
func (t *task) start(now time.Time) bool {
	if !t.due || t.running || !t.ready(now) {
		return false
	}
	t.due, t.running = false, true
	return true
}

func (t *task) finish(err error) {
	t.running, t.due = false, t.due || err != nil
	t.record(err, time.Now())
}

func (t *task) idle() bool { return !t.due && !t.running }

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
