package opening

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"shunt/agent/ovs"
	"shunt/agent/set"
	"shunt/flows"
)

const (
	flowsInterval = time.Second / 2
	// flowsLimit is how soon a flow that someone adds takes effect, even if the bridges cannot be read.
	flowsLimit = 2 * time.Second
)

// flowWatch notices flows that are not the agent's. One of those may treat a connection in a way that neither its
// ports' rules nor another connection on its path can tell.
type flowWatch struct {
	switchd *ovs.Switchd
	// version is that of the flows when they were last counted, and suspect the bridge that had foreign ones then.
	version, suspect string
	counted          map[string]flows.Cookie

	mu      sync.Mutex
	cookies map[string]flows.Cookie
	// cleanAt is the last time at which no bridge had a foreign flow. foreign names one that has.
	cleanAt time.Time
	foreign string
}

// SetCookies gives the cookie of the agent's flows on each of its bridges.
func (k *Keeper) SetCookies(cookies map[string]flows.Cookie) {
	k.flows.mu.Lock()
	defer k.flows.mu.Unlock()
	k.flows.cookies = cookies
}

func (w *flowWatch) cleanFor() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return flowsLimit - time.Since(w.cleanAt)
}

func (w *flowWatch) reason() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.foreign == "" {
		return ""
	}
	return fmt.Sprintf("bridge %s has flows that are not Shunt's", w.foreign)
}

// check counts the flows if they have changed. A failure only leaves cleanAt where it is.
func (w *flowWatch) check(ctx context.Context) {
	w.mu.Lock()
	cookies, settled := w.cookies, w.suspect == w.foreign
	w.mu.Unlock()
	began := time.Now()
	version, err := w.switchd.FlowsVersion(ctx)
	if err != nil || cookies == nil {
		return
	}
	suspect := w.suspect
	if version != w.version || !settled || !maps.Equal(cookies, w.counted) {
		if suspect, err = w.count(ctx, cookies); err != nil {
			return
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case suspect == "":
		w.cleanAt, w.foreign = began, ""
	// A count can be upset by a change while it is made, but not twice with no change between.
	case suspect == w.suspect && version == w.version && maps.Equal(cookies, w.cookies):
		w.foreign = suspect
	}
	w.version, w.suspect, w.counted = version, suspect, cookies
}

// count returns a bridge that seems to have foreign flows, if any does.
func (w *flowWatch) count(ctx context.Context, cookies map[string]flows.Cookie) (string, error) {
	for _, bridge := range set.Sorted(cookies) {
		if count, err := w.switchd.CountForeignFlows(ctx, bridge, cookies[bridge]); count != 0 || err != nil {
			return bridge, err
		}
	}
	return "", nil
}
