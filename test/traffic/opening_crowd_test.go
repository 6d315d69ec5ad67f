//go:build e2e && guest

package traffic_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"shunt/lab/labtest"
)

// A crowd makes new connections all the time. The quick ones come as fast as the machine allows, up to crowdRate. Others
// wait for their answers, so that at any moment there are connections of every age whose server speaks next.
type crowd struct {
	cloud
	asked atomic.Int64
}

const (
	// crowdRate is in connections a second.
	crowdRate = 1000
	// longestWait is beyond the age at which a connection is handed over.
	longestWait = 2500 * time.Millisecond
)

// amidCrowd runs action, and fails if any connection notices.
func (c cloud) amidCrowd(seed uint64, routes []route, action func(*crowd)) {
	c.Helper()
	ctx, stop := context.WithTimeout(c.Context(), 8*labtest.Patience)
	var group sync.WaitGroup
	w, began := &crowd{cloud: c}, time.Now()
	defer func() {
		stop()
		group.Wait()
		c.Logf("%d connections, %.0f a second", w.asked.Load(), float64(w.asked.Load())/time.Since(began).Seconds())
	}()
	repeat := func(ask func() error) {
		group.Go(func() {
			for failures := 0; ctx.Err() == nil && failures < 3; {
				at := time.Now()
				if err := ask(); err != nil {
					failures++
					c.Errorf("asked at %s: %v", at.Format(time.StampMilli), err)
				}
			}
		})
	}
	pace, quick := time.Tick(time.Second/crowdRate), rand.New(rand.NewPCG(seed, 0))
	repeat(func() error {
		<-pace
		w.asked.Add(1)
		at := time.Now()
		err := routes[quick.IntN(len(routes))].ask(question{Size: shortAnswer})
		time.Sleep(time.Since(at)) // Leaves the agents half of an emulated processor.
		return err
	})
	for i, r := range routes {
		slow := func(stream int) func() question {
			random := rand.New(rand.NewPCG(seed, uint64(stream)))
			return func() question { return question{shortAnswer, uint16(random.Int64N(longestWait.Milliseconds()))} }
		}
		once, again := slow(2*i+1), slow(2*i+2)
		repeat(func() error {
			w.asked.Add(1)
			return r.ask(once())
		})
		repeat(func() error {
			conn, err := r.dial()
			if err != nil {
				return fmt.Errorf("%s: %w", r, err)
			}
			defer conn.Close()
			w.asked.Add(1)
			for end := time.Now().Add(20 * time.Second); err == nil && ctx.Err() == nil && time.Now().Before(end); {
				err = r.askOn(conn, again())
			}
			return err
		})
	}
	action(w)
}

// awaitOpening waits until most of the crowd's connections open in the fast path, on each node.
func (w *crowd) awaitOpening() {
	w.Helper()
	for _, member := range w.Members {
		w.Await(func() error {
			asked, before := w.asked.Load(), w.Status(member).FastPath.Opening.Opened
			time.Sleep(time.Second / 2)
			now := w.Status(member).FastPath.Opening
			if asked = w.asked.Load() - asked; int64(now.Opened-before) <= asked/3 {
				return fmt.Errorf("%d of %d connections have opened on %s, which has %+v", now.Opened-before, asked, member.Name, now)
			}
			return nil
		})
	}
}

// A disturbance takes the fast path or the first node's agent away. It returns what brings that back, if anything does.
type disturbance struct {
	name  string
	begin func(cloud) (end func())
}

func switchedTo(position string) disturbance {
	return disturbance{"fastpath " + position, func(c cloud) func() {
		c.FastPath(position)
		return func() { c.FastPath("on") }
	}}
}

// endure has each disturbance begin at a random moment while connections open, and last until all that were waiting
// then have had their answers.
func (c cloud) endure(seed uint64, routes []route, disturbances ...disturbance) {
	c.Helper()
	// The crowd leaves an emulated kernel little time to verify a starting agent's programs.
	c.Patience = 3 * labtest.Patience
	random := rand.New(rand.NewPCG(seed, 1<<32))
	c.amidCrowd(seed, routes, func(w *crowd) {
		for _, d := range disturbances {
			w.awaitOpening()
			time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
			c.Logf("%s: %s", time.Now().Format(time.StampMilli), d.name)
			end := d.begin(c)
			time.Sleep(longestWait)
			if end == nil {
				return
			}
			c.Logf("%s: back from %s", time.Now().Format(time.StampMilli), d.name)
			end()
		}
		w.awaitOpening()
	})
}
