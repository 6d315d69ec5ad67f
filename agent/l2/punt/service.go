// Package punt is the way by which packets reach the L2 agent, and its answers the ports.
//
// An extension that wants packets is a Service. Its flows lead them to the tables of its flows.Punt. A Channel adds the
// flows from there to the agent and a meter for each port, so that one guest's flood is dropped in the datapath and
// takes nothing from the others.
package punt

import (
	"context"
	"errors"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// Service is an extension that gets packets.
type Service interface {
	Spec() Spec
	// Serves reports whether a port's packets are wanted. The punt's tables drop those of any other.
	Serves(*model.Port) bool
	// Answer returns the frames that go back to the port, if any. It is called in a goroutine of its own for each frame.
	Answer(ctx context.Context, port *model.Port, frame []byte) ([][]byte, error)
}

// Spec describes a Service.
type Spec struct {
	// Name is that of the extension.
	Name string
	Punt flows.Punt
	// Limit is for each port, in packets.
	Limit vswitch.Meter
}

// ErrMalformed matches the error of Service.Answer for a frame that it cannot read.
var ErrMalformed = errors.New("malformed packet")
