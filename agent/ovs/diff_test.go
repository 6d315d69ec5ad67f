package ovs

import (
	"slices"
	"testing"

	"shunt/agent/ovs/vswitch"
)

// An in-band controller would have hidden flows that pass packets around the agent's.
func TestAControllerIsOutOfBandFromItsStart(t *testing.T) {
	var txn Txn
	txn.ensureBridge(vswitch.Bridge{}, vswitch.BridgeSpec{Name: "br-int", Controller: "tcp:127.0.0.1:6633"})
	i := slices.IndexFunc(txn.operations, func(op operation) bool { return op.Table == "Controller" })
	if i < 0 || txn.operations[i].Op != "insert" || txn.operations[i].Row["connection_mode"] != "out-of-band" {
		t.Errorf("the operations are %+v", txn.operations)
	}
}
