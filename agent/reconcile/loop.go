package reconcile

import (
	"context"
	"sync"
)

// Loop lets other goroutines run functions on the one that owns the queue, which must call all that Calls yields.
type Loop struct {
	calls   chan func()
	stopped chan struct{}
	tasks   sync.WaitGroup
}

// NewLoop returns a loop without tasks.
func NewLoop() *Loop { return &Loop{calls: make(chan func()), stopped: make(chan struct{})} }

// Calls carries the functions that are to run on the loop.
func (l *Loop) Calls() <-chan func() { return l.calls }

// Stop says that nothing reads Calls any more.
func (l *Loop) Stop() { close(l.stopped) }

// Wait waits for the tasks, which end with their contexts.
func (l *Loop) Wait() { l.tasks.Wait() }

// Spawn runs task on a goroutine of its own, and then the function that it returns on the loop.
func (l *Loop) Spawn(ctx context.Context, task func() (finish func())) {
	l.tasks.Go(func() {
		// A task that was cut short by the agent's end has nothing true to say.
		if finish := task(); ctx.Err() == nil {
			l.Do(finish)
		}
	})
}

// Do has the loop run f, and reports false if it has ended instead. It does not wait for f to return.
func (l *Loop) Do(f func()) bool {
	select {
	case l.calls <- f:
		return true
	case <-l.stopped:
		return false
	}
}
