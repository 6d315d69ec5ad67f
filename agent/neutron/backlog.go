package neutron

import (
	"time"

	"shunt/agent/oslo"
)

// backlog holds the keys that a call is yet to be made for. A key that has failed waits, and is then tried in a call
// of its own, so that it cannot fail others again.
type backlog[K comparable] struct {
	due    map[K]bool
	failed map[K]*failure
}

type failure struct {
	backoff oslo.Backoff
	retryAt time.Time
	suspect bool
}

func newBacklog[K comparable]() *backlog[K] {
	return &backlog[K]{due: map[K]bool{}, failed: map[K]*failure{}}
}

func (b *backlog[K]) add(key K) { b.due[key] = true }

func (b *backlog[K]) drop(key K) {
	delete(b.due, key)
	delete(b.failed, key)
}

func (b *backlog[K]) succeeded(key K) { delete(b.failed, key) }

// retry puts key back. It is a suspect if it may itself be why the call failed.
func (b *backlog[K]) retry(key K, suspect bool) {
	f := b.failed[key]
	if f == nil {
		f = &failure{backoff: oslo.Backoff{Min: time.Second, Max: 30 * time.Second}}
		b.failed[key] = f
	}
	f.retryAt, f.suspect = time.Now().Add(f.backoff.Next()), suspect
	b.due[key] = true
}

// forgive makes every key that waits due at once.
func (b *backlog[K]) forgive() { clear(b.failed) }

// take removes and returns up to limit keys that may share a call.
func (b *backlog[K]) take(limit int) []K {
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
