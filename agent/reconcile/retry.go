package reconcile

import (
	"time"

	"shunt/agent/backoff"
)

const (
	firstRetry = 500 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// Retry spaces out the attempts at something that keeps failing. The zero value is ready.
type Retry struct {
	failures int
	// At is when the next attempt is due.
	At time.Time
	// Err is why the last attempt failed.
	Err error
}

// Ready reports whether the next attempt is due.
func (r *Retry) Ready(now time.Time) bool { return !r.At.After(now) }

// Record notes how an attempt ended.
func (r *Retry) Record(err error, now time.Time) {
	if err == nil {
		*r = Retry{}
		return
	}
	*r = Retry{r.failures + 1, now.Add(backoff.Delay(r.failures, firstRetry, lastRetry)), err}
}

// Task is a call of which one runs at a time, and which is repeated until it succeeds.
type Task struct {
	Due, Running bool
	Retry
}

// Start reports whether the task is to run now, and if so notes that it does.
func (t *Task) Start(now time.Time) bool {
	if !t.Due || t.Running || !t.Ready(now) {
		return false
	}
	t.Due, t.Running = false, true
	return true
}

// Finish notes how the call ended.
func (t *Task) Finish(err error) {
	t.Running, t.Due = false, t.Due || err != nil
	t.Record(err, time.Now())
}

// Idle reports whether there is nothing to do or to wait for.
func (t *Task) Idle() bool { return !t.Due && !t.Running }

// EarliestAfter returns the first of times that is later than now, or the zero time.
func EarliestAfter(now time.Time, times ...time.Time) time.Time {
	var earliest time.Time
	for _, t := range times {
		if t.After(now) && (earliest.IsZero() || t.Before(earliest)) {
			earliest = t
		}
	}
	return earliest
}
