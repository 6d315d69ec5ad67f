package rpc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// Push is the server's word that objects have changed.
type Push struct {
	Objects []Object `json:"resource_list"`
	Event   string   `json:"event_type"`
}

// Deleted reports whether the objects are gone.
func (p Push) Deleted() bool { return p.Event == "deleted" }

// Check refuses an unknown event, which might mean a deletion as well as an update.
func (p Push) Check() error {
	switch {
	case !slices.Contains([]string{"created", "updated", "deleted"}, p.Event):
		return fmt.Errorf("unknown event_type %.32q", p.Event)
	case p.Objects == nil:
		return errors.New("resource_list is missing")
	}
	return nil
}

// PushEndpoints listens for every known version of a resource, so one change may be received more than once.
func PushEndpoints[P any](resource Resource, host string, receive func(context.Context, P) error) []oslo.Endpoint {
	endpoint := func(version, server string) oslo.Endpoint {
		return oslo.Endpoint{
			Topic: "neutron-vo-" + string(resource) + "-" + version, Server: server, Version: "1.1",
			Methods: map[string]oslo.Method{"push": oslo.Handle(receive)},
		}
	}
	endpoints := []oslo.Endpoint{endpoint(ZedVersions[resource], host)}
	for _, version := range laterVersions[resource] {
		endpoints = append(endpoints, endpoint(version, ""))
	}
	return endpoints
}

// RequestID returns the API request behind the message that is being handled.
func RequestID(ctx context.Context) model.RequestID { return model.RequestID(oslo.RequestID(ctx)) }

// Ignore serves a method by doing nothing.
var Ignore = oslo.Handle(func(context.Context, struct{}) error { return nil })
