package admin

import (
	"fmt"
	"strings"
)

// Await adds something that the agent waits for, if it does. It is worded to follow "waiting for".
func (s *Sync) Await(waiting bool, what string) {
	if waiting {
		s.WaitingFor = append(s.WaitingFor, what)
	}
}

// AwaitEach is Await for some objects, of which it names the first few. format has one verb for them.
func AwaitEach[ID ~string](s *Sync, format string, ids []ID, label func(ID) string) {
	const few = 3
	var labels []string
	for _, id := range ids[:min(len(ids), few)] {
		labels = append(labels, label(id))
	}
	list := strings.Join(labels, ", ")
	if len(ids) > few {
		list += fmt.Sprintf(" and %d more", len(ids)-few)
	}
	s.Await(len(ids) > 0, fmt.Sprintf(format, list))
}
