package reconcile

import (
	"log/slog"

	"shunt/agent/set"
)

// Outcome is what the log says of a worker's pass over one object.
type Outcome struct {
	// Noun names the kind of object.
	Noun string
	// Refusal says why the object was left as it is, and Err what has failed.
	Refusal, Err error
	// Removed says that the object has left the node, and Changed that something else was written. Due says that the
	// source had asked for that, and Requested that a request of the server's was behind the pass.
	Removed, Changed, Due, Requested bool
	// Warnings are those of the plan. Known are those of the one before, which are not repeated.
	Warnings, Known []string
}

// Log writes at most one line, and then the new warnings.
func (o Outcome) Log(log *slog.Logger) {
	switch object := "the " + o.Noun; {
	case o.Refusal != nil:
		log.Error("refusing "+object+", and leaving it as it is", "reason", o.Refusal)
	case o.Err != nil:
		log.Error(object+" failed, and will be tried again", "error", o.Err)
	case o.Removed:
		log.Info(object + " is off this node")
	case o.Changed && o.Due:
		log.Info(object + " is updated")
	case o.Changed:
		log.Warn(object + " had been disturbed, and is repaired")
	case o.Requested:
		log.Debug(object + " was up to date already")
	}
	for _, warning := range set.Without(o.Warnings, o.Known) {
		log.Warn(warning)
	}
}
