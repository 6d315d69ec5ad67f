package model

import (
	"cmp"
	"strings"
)

// Verdict says whether the fast path may serve a port or a router. The zero Verdict says that it may not, so a
// feature that gives no answer keeps its traffic on the slow path.
type Verdict struct {
	granted bool
	reason  string
}

// Accelerate is the verdict of a feature that the fast path reproduces, or that does not touch the traffic.
func Accelerate() Verdict { return Verdict{granted: true} }

// AccelerateExcept grants like Accelerate, and names a part of the traffic that the programs leave to the slow path.
func AccelerateExcept(limit string) Verdict { return Verdict{granted: true, reason: limit} }

// StaySlow refuses. Status shows the reason after the name of the port or router: "it has a rate limit".
func StaySlow(reason string) Verdict { return Verdict{reason: reason} }

// Granted reports whether the fast path may serve the port or router.
func (v Verdict) Granted() bool { return v.granted }

// Reason says why the verdict refuses, or else which traffic stays slow all the same. It is empty only for a grant
// without limits.
func (v Verdict) Reason() string {
	if v.granted {
		return v.reason
	}
	return cmp.Or(v.reason, "one of its features has not said that it may be accelerated")
}

// Unanimous returns the first refusal among verdicts, or else a grant with the limits of all. No verdicts are a refusal.
func Unanimous(verdicts ...Verdict) Verdict {
	var limits []string
	for _, v := range verdicts {
		if !v.granted {
			return v
		}
		if v.reason != "" {
			limits = append(limits, v.reason)
		}
	}
	return Verdict{granted: len(verdicts) > 0, reason: strings.Join(limits, "; ")}
}
