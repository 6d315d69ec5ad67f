package opening

import (
	"context"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	"shunt/agent/ovs"
	"shunt/agent/set"
	"shunt/flows"
)

// flowWatch notices flows that are not the agent's.
type flowWatch struct {
	finding
	switchd *ovs.Switchd
	// version is that of the flows when they were last counted, and suspect the bridge that had foreign ones then.
	// foreign is the bridge that the finding names.
	version, suspect, foreign string
	counted                   map[string]flows.Cookie
	cookies                   atomic.Pointer[map[string]flows.Cookie]
}

// SetCookies gives the cookie of the agent's flows on each of its bridges.
func (k *Keeper) SetCookies(cookies map[string]flows.Cookie) { k.flows.cookies.Store(&cookies) }

// check counts the flows if they have changed. A failure only leaves the finding as it is.
func (w *flowWatch) check(ctx context.Context) {
	began, given := time.Now(), w.cookies.Load()
	version, err := w.switchd.FlowsVersion(ctx)
	if err != nil || given == nil || *given == nil {
		return
	}
	cookies, suspect := *given, w.suspect
	if version != w.version || w.suspect != w.foreign || !maps.Equal(cookies, w.counted) {
		if suspect, err = w.count(ctx, cookies); err != nil {
			return
		}
	}
	switch {
	case suspect == "":
		w.foreign = ""
		w.note(began, "")
	// A count can be upset by a change while it is made, but not twice with no change between.
	case suspect == w.suspect && version == w.version && maps.Equal(cookies, *w.cookies.Load()):
		w.foreign = suspect
		w.note(began, fmt.Sprintf("bridge %s has flows that are not Shunt's", suspect))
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
