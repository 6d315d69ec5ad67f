package fastpath

import "testing"

func TestANewPortWaitsForABarrierThatBeganAfterItsFlows(t *testing.T) {
	var a arrivals
	a.advance(Barriers{Finished: 0, Horizon: 2}) // One barrier is running, and the port's flows were written since.
	a.add("new")
	if settled := a.advance(Barriers{Finished: 1, Horizon: 2}); len(settled) > 0 || !a.has("new") {
		t.Fatal("a barrier that began before the port's flows were written has let it through")
	}
	if settled := a.advance(Barriers{Finished: 2, Horizon: 2}); len(settled) != 1 || a.has("new") {
		t.Fatal("the port is not accelerated after its barrier")
	}
	a.add("new")
	if a.has("new") {
		t.Fatal("the port waits although no barrier will come")
	}
}
