package metadata

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

// turns bounds what is under way for each key, so that no key's flood takes from the others.
type turns[K comparable] struct {
	active, waiting int

	mu    sync.Mutex
	lines map[K]*line
}

// A line exists while it has members.
type line struct {
	slots   chan struct{}
	members int
}

var errBusy = errors.New("too many requests are under way")

// take waits for a turn, which lasts until done is called. It fails at once if too many are waiting.
func (t *turns[K]) take(ctx context.Context, key K) (done func(), err error) {
	l := t.join(key)
	if l == nil {
		return nil, errBusy
	}
	select {
	case l.slots <- struct{}{}:
		return func() {
			<-l.slots
			t.leave(key, l)
		}, nil
	case <-ctx.Done():
		t.leave(key, l)
		return nil, fmt.Errorf("%w: %w", errBusy, ctx.Err())
	}
}

// join returns nil if the key's line is full.
func (t *turns[K]) join(key K) *line {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lines == nil {
		t.lines = map[K]*line{}
	}
	l := t.lines[key]
	if l == nil {
		l = &line{slots: make(chan struct{}, t.active)}
		t.lines[key] = l
	}
	if l.members == t.active+t.waiting {
		return nil
	}
	l.members++
	return l
}

func (t *turns[K]) leave(key K, l *line) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l.members--
	if l.members == 0 {
		delete(t.lines, key)
	}
}
