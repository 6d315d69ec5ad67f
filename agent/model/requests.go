package model

import (
	"log/slog"
	"slices"
	"strings"
)

// RequestID is the id that neutron-server gave the API request behind a change. It serves only the log.
type RequestID string

// Requests lists the requests behind a change, oldest first. Changes that come close together are applied as one.
type Requests []RequestID

// maxRequests bounds what piles up while a change cannot be applied.
const maxRequests = 256

// Add appends the ids that are new and not empty. Beyond a limit, it forgets the oldest.
func (r *Requests) Add(ids ...RequestID) {
	for _, id := range ids {
		if id != "" && !slices.Contains(*r, id) {
			*r = append(*r, id)
		}
	}
	*r = (*r)[max(0, len(*r)-maxRequests):]
}

// Attr returns the ids for a log record. Without any it is the empty attribute, which the log leaves out.
func (r Requests) Attr() slog.Attr {
	if len(r) == 0 {
		return slog.Attr{}
	}
	texts := make([]string, len(r))
	for i, id := range r {
		texts[i] = string(id)
	}
	return slog.String("request_id", strings.Join(texts, ","))
}
