// Package fair has a queue in which no sender crowds out another.
package fair

import (
	"context"
	"sync"
)

// Queue keeps a bounded line for each sender, and serves the lines in turn. It is safe for one receiver and any number of
// senders.
type Queue[Sender comparable, Item any] struct {
	room  int
	added chan struct{}

	mu    sync.Mutex
	lines map[Sender][]Item
	// turns has the senders whose lines are not empty, the next first.
	turns []Sender
}

// NewQueue returns a queue with room for so many items of each sender.
func NewQueue[Sender comparable, Item any](room int) *Queue[Sender, Item] {
	return &Queue[Sender, Item]{room: room, added: make(chan struct{}, 1), lines: map[Sender][]Item{}}
}

// Add never waits. It reports whether the sender's line had room.
func (q *Queue[Sender, Item]) Add(from Sender, item Item) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch len(q.lines[from]) {
	case q.room:
		return false
	case 0:
		q.turns = append(q.turns, from)
	}
	q.lines[from] = append(q.lines[from], item)
	select {
	case q.added <- struct{}{}:
	default:
	}
	return true
}

// Take waits for an item. Once ctx has ended, it returns those that are left, and then false.
func (q *Queue[Sender, Item]) Take(ctx context.Context) (item Item, ok bool) {
	for {
		if item, ok = q.next(); ok || ctx.Err() != nil {
			return item, ok
		}
		select {
		case <-q.added:
		case <-ctx.Done():
		}
	}
}

func (q *Queue[Sender, Item]) next() (item Item, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.turns) == 0 {
		return item, false
	}
	from := q.turns[0]
	item, q.lines[from], q.turns = q.lines[from][0], q.lines[from][1:], q.turns[1:]
	if len(q.lines[from]) > 0 {
		q.turns = append(q.turns, from)
	} else {
		delete(q.lines, from)
	}
	return item, true
}
