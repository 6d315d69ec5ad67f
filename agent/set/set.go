// Package set has sets and indexes whose zero values are empty and ready for use.
package set

import (
	"cmp"
	"maps"
	"slices"
)

// Of is a set.
type Of[T comparable] map[T]struct{}

// Add adds the values.
func (s *Of[T]) Add(values ...T) {
	for _, v := range values {
		if *s == nil {
			*s = Of[T]{}
		}
		(*s)[v] = struct{}{}
	}
}

// AddAll adds the elements of other.
func (s *Of[T]) AddAll(other Of[T]) {
	for v := range other {
		s.Add(v)
	}
}

// Put adds or removes v.
func (s *Of[T]) Put(v T, present bool) {
	if present {
		s.Add(v)
	} else {
		delete(*s, v)
	}
}

// Has reports whether v is in the set.
func (s Of[T]) Has(v T) bool {
	_, ok := s[v]
	return ok
}

// Sorted returns the keys of a set or a map in order.
func Sorted[M ~map[K]V, K cmp.Ordered, V any](m M) []K { return slices.Sorted(maps.Keys(m)) }

// Without returns the items that others lacks, in their order, and in time proportional to the two lengths.
func Without[T comparable](items, others []T) []T {
	present := make(Of[T], len(others))
	present.Add(others...)
	return slices.DeleteFunc(slices.Clone(items), present.Has)
}

// Index leads from a key to the things that use it. It holds no key that nothing uses.
type Index[K, V comparable] map[K]Of[V]

// Add notes that user uses the keys.
func (x *Index[K, V]) Add(user V, keys ...K) {
	if *x == nil {
		*x = Index[K, V]{}
	}
	for _, key := range keys {
		users := (*x)[key]
		users.Add(user)
		(*x)[key] = users
	}
}

// Remove undoes Add.
func (x Index[K, V]) Remove(user V, keys ...K) {
	for _, key := range keys {
		delete(x[key], user)
		if len(x[key]) == 0 {
			delete(x, key)
		}
	}
}

// Store stores value under key in a map, or deletes the key.
func Store[M ~map[K]V, K comparable, V any](m M, key K, value V, present bool) {
	if present {
		m[key] = value
	} else {
		delete(m, key)
	}
}
