package rpc

import (
	"errors"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/oslo"
)

// Backlog holds the keys that a call is yet to be made for. A key that has failed waits, and is then tried in a call
// of its own, so that it cannot fail others again.
type Backlog[K comparable] struct {
	due    map[K]bool
	failed map[K]failure
}

type failure struct {
	count   int
	retryAt time.Time
	// suspect says that the key may itself be why the call failed.
	suspect bool
}

// NewBacklog returns an empty backlog.
func NewBacklog[K comparable]() *Backlog[K] {
	return &Backlog[K]{due: map[K]bool{}, failed: map[K]failure{}}
}

// Add makes key due, as soon as any back-off of its own has ended.
func (b *Backlog[K]) Add(key K) { b.due[key] = true }

// Drop forgets key.
func (b *Backlog[K]) Drop(key K) {
	delete(b.due, key)
	delete(b.failed, key)
}

// Has reports whether key is yet to be taken.
func (b *Backlog[K]) Has(key K) bool { return b.due[key] }

// Failing reports whether the last call for key has failed.
func (b *Backlog[K]) Failing(key K) bool { return b.failed[key].count > 0 }

// Finish takes the outcome of a call for key. If that has failed, key is due again after a back-off.
func (b *Backlog[K]) Finish(key K, err error) {
	if err == nil {
		delete(b.failed, key)
		return
	}
	f := b.failed[key]
	b.due[key], b.failed[key] = true, failure{
		count: f.count + 1, retryAt: time.Now().Add(backoff.Delay(f.count, time.Second, 30*time.Second)),
		suspect: !errors.Is(err, oslo.ErrDisconnected) && !errors.Is(err, oslo.ErrNoServer),
	}
}

// RetryNow makes every key that waits due at once.
func (b *Backlog[K]) RetryNow() { clear(b.failed) }

// Take removes and returns up to limit keys that may share a call.
func (b *Backlog[K]) Take(limit int) []K {
	var batch, alone []K
	now := time.Now()
	for key := range b.due {
		switch f := b.failed[key]; {
		case f.retryAt.After(now):
		case f.suspect:
			alone = []K{key}
		default:
			batch = append(batch, key)
		}
		if len(batch) == limit {
			break
		}
	}
	if batch == nil {
		batch = alone
	}
	for _, key := range batch {
		delete(b.due, key)
	}
	return batch
}
