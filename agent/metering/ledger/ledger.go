// Package ledger turns readings of counters into reports of usage.
//
// No counter is ever reset. A Ledger holds the last reading of each together with all that is yet to be reported, so an
// agent that goes on from any saved state of it counts each packet once.
package ledger

import (
	"time"

	"shunt/agent/model"
	"shunt/agent/set"
)

// Ledger is saved as JSON.
type Ledger struct {
	Counters map[model.CounterID]*Counter `json:"counters"`
	// FastMap is the kernel's id of the map that the fast path's readings are from.
	FastMap uint32 `json:"fast_map"`
	// Open has the reports that are still growing, by their resource and project.
	Open map[string]*model.Usage `json:"open"`
	// Outbox has the closed ones, until they have been delivered.
	Outbox   []model.Usage `json:"outbox"`
	ClosedAt time.Time     `json:"closed_at"`
}

// Counter is one label in one namespace.
type Counter struct {
	Namespace   string         `json:"namespace"`
	Router      model.RouterID `json:"router"`
	Project     string         `json:"project"`
	Label       model.LabelID  `json:"label"`
	LabelName   model.Name     `json:"label_name"`
	LabelShared bool           `json:"label_shared"`
	// Slow is what iptables counts, and Fast what the fast path does.
	Slow Gauge `json:"slow"`
	Fast Gauge `json:"fast"`
}

// Gauge follows a count that only grows, unless someone resets it.
type Gauge struct {
	Reading model.Traffic `json:"reading"`
	Total   model.Traffic `json:"total"`
}

// Read takes a reading, and returns what has been counted since the last.
func (g *Gauge) Read(now model.Traffic) (gained model.Traffic) {
	if gained = now; now.Packets >= g.Reading.Packets && now.Bytes >= g.Reading.Bytes {
		gained = model.Traffic{Packets: now.Packets - g.Reading.Packets, Bytes: now.Bytes - g.Reading.Bytes}
	}
	g.Reading, g.Total = now, g.Total.Plus(gained)
	return gained
}

// New returns an empty ledger.
func New() *Ledger {
	return &Ledger{Counters: map[model.CounterID]*Counter{}, Open: map[string]*model.Usage{}}
}

// Add puts what a counter has gained into each report that it is part of.
func (l *Ledger) Add(c *Counter, gained model.Traffic, granular bool, now time.Time) {
	for _, usage := range c.reports(granular) {
		usage.Traffic, usage.First, usage.Since, usage.Last = gained, now, now, now
		// Several projects' routers may have one shared label.
		key := usage.Resource + " " + usage.Project
		if old := l.Open[key]; old != nil {
			usage.Traffic, usage.First, usage.Since = old.Plus(gained), old.First, old.Since
		}
		l.Open[key] = &usage
	}
}

// reports returns them empty, with the names that the stock agent gives them.
func (c *Counter) reports(granular bool) []model.Usage {
	if !granular {
		return []model.Usage{{Resource: string(c.Label), Label: c.Label, Project: c.Project}}
	}
	label, router, project := "label-"+string(c.Label), "router-"+string(c.Router), "project-"+c.Project
	labelled := func(granularity model.Granularity, resource string) model.Usage {
		return model.Usage{
			Granularity: granularity, Resource: resource, Project: c.Project, Label: c.Label, LabelName: c.LabelName, LabelShared: c.LabelShared,
		}
	}
	whole, ofRouter := labelled(model.ByLabel, label), labelled(model.ByLabelAndRouter, router+"-"+label)
	if c.LabelShared {
		whole.Project, ofRouter.Router = "all", c.Router
	}
	return []model.Usage{
		whole, ofRouter, labelled(model.ByLabelAndProject, project+"-"+label),
		{Granularity: model.ByRouter, Resource: router, Project: c.Project, Router: c.Router},
		{Granularity: model.ByProject, Resource: project, Project: c.Project},
	}
}

// Close moves the open reports to the outbox. A resource that has not been measured since the last time is forgotten.
func (l *Ledger) Close(now time.Time) {
	for _, key := range set.Sorted(l.Open) {
		usage := l.Open[key]
		if usage.Traffic == (model.Traffic{}) && !usage.Last.After(l.ClosedAt) {
			delete(l.Open, key)
			continue
		}
		usage.Closed = now
		l.Outbox = append(l.Outbox, *usage)
		usage.Traffic, usage.Since = model.Traffic{}, usage.Last
	}
	l.ClosedAt = now
}
