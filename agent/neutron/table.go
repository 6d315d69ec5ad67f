package neutron

import "time"

// moment orders what the cache hears. A pull's result holds for the moment when it was asked for, not when it came.
type moment uint64

// table holds the newest known state of the objects of one type, however pushes and pulls are ordered.
type table[T any] struct {
	entries map[string]*entry[T]
	// groupsOf names what a value is indexed under: its security groups, or its parent port. It may be nil.
	groupsOf func(*T) []string
	byGroup  map[string]map[string]*T
	// changed is told of each value that comes or goes.
	changed func(id string, value *T)
}

type entry[T any] struct {
	// value is nil for an object that is gone or unreadable.
	value    *T
	revision int64
	deleted  bool
	asOf     moment
	heard    time.Time
}

func newTable[T any](groupsOf func(*T) []string, changed func(string, *T)) *table[T] {
	return &table[T]{
		entries: map[string]*entry[T]{}, byGroup: map[string]map[string]*T{},
		groupsOf: groupsOf, changed: changed,
	}
}

func (t *table[T]) get(id string) *T {
	if e := t.entries[id]; e != nil {
		return e.value
	}
	return nil
}

// put reports false if it knows better. Not every change raises the revision, so the later moment breaks a tie.
func (t *table[T]) put(o object, value *T, asOf moment) bool {
	if e := t.entries[o.id]; e != nil {
		if e.deleted || e.revision > o.revision || e.revision == o.revision && e.asOf > asOf {
			return false
		}
		asOf = max(asOf, e.asOf)
	}
	e := t.set(o.id, value)
	e.revision, e.asOf = o.revision, asOf
	return true
}

// delete is final: Neutron does not use an id again, so whatever else is heard of it is late.
func (t *table[T]) delete(id string) { t.set(id, nil).deleted = true }

func (t *table[T]) deleted(id string) bool { return t.entries[id] != nil && t.entries[id].deleted }

// correct replaces the value of an object that a pull did not return, unless it has been heard of since.
func (t *table[T]) correct(id string, value *T, asOf moment) {
	if e := t.entries[id]; e != nil && e.asOf < asOf {
		t.set(id, value)
	}
}

// prune corrects away the values under group that a pull of the whole group did not return.
func (t *table[T]) prune(group string, returned map[string]bool, asOf moment) {
	for id := range t.byGroup[group] {
		if !returned[id] {
			t.correct(id, nil, asOf)
		}
	}
}

func (t *table[T]) set(id string, value *T) *entry[T] {
	e := t.entries[id]
	if e == nil {
		e = new(entry[T])
		t.entries[id] = e
	}
	if e.value != nil {
		t.changed(id, e.value)
		t.unindex(id, e.value)
	}
	e.value, e.heard = value, time.Now()
	if value != nil {
		t.changed(id, value)
		t.index(id, value)
	}
	return e
}

func (t *table[T]) index(id string, value *T) {
	if t.groupsOf == nil {
		return
	}
	for _, group := range t.groupsOf(value) {
		if t.byGroup[group] == nil {
			t.byGroup[group] = map[string]*T{}
		}
		t.byGroup[group][id] = value
	}
}

func (t *table[T]) unindex(id string, value *T) {
	if t.groupsOf == nil {
		return
	}
	for _, group := range t.groupsOf(value) {
		delete(t.byGroup[group], id)
		if len(t.byGroup[group]) == 0 {
			delete(t.byGroup, group)
		}
	}
}

// sweep forgets what has not been heard of since cutoff, unless it is needed.
func (t *table[T]) sweep(cutoff time.Time, needed func(id string, value *T) bool) {
	for id, e := range t.entries {
		if e.heard.After(cutoff) || e.value != nil && needed(id, e.value) {
			continue
		}
		if e.value != nil {
			t.unindex(id, e.value)
		}
		delete(t.entries, id)
	}
}
