package admin

import (
	"math"

	"shunt/agent/model"
)

// FleetReporter makes what an agent's heartbeats say about Shunt. Only the heartbeats' goroutine calls Next.
type FleetReporter struct {
	report model.FleetReport
	read   func() (Acceleration, bool)
	last   Acceleration
}

// NewFleetReporter returns the reporter of an agent that has no fast path.
func NewFleetReporter(version string) *FleetReporter {
	return &FleetReporter{report: model.FleetReport{Version: version}}
}

// Follow gives the reporter the agent's part of the fast path. It must come before the first heartbeat.
func (r *FleetReporter) Follow(read func() Acceleration) { r.read = patiently(read) }

// Next returns the report for the next heartbeat. It repeats the last if the fast path cannot be read in time.
func (r *FleetReporter) Next() model.FleetReport {
	if r.read == nil {
		return r.report
	}
	now, ok := r.read()
	if !ok {
		return r.report
	}
	hits, misses := now.Hits, now.Misses
	// Otherwise the counters have begun anew.
	if hits >= r.last.Hits && misses >= r.last.Misses {
		hits, misses = hits-r.last.Hits, misses-r.last.Misses
	}
	r.last, r.report.Accelerated = now, now.Accelerated
	switch {
	case !now.Accelerated:
		r.report.FastShare = 0
	case hits+misses > 0:
		r.report.FastShare = math.Round(1000*float64(hits)/float64(hits+misses)) / 1000
	}
	return r.report
}

// ReasonStarting is why the fast path is not enabled until the programs have been loaded.
const ReasonStarting = "starting"

// Acceleration sums the fast path up. One that is starting counts as on, or each restart would show for a heartbeat.
func (f FastPath) Acceleration() Acceleration {
	return Acceleration{Accelerated: f.Enabled || f.Reason == ReasonStarting, Hits: f.Hits, Misses: f.Misses}
}
