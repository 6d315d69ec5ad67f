package model

// Change is one thing that an agent would write to the node. Its JSON names are a public interface.
type Change struct {
	// Place is a bridge or a namespace.
	Place  string `json:"place"`
	Action Action `json:"action"`
	// Kind is a noun such as "flow", "port" or "rule".
	Kind string `json:"kind"`
	// Text describes the thing, in the syntax of the tool that shows it if there is one.
	Text string `json:"text"`
}

// Action says what becomes of a thing.
type Action string

// The actions.
const (
	Add    Action = "add"
	Remove Action = "remove"
	Alter  Action = "alter"
)
