package labtest

import (
	"cmp"
	"context"
	"errors"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"shunt/lab"
)

// Patience is how long one wait or command may take by default. It allows for emulation on a busy machine.
const Patience = 3 * time.Minute

// T is a test or a benchmark, with the ways to wait and to run commands.
type T struct {
	testing.TB
	// Patience replaces the default.
	Patience time.Duration
	// Pace is the least time between the checks of a wait, for checks that load what is waited for.
	Pace time.Duration
}

// For returns t with the default patience.
func For(t testing.TB) T { return T{TB: t} }

// Must ends the test if err is not nil.
func (t T) Must(err error) {
	t.Helper()
	Must(t.TB, err)
}

// Subtest runs a part of the test with the same settings, and reports whether that has passed.
func (t T) Subtest(name string, run func(T)) bool {
	return t.TB.(*testing.T).Run(name, func(sub *testing.T) { run(T{sub, t.Patience, t.Pace}) })
}

// Deadline returns a context for one operation. It works in clean-up functions too.
func (t T) Deadline() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(t.Patience, Patience))
	t.Cleanup(cancel)
	return ctx
}

// limit is Deadline for what ends with the test, unless a clean-up function has started it.
func (t T) limit() (context.Context, context.CancelFunc) {
	ctx := t.Context()
	if ctx.Err() != nil {
		ctx = context.Background()
	}
	return context.WithTimeout(ctx, cmp.Or(t.Patience, Patience))
}

// Await calls check until it succeeds.
func (t T) Await(check func() error) {
	t.Helper()
	t.AwaitThat("the check passes", check)
}

// AwaitThat is Await with words for the failure.
func (t T) AwaitThat(what string, check func() error) {
	t.Helper()
	ctx, cancel := t.limit()
	defer cancel()
	if err := lab.Await(ctx, func() error {
		next := time.Now().Add(t.Pace)
		err := check()
		if err != nil {
			time.Sleep(time.Until(next))
		}
		return err
	}); err != nil {
		t.Fatalf("wait until %s: %v", what, err)
	}
}

// Background runs f until the test ends, or until the returned function is called.
func (t T) Background(f func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { f(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

// Command runs a command that must succeed, and returns its standard output.
func (t T) Command(at *lab.Namespace, argv ...string) string {
	t.Helper()
	output, succeeded := t.Try(at, argv...)
	if !succeeded {
		t.Fatal(output)
	}
	return output
}

// Shell is Command for a script, which stops at the first command that fails.
func (t T) Shell(at *lab.Namespace, script string, args ...string) string {
	t.Helper()
	return t.Command(at, append([]string{"sh", "-ec", script, "sh"}, args...)...)
}

// Try runs a command that may exit with any status. Unless that is 0, the output has its standard error too.
func (t T) Try(at *lab.Namespace, argv ...string) (output string, succeeded bool) {
	t.Helper()
	ctx, cancel := t.limit()
	defer cancel()
	output, err := at.Run(ctx, argv...)
	if _, exited := errors.AsType[*exec.ExitError](err); exited && ctx.Err() == nil {
		return output + err.Error(), false
	}
	t.Must(err)
	return output, true
}

// ShowLogOnFailure is for a process whose lab outlives the test.
func (t T) ShowLogOnFailure(p *lab.Process) {
	t.Cleanup(func() {
		if t.Failed() {
			lines := strings.SplitAfter(p.Log(), "\n")
			t.Logf("--- %s\n%s", p, strings.Join(lines[max(0, len(lines)-logLines/2):], ""))
		}
	})
}
