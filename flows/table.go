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
	// units has each unit's entries, sorted.
	units map[Unit][]Entry
	// claims has what the units want of each flow, sorted by actions. Nearly every flow has one claim.
	claims map[Selector][]claim
	// before has the actions at the last TakeDiff of each flow that was touched since; empty if it did not exist.
	before map[Selector]string
}

// claim counts the units that want a flow to have a list of actions.
type claim struct {
	actions string
	units   int
}

// Set replaces a unit's flows, and reports whether the unit got any that it lacked, and lost any that it had. A flow
// whose actions change does both.
func (t *Table) Set(unit Unit, flows []Flow) (added, withdrew bool) {
	if t.units == nil {
		t.units, t.claims, t.before = map[Unit][]Entry{}, map[Selector][]claim{}, map[Selector]string{}
	}
	old, entries := t.units[unit], make([]Entry, len(flows))
	for i, f := range flows {
		entries[i] = Entry{f.selector(), joinActions(f.actions)}
	}
	slices.SortFunc(entries, compareEntries)
	entries = slices.Compact(entries)
	for _, entry := range old {
		if _, kept := slices.BinarySearchFunc(entries, entry, compareEntries); !kept {
			t.claim(entry, -1)
			withdrew = true
		}
	}
	for i, entry := range entries {
		if at, had := slices.BinarySearchFunc(old, entry, compareEntries); had {
			entries[i] = old[at] // Its strings are those that claims holds.
		} else {
			t.claim(entry, +1)
			added = true
		}
	}
	t.units[unit] = entries
	if len(entries) == 0 {
		delete(t.units, unit)
	}
	return added, withdrew
}

func (t *Table) claim(entry Entry, delta int) {
	if _, touched := t.before[entry.Selector]; !touched {
		t.before[entry.Selector] = t.actions(entry.Selector)
	}
	claims := t.claims[entry.Selector]
	i, found := slices.BinarySearchFunc(claims, entry.Actions, func(c claim, actions string) int { return cmp.Compare(c.actions, actions) })
	if !found {
		claims = slices.Insert(claims, i, claim{actions: entry.Actions})
	}
	if claims[i].units += delta; claims[i].units == 0 {
		claims = slices.Delete(claims, i, i+1)
	}
	t.claims[entry.Selector] = claims
	if len(claims) == 0 {
		delete(t.claims, entry.Selector)
	}
}

// actions settles the claims on one flow. Conjunctions add up. Other claims conflict only when two ports share an
// address, and then the first in sort order wins.
func (t *Table) actions(selector Selector) string {
	claims := t.claims[selector]
	switch {
	case len(claims) == 0:
		return ""
	case len(claims) == 1 || !strings.HasPrefix(claims[0].actions, conjunctionPrefix):
		return claims[0].actions
	}
	wanted := make([]string, len(claims))
	for i, c := range claims {
		wanted[i] = c.actions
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

func compareEntries(a, b Entry) int {
	if order := strings.Compare(string(a.Selector), string(b.Selector)); order != 0 {
		return order
	}
	return strings.Compare(a.Actions, b.Actions)
}
