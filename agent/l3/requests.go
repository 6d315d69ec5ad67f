package l3

import (
	"slices"

	"shunt/agent/model"
)

// heardRequest is a request of Neutron's that has changed a router. Data asked for after its tick has the change.
type heardRequest struct {
	id model.RequestID
	at tick
}

// maxHeard bounds what piles up for a router that keeps failing.
const maxHeard = 256

func (e *entry) hearRequest(id model.RequestID, at tick) {
	if id != "" {
		e.requests = append(e.requests[max(0, len(e.requests)+1-maxHeard):], heardRequest{id, at})
	}
}

// requestsUpTo returns the requests whose changes are in data as old as asOf.
func (e *entry) requestsUpTo(asOf tick) (ids model.Requests) {
	for _, request := range e.requests {
		if request.at <= asOf {
			ids.Add(request.id)
		}
	}
	return ids
}

func (e *entry) forgetRequestsUpTo(asOf tick) {
	e.requests = slices.DeleteFunc(e.requests, func(request heardRequest) bool { return request.at <= asOf })
}
