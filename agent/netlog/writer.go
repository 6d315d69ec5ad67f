// Package netlog writes the records that Neutron's logging API asks for, under the limits of [network_log].
package netlog

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/backoff"
	"shunt/agent/fair"
	"shunt/agent/model"
)

// warnEvery is how often, at most, the agent's own log says that records are missing.
const warnEvery = time.Minute

// Output writes the message of one record.
type Output func(at time.Time, message string) error

// Writer shares the node's rate among senders, such as ports. While the rate or the output holds records back, each sender
// has room for a burst, and they take turns. It is safe for concurrent use.
type Writer[Sender comparable] struct {
	settings model.NetworkLogSettings
	output   Output
	log      *slog.Logger
	queue    *fair.Queue[Sender, record]

	mu     sync.Mutex
	status admin.NetworkLog
	warned time.Time
}

type record struct {
	at      time.Time
	message func() string
	output  Output
}

// NewWriter returns a writer that writes nothing before Run.
func NewWriter[Sender comparable](settings model.NetworkLogSettings, output Output, log *slog.Logger) *Writer[Sender] {
	return &Writer[Sender]{settings: settings, output: output, log: log, queue: fair.NewQueue[Sender, record](settings.BurstLimit)}
}

// Add never waits. message is called later and in another goroutine, unless the record is left out.
func (w *Writer[Sender]) Add(from Sender, message func() string) { w.addFor(w.output, from, message) }

func (w *Writer[Sender]) addFor(output Output, from Sender, message func() string) {
	if !w.queue.Add(from, record{time.Now(), message, output}) {
		w.LeaveOut(1)
	}
}

// LeaveOut counts records that a limit has kept from being written.
func (w *Writer[Sender]) LeaveOut(count uint64) {
	w.mu.Lock()
	w.status.LeftOut += count
	status, warn := w.status, count > 0 && time.Since(w.warned) >= warnEvery
	if warn {
		w.warned = time.Now()
	}
	w.mu.Unlock()
	if warn {
		var cause slog.Attr
		if status.Error != "" {
			cause = slog.String("error", status.Error)
		}
		w.log.Warn("records are left out of the network log", "so_far", status.LeftOut, "rate_limit", w.settings.RateLimit, cause)
	}
}

// Run writes until ctx ends, and then at most one more burst.
func (w *Writer[Sender]) Run(ctx context.Context) {
	interval := time.Second / time.Duration(w.settings.RateLimit)
	// paidUntil is when the records so far would have been written at exactly the rate.
	paidUntil := time.Now()
	for last := w.settings.BurstLimit; last > 0; {
		if early := time.Until(paidUntil) - time.Duration(w.settings.BurstLimit-1)*interval; early > 0 {
			backoff.Sleep(ctx, early)
		}
		r, ok := w.queue.Take(ctx)
		if !ok {
			return
		}
		if ctx.Err() != nil {
			last--
		}
		if now := time.Now(); now.After(paidUntil) {
			paidUntil = now
		}
		paidUntil = paidUntil.Add(interval)
		w.wrote(r.output(r.at, r.message()))
	}
}

func (w *Writer[Sender]) wrote(err error) {
	w.mu.Lock()
	if w.status.Error = ""; err == nil {
		w.status.Written++
	} else {
		w.status.Error = err.Error()
	}
	w.mu.Unlock()
	if err != nil {
		w.LeaveOut(1)
	}
}

// Status counts the records since the writer was made.
func (w *Writer[Sender]) Status() admin.NetworkLog {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.status
}
