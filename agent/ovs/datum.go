package ovs

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
)

// This file has the notation for values of RFC 7047, section 5.1.

// uuid names a row.
type uuid string

func (u uuid) MarshalJSON() ([]byte, error) { return json.Marshal([2]string{"uuid", string(u)}) }

func (u *uuid) UnmarshalJSON(data []byte) error {
	var pair [2]string
	if err := json.Unmarshal(data, &pair); err != nil || pair[0] != "uuid" {
		return fmt.Errorf("%.40s is not a UUID", data)
	}
	*u = uuid(pair[1])
	return nil
}

// namedUUID refers to a row that the same transaction inserts.
type namedUUID string

func (n namedUUID) MarshalJSON() ([]byte, error) {
	return json.Marshal([2]string{"named-uuid", string(n)})
}

// set is a column with any number of values. Optional columns are sets of at most one.
type set[T any] []T

func (s set[T]) MarshalJSON() ([]byte, error) {
	return json.Marshal([2]any{"set", append([]T{}, s...)})
}

func (s *set[T]) UnmarshalJSON(data []byte) error {
	if values, ok := untag(data, "set"); ok {
		return json.Unmarshal(values, (*[]T)(s))
	}
	*s = make(set[T], 1)
	return json.Unmarshal(data, &(*s)[0])
}

// value returns an optional column's value, or zero.
func (s set[T]) value() (v T) {
	if len(s) > 0 {
		v = s[0]
	}
	return v
}

// dict is a column that maps strings to strings.
type dict map[string]string

func (d dict) MarshalJSON() ([]byte, error) {
	pairs := make([][2]string, 0, len(d))
	for _, key := range slices.Sorted(maps.Keys(d)) {
		pairs = append(pairs, [2]string{key, d[key]})
	}
	return json.Marshal([2]any{"map", pairs})
}

func (d *dict) UnmarshalJSON(data []byte) error {
	values, ok := untag(data, "map")
	var pairs [][2]string
	if !ok || json.Unmarshal(values, &pairs) != nil {
		return fmt.Errorf("%.40s is not a map of strings", data)
	}
	*d = make(dict, len(pairs))
	for _, pair := range pairs {
		(*d)[pair[0]] = pair[1]
	}
	return nil
}

// queueMap is the column that gives a QoS row's queues by their numbers. It is only ever decoded.
type queueMap map[uint32]uuid

func (q *queueMap) UnmarshalJSON(data []byte) error {
	values, ok := untag(data, "map")
	var pairs [][2]json.RawMessage
	ok = ok && json.Unmarshal(values, &pairs) == nil
	*q = make(queueMap, len(pairs))
	for _, pair := range pairs {
		var number uint32
		var queue uuid
		ok = ok && json.Unmarshal(pair[0], &number) == nil && json.Unmarshal(pair[1], &queue) == nil
		(*q)[number] = queue
	}
	if !ok {
		return fmt.Errorf("%.40s is not a map of queues", data)
	}
	return nil
}

// untag returns the second element of data if data is a pair that begins with tag.
func untag(data []byte, tag string) (json.RawMessage, bool) {
	var pair []json.RawMessage
	if json.Unmarshal(data, &pair) != nil || len(pair) != 2 || string(pair[0]) != `"`+tag+`"` {
		return nil, false
	}
	return pair[1], true
}
