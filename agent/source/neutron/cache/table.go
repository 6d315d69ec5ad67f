package cache

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"shunt/agent/source/neutron/rpc"
)

// Table holds the objects of one resource. A value is never changed in place, so a new pointer means a new state.
type Table[T any] struct {
	descriptor[T]
	cache   *Cache
	entries map[string]*entry[T]
	// listed indexes the values by the queries of listedBy.
	listed map[Query]map[string]*T
}

type anyTable interface {
	read(rpc.Object) reading
	readPush(rpc.Push) (News, error)
	queries(id string) []Query
	delete(id string)
	prune(q Query, returned map[string]bool, asOf Moment)
	sweep(cutoff time.Time, needed func(Query) bool)
}

type entry[T any] struct {
	// value is nil for an object that is gone or unreadable.
	value    *T
	revision int64
	deleted  bool
	asOf     Moment
	heard    time.Time
}

// A reading is an object that has been decoded, and is yet to be stored.
type reading struct {
	// ids has that of the object, and those of its parts.
	ids   []string
	store func(asOf Moment)
	// usable is false for an object of which nothing can be used, and err says what had to be left out.
	usable bool
	err    error
}

func newTable[T any](c *Cache, d descriptor[T]) *Table[T] {
	t := &Table[T]{descriptor: d, cache: c, entries: map[string]*entry[T]{}, listed: map[Query]map[string]*T{}}
	c.tables[d.resource] = t
	return t
}

// Get returns nil for an object that is unknown, gone or unreadable.
func (t *Table[T]) Get(id string) *T {
	if e := t.entries[id]; e != nil {
		return e.value
	}
	return nil
}

// Revision returns zero for an object that is unknown.
func (t *Table[T]) Revision(id string) int64 { return cmp.Or(t.entries[id], new(entry[T])).revision }

// In returns the objects that q lists, by their ids. The caller must not change the map.
func (t *Table[T]) In(q Query) map[string]*T { return t.listed[q] }

func (t *Table[T]) read(o rpc.Object) reading {
	value, err := t.decode(o)
	if err != nil {
		err = fmt.Errorf("%s %s: %w", t.resource, o.ID, err)
	}
	id, revision := o.ID, o.Revision
	r := reading{[]string{id}, func(asOf Moment) { t.put(id, revision, value, asOf) }, value != nil, err}
	for _, part := range t.partsOf(value) {
		r.ids = append(r.ids, part.ids...)
	}
	return r
}

func (t *Table[T]) partsOf(value *T) []reading {
	if value == nil || t.parts == nil {
		return nil
	}
	return t.parts(value)
}

func (t *Table[T]) readPush(p rpc.Push) (n News, err error) {
	n.table = t
	for _, o := range p.Objects {
		if t.pullOnly {
			n.doubted = append(n.doubted, o.ID)
		} else if p.Deleted() {
			n.deleted = append(n.deleted, o.ID)
		} else if r := t.read(o); r.usable {
			n.updated, err = append(n.updated, r), cmp.Or(err, r.err)
		} else {
			n.doubted, err = append(n.doubted, o.ID), cmp.Or(err, r.err)
		}
	}
	return n, err
}

// put ignores an older state. Not every change raises the revision, so the later moment breaks a tie.
func (t *Table[T]) put(id string, revision int64, value *T, asOf Moment) {
	if e := t.entries[id]; e != nil && (e.deleted || e.revision > revision || e.revision == revision && e.asOf > asOf) {
		return
	}
	if former := t.Get(id); former != nil && value != nil && t.complete != nil {
		value = t.complete(former, value)
	}
	e := t.set(id, value)
	e.revision, e.asOf = revision, max(asOf, e.asOf)
	for _, part := range t.partsOf(value) {
		part.store(asOf)
	}
	if value != nil && t.orphaned != nil && t.orphaned(value) {
		t.delete(id)
	}
}

// delete is final: Neutron does not use an id again, so whatever else is heard of it is late.
func (t *Table[T]) delete(id string) {
	t.set(id, nil).deleted = true
	if t.deleted != nil {
		t.deleted(id)
	}
}

// prune takes out of q what a pull of it did not return, unless that has been heard of since.
func (t *Table[T]) prune(q Query, returned map[string]bool, asOf Moment) {
	if e := t.entries[q.ID]; q.Kind == t.byID && e != nil && !returned[q.ID] && e.asOf < asOf {
		t.set(q.ID, nil)
	}
	for id, value := range t.listed[q] {
		switch {
		case returned[id] || t.entries[id].asOf >= asOf:
		case t.unlisted != nil:
			t.set(id, t.unlisted(value, q))
		default:
			t.set(id, nil)
		}
	}
}

// queries returns those whose answers have the object.
func (t *Table[T]) queries(id string) (queries []Query) {
	if value := t.Get(id); value != nil && t.listedBy != nil {
		queries = t.listedBy(value)
	}
	if t.byID != nil {
		queries = append(queries, t.byID.For(id))
	}
	return queries
}

func (t *Table[T]) set(id string, value *T) *entry[T] {
	e := t.entries[id]
	if e == nil {
		e = new(entry[T])
		t.entries[id] = e
	}
	for _, q := range t.queries(id) {
		t.cache.Touched[q] = true
		delete(t.listed[q], id)
	}
	e.value, e.heard = value, time.Now()
	for _, q := range t.queries(id) {
		t.cache.Touched[q] = true
		if q.Kind == t.byID {
			continue
		}
		if t.listed[q] == nil {
			t.listed[q] = map[string]*T{}
		}
		t.listed[q][id] = value
	}
	return e
}

func (t *Table[T]) sweep(cutoff time.Time, needed func(Query) bool) {
	for id, e := range t.entries {
		if !e.heard.After(cutoff) && (e.value == nil || !slices.ContainsFunc(t.queries(id), needed)) {
			t.set(id, nil)
			delete(t.entries, id)
		}
	}
	maps.DeleteFunc(t.listed, func(_ Query, values map[string]*T) bool { return len(values) == 0 })
}
