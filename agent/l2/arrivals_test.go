package l2

import (
	"log/slog"
	"testing"
)

func TestANewPortWaitsForABarrierThatBeganAfterItsFlows(t *testing.T) {
	a := New(Options{Log: slog.New(slog.DiscardHandler)}, nil)
	newcomer := &port{id: "new"}
	a.ports[newcomer.id] = newcomer
	endBarrier := func() {
		a.finishRevocation(nil)
		a.settleArrivals()
	}

	a.revocations.flowsChanged()
	a.revocations.begin()
	a.revocations.flowsChanged()
	a.arrive(newcomer.id)
	if endBarrier(); !a.arriving(newcomer.id) {
		t.Fatal("a barrier that began before the port's flows were written has let it through")
	}
	a.revocations.begin()
	if endBarrier(); a.arriving(newcomer.id) || !a.fast.dirtyPorts.has(newcomer) {
		t.Fatal("the port is not accelerated after its barrier")
	}
	if a.arrive(newcomer.id); a.arriving(newcomer.id) {
		t.Fatal("the port waits although no barrier will come")
	}
}
