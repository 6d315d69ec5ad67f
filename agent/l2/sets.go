package l2

// set is a set whose zero value is empty and ready for use.
type set[T comparable] map[T]struct{}

func (s *set[T]) add(v T) {
	if *s == nil {
		*s = set[T]{}
	}
	(*s)[v] = struct{}{}
}

func (s *set[T]) addAll(other set[T]) {
	for v := range other {
		s.add(v)
	}
}

// put adds or removes v.
func (s *set[T]) put(v T, present bool) {
	if present {
		s.add(v)
	} else {
		delete(*s, v)
	}
}

func (s set[T]) has(v T) bool {
	_, ok := s[v]
	return ok
}

// index leads from a key to the things that use it. It holds no key that nothing uses.
type index[K, V comparable] map[K]set[V]

func (x *index[K, V]) add(user V, keys ...K) {
	if *x == nil {
		*x = index[K, V]{}
	}
	for _, key := range keys {
		users := (*x)[key]
		users.add(user)
		(*x)[key] = users
	}
}

func (x index[K, V]) remove(user V, keys ...K) {
	for _, key := range keys {
		delete(x[key], user)
		if len(x[key]) == 0 {
			delete(x, key)
		}
	}
}

// put stores value under key, or deletes the key.
func put[K comparable, V any](m map[K]V, key K, value V, present bool) {
	if present {
		m[key] = value
	} else {
		delete(m, key)
	}
}
