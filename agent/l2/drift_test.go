package l2

import (
	"testing"

	"shunt/agent/model"
)

// A hook can take two checks: the kernel is slow to release a link that has lost its pin, and refuses another meanwhile.
func TestDriftIsRepairedWithinTheBound(t *testing.T) {
	if 2*driftInterval > model.MaxRepairInterval {
		t.Errorf("two checks take %s, which leaves too little of %s for the repair", 2*driftInterval, model.RepairBound)
	}
}
