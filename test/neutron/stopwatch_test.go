//go:build e2e

package neutron

import (
	_ "embed"
	"fmt"
	"slices"
	"strings"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

//go:embed testdata/timed_calls.py
var timedCallsScript string

// The database notes when a port becomes ACTIVE. Polling the API would be coarse, and slow the server down.
const recordActivations = `create table activations (port char(36), at bigint);
create trigger note_activation after update on ports for each row
	insert into activations select new.id, unix_timestamp(sysdate(6)) * 1000000 from dual
	where new.status = 'ACTIVE' and old.status <> 'ACTIVE'`

// longPatience bounds the waits for many ports or routers.
var longPatience = 5 * patience

// lap is the time that an agent took over something, in seconds.
type lap struct {
	wall float64
	// server is the part of wall during which neutron-server was in a call, and cpu is the agent's, with its helpers.
	server, cpu float64
}

// stopwatch times the one agent that a node runs, apart from its bystanders, and from the daemons that either
// kind of agent leaves running.
type stopwatch struct {
	site
	node       *node
	bystanders []*lab.Process
}

func (w stopwatch) usage() lab.Usage {
	w.Helper()
	return labtest.Value(w.node.UsageWithout([]string{"dnsmasq", "haproxy"}, append(w.bystanders, w.node.OVSDB, w.node.VSwitchd)...))(w)
}

// time runs work, which returns the moment at which the agent had done its part.
func (w stopwatch) time(work func() time.Time) lap {
	w.Helper()
	w.awaitIdleServer()
	before, start := w.usage(), time.Now()
	end := work()
	cpu := w.usage().CPU - before.CPU
	w.awaitIdleServer() // A call is printed only when it has ended.
	return lap{end.Sub(start).Seconds(), w.serving(start, end).Seconds(), cpu.Seconds()}
}

// awaitIdleServer keeps what is left of one step out of the next one's time.
func (s site) awaitIdleServer() {
	s.Helper()
	const window = 300 * time.Millisecond
	s.Must(lab.Poll(s.Context(), 0, longPatience, func() error {
		before := labtest.Value(s.controller.Usage())(s)
		time.Sleep(window)
		if used := labtest.Value(s.controller.Usage())(s).CPU - before.CPU; used > window/10 {
			return fmt.Errorf("the controller is not idle: it used %v in %v", used, window)
		}
		return nil
	}))
}

// serving returns for how much of an interval the server was in at least one call. It prints those of the agents,
// and calls has any others.
func (s site) serving(from, to time.Time, calls ...[2]int64) (total time.Duration) {
	for line := range strings.Lines(s.controller.Server.Log()) {
		var began, ended int64
		if _, err := fmt.Sscanf(line, "served %d %d", &began, &ended); err == nil {
			calls = append(calls, [2]int64{began, ended})
		}
	}
	slices.SortFunc(calls, func(a, b [2]int64) int { return slices.Compare(a[:], b[:]) })
	counted := from.UnixNano()
	for _, call := range calls {
		total += time.Duration(max(0, min(call[1], to.UnixNano())-max(call[0], counted)))
		counted = max(counted, call[1])
	}
	return total
}

// activation waits until the ports are ACTIVE, and returns when the last became so.
func (s site) activation(ids ...string) time.Time {
	s.Helper()
	query := fmt.Sprintf("select count(*), coalesce(max(at), 0) from (select min(at) at from activations "+
		"where port in ('%s') group by port) first", strings.Join(ids, "','"))
	var active int
	var last int64
	s.Must(lab.Poll(s.Context(), 300*time.Millisecond, longPatience, func() error {
		labtest.Value(fmt.Sscan(labtest.Value(s.controller.SQL(s.Context(), query))(s), &active, &last))(s)
		return labtest.Equal(active, len(ids))
	}))
	return time.UnixMicro(last)
}
