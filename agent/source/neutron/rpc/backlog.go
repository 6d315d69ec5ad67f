package rpc

import (
	"time"

	"shunt/agent/backoff"
)

// Backlog holds the keys that a call is yet to be made for. A key that has failed waits, and is then tried in a call
// of its own, so that it cannot fail others again.
type Backlog[K comparable] struct {
	due    map[K]bool
	failed map[K]*failure
}

type failure struct {
	backoff backoff.Backoff
	retryAt time.Time
	suspect bool
}

// NewBacklog returns an empty backlog.
func NewBacklog[K comparable]() *Backlog[K] {
	return &Backlog[K]{due: map[K]bool{}, failed: map[K]*failure{}}
}

// Add makes key due, as soon as any back-off of its own has ended.
func (b *Backlog[K]) Add(key K) { b.due[key] = true }

// Drop forgets key.
func (b *Backlog[K]) Drop(key K) {
	delete(b.due, key)
	delete(b.failed, key)
}

// Succeeded ends key's back-off.
func (b *Backlog[K]) Succeeded(key K) { delete(b.failed, key) }

// Has reports whether key is yet to be taken.
func (b *Backlog[K]) Has(key K) bool { return b.due[key] }

// Failing reports whether the last call for key has failed.
func (b *Backlog[K]) Failing(key K) bool { return b.failed[key] != nil }

// Retry puts key back. It is a suspect if it may itself be why the call failed.
func (b *Backlog[K]) Retry(key K, suspect bool) {
	f := b.failed[key]
	if f == nil {
		f = &failure{backoff: backoff.Backoff{Min: time.Second, Max: 30 * time.Second}}
		b.failed[key] = f
	}
	f.retryAt, f.suspect = time.Now().Add(f.backoff.Next()), suspect
	b.due[key] = true
}

// RetryNow makes every key that waits due at once.
func (b *Backlog[K]) RetryNow() { clear(b.failed) }

// Take removes and returns up to limit keys that may share a call.
func (b *Backlog[K]) Take(limit int) []K {
	var batch, alone []K
	now := time.Now()
	for key := range b.due {
		switch f := b.failed[key]; {
		case f != nil && f.retryAt.After(now):
		case f != nil && f.suspect:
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
