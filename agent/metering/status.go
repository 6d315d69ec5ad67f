package metering

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/set"
)

// Status may be called from any goroutine.
func (a *Agent) Status() admin.MeteringStatus {
	status := *a.status.Load()
	status.Host, status.Source = a.config.Settings.Host, a.source.Status()
	return status
}

// Metrics returns the agent's own.
func (a *Agent) Metrics() prometheus.Collector { return a.metrics }

// Ready returns nil while the agent would follow a new label. One router that fails does not count against it.
func (a *Agent) Ready() error {
	err := cmp.Or(a.Alive(), a.source.Status().Err())
	if err == nil && !a.caughtUp.Load() {
		return errors.New("the first sync has not finished")
	}
	return err
}

// publish makes the loop's state known to Status.
func (a *Agent) publish() {
	status := &admin.MeteringStatus{Labels: a.labels(), Unreported: len(a.ledger.Outbox)}
	status.Warnings = slices.Clone(a.config.Warnings)
	failure := cmp.Or(a.node.unlisted, a.fetching.Err, a.unsaved, a.fastErr, a.sending.Err)
	behind := 0
	for _, name := range set.Sorted(a.node.namespaces) {
		ns, router := a.node.namespaces[name], a.node.wanted[name].router
		if ns.due {
			behind++
		}
		if ns.Err != nil && !errors.Is(ns.Err, errUnbuilt) {
			failure = cmp.Or(failure, fmt.Errorf("namespace %s: %w", name, ns.Err))
		}
		if router != nil && name == router.ID.Namespace() {
			for _, warning := range router.Warnings {
				status.Warnings = append(status.Warnings, fmt.Sprintf("router %s: %s", router.ID, warning))
			}
		}
	}
	status.Sync = admin.Sync{InSync: a.known && behind == 0 && a.fetching.Idle() && !a.arrived, Revision: a.revision}
	status.Sync.Await(!a.known || !a.fetching.Idle(), "the source to list the labels")
	status.Sync.Await(behind > 0 || a.arrived, "the routers' counters to be brought up to date")
	if failure != nil {
		status.Sync.Error = failure.Error()
	}
	a.status.Store(status)
	a.metrics.SetQueueDepth(behind)
	a.caughtUp.Store(a.known)
}

// labels adds up the counters that a label has in a router's namespaces.
func (a *Agent) labels() []admin.MeteredLabel {
	byName := map[string]admin.MeteredLabel{}
	for _, c := range a.ledger.Counters {
		router := a.node.wanted[c.Namespace].router
		if a.known && (router == nil || !slices.ContainsFunc(router.Labels, func(l model.MeteringLabel) bool { return l.ID == c.Label })) {
			continue
		}
		name := string(c.Router) + " " + string(c.Label)
		old := byName[name]
		byName[name] = admin.MeteredLabel{
			ID: c.Label, Name: c.LabelName, Router: c.Router,
			Traffic: old.Plus(c.Slow.Total).Plus(c.Fast.Total), FastPackets: old.FastPackets + c.Fast.Total.Packets,
		}
	}
	labels := []admin.MeteredLabel{}
	for _, name := range set.Sorted(byName) {
		labels = append(labels, byName[name])
	}
	return labels
}
