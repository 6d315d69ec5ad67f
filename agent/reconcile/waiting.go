package reconcile

import "slices"

// Unsettled returns, in order, the objects that the source has yet to answer for, and those that are yet to be built.
func (q *Queue[ID, W, E]) Unsettled() (outdated, unbuilt []ID) {
	for e := range q.items {
		if e.Outdated() {
			outdated = append(outdated, e.ID)
		} else if !e.Settled() {
			unbuilt = append(unbuilt, e.ID)
		}
	}
	slices.Sort(outdated)
	slices.Sort(unbuilt)
	return outdated, unbuilt
}
