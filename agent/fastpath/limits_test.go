package fastpath

import (
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// Each port has a bucket of its own, so a trunk's ports would each get the whole rate.
func TestATrunkWithAPolicerOnItsTapStaysSlow(t *testing.T) {
	n, tap := node{tcx: true}, vswitch.Interface{Name: "tap1", PolicingRate: 1000}
	if reason := n.limitReason(Port{Port: &model.Port{}, Device: tap}, model.KernelDatapath); reason != "" {
		t.Errorf("a plain port stays slow: %s", reason)
	}
	trunked := Port{Port: &model.Port{}, Trunk: vswitch.Entrance{Interface: tap}}
	if reason := n.limitReason(trunked, model.KernelDatapath); !strings.Contains(reason, "rate limit") {
		t.Errorf("a trunk's port has the reason %q", reason)
	}
}
