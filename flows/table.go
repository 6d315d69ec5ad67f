package flows

import (
	"cmp"
	"slices"
	"strings"
)

// Unit names flows that are compiled together.
type Unit string

// Entry is a flow as the switch holds it.
type Entry struct {
	Selector Selector
	Actions  string
}

// String gives the entry in the syntax of ovs-ofctl.
func (e Entry) String() string { return string(e.Selector) + " actions=" + e.Actions }

// Diff turns one set of flows into another. Add also replaces the actions of flows that exist.
type Diff struct {
	Add    []Entry
	Delete []Selector
}

// Table holds the flows that one bridge should have. Its contents depend only on the units that it has now, never on
// the order in which they came. The zero value is empty and ready for use.
type Table struct {
	units map[Unit]map[Entry]struct{}
	// claims counts, for each flow, the units that want each list of actions.
	claims map[Selector]map[string]int
	// before has the actions at the last TakeDiff of each flow that was touched since; empty if it did not exist.
	before map[Selector]string
}

// Set replaces a unit's flows, and reports whether the unit lost or changed any that it had.
func (t *Table) Set(unit Unit, flows []Flow) (withdrew bool) {
	if t.units == nil {
		t.units, t.claims, t.before = map[Unit]map[Entry]struct{}{}, map[Selector]map[string]int{}, map[Selector]string{}
	}
	old, entries := t.units[unit], make(map[Entry]struct{}, len(flows))
	for _, f := range flows {
		entries[Entry{f.selector(), joinActions(f.actions)}] = struct{}{}
	}
	for entry := range old {
		if _, kept := entries[entry]; !kept {
			t.claim(entry, -1)
			withdrew = true
		}
	}
	for entry := range entries {
		if _, had := old[entry]; !had {
			t.claim(entry, +1)
		}
	}
	t.units[unit] = entries
	if len(entries) == 0 {
		delete(t.units, unit)
	}
	return withdrew
}

func (t *Table) claim(entry Entry, delta int) {
	if _, touched := t.before[entry.Selector]; !touched {
		t.before[entry.Selector] = t.actions(entry.Selector)
	}
	claims := t.claims[entry.Selector]
	if claims == nil {
		claims = map[string]int{}
		t.claims[entry.Selector] = claims
	}
	if claims[entry.Actions] += delta; claims[entry.Actions] == 0 {
		delete(claims, entry.Actions)
	}
	if len(claims) == 0 {
		delete(t.claims, entry.Selector)
	}
}

// actions settles the claims on one flow. Conjunctions add up. Other claims conflict only when two ports share an
// address, and then the first in sort order wins.
func (t *Table) actions(selector Selector) string {
	wanted := make([]string, 0, len(t.claims[selector]))
	for actions := range t.claims[selector] {
		wanted = append(wanted, actions)
	}
	slices.Sort(wanted)
	if len(wanted) > 1 && !strings.HasPrefix(wanted[0], conjunctionPrefix) {
		return wanted[0]
	}
	return strings.Join(wanted, ",")
}

// Len returns the number of flows.
func (t *Table) Len() int { return len(t.claims) }

// Entries returns all flows, sorted.
func (t *Table) Entries() []Entry {
	entries := make([]Entry, 0, len(t.claims))
	for selector := range t.claims {
		entries = append(entries, Entry{selector, t.actions(selector)})
	}
	slices.SortFunc(entries, compareEntries)
	return entries
}

// TakeDiff returns what has changed since it was last called.
func (t *Table) TakeDiff() Diff {
	var diff Diff
	for selector, before := range t.before {
		switch now := t.actions(selector); now {
		case before:
		case "":
			diff.Delete = append(diff.Delete, selector)
		default:
			diff.Add = append(diff.Add, Entry{selector, now})
		}
	}
	t.before = map[Selector]string{}
	slices.SortFunc(diff.Add, compareEntries)
	slices.Sort(diff.Delete)
	return diff
}

func compareEntries(a, b Entry) int { return cmp.Compare(a.Selector, b.Selector) }
