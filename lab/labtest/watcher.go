package labtest

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/lab"
)

// Watcher is a running "shunt watch --json".
type Watcher struct {
	t T
	*lab.Process
}

// Watch returns a watcher that sees all that follows, until it is stopped or the test ends.
func (t T) Watch(node *lab.Host, args ...string) Watcher {
	t.Helper()
	process := Value(node.Watch(t.Deadline(), Binary(t), append(args, "--json")...))(t)
	t.Cleanup(process.Kill)
	return Watcher{t, process}
}

// Events returns those so far that meet a condition.
func (w Watcher) Events(wanted func(admin.Event) bool) (events []admin.Event) {
	w.t.Helper()
	for _, line := range lab.Watched(w.Process) {
		var event admin.Event
		if err := json.Unmarshal([]byte(line), &event); err != nil {
			w.t.Fatalf("shunt watch has printed %q: %v", line, err)
		}
		events = append(events, event)
	}
	return slices.DeleteFunc(events, func(e admin.Event) bool { return !wanted(e) })
}

// Await returns the first event that meets a condition.
func (w Watcher) Await(what string, wanted func(admin.Event) bool) (first admin.Event) {
	w.t.Helper()
	w.t.AwaitThat("shunt watch shows "+what, func() error {
		if events := w.Events(wanted); len(events) > 0 {
			first = events[0]
			return nil
		}
		lines := lab.Watched(w.Process)
		return fmt.Errorf("it ends with\n%s", strings.Join(lines[max(0, len(lines)-10):], "\n"))
	})
	return first
}
