package reconcile

import (
	"slices"

	"shunt/agent/model"
)

// heardRequest is a request of Neutron's that has changed an object. Data asked for after its tick has the change.
type heardRequest struct {
	id model.RequestID
	at Tick
}

// maxHeard bounds what piles up for an object that keeps failing.
const maxHeard = 256

func (e *Item[ID, W]) hearRequest(id model.RequestID, at Tick) {
	if id != "" {
		e.requests = append(e.requests[max(0, len(e.requests)+1-maxHeard):], heardRequest{id, at})
	}
}

// RequestsUpTo returns the requests whose changes are in data as old as asOf.
func (e *Item[ID, W]) RequestsUpTo(asOf Tick) (ids model.Requests) {
	for _, request := range e.requests {
		if request.at <= asOf {
			ids.Add(request.id)
		}
	}
	return ids
}

// ForgetRequestsUpTo drops those that RequestsUpTo returns.
func (e *Item[ID, W]) ForgetRequestsUpTo(asOf Tick) {
	e.requests = slices.DeleteFunc(e.requests, func(request heardRequest) bool { return request.at <= asOf })
}
