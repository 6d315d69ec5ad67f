//go:build e2e && soak

package traffic_test

import (
	"testing"

	"shunt/agent/model"
	"shunt/lab"
)

func TestSoakHybridRevocationUnderLoad(t *testing.T) {
	newStressCloud(t, lab.Options{Firewall: model.HybridFirewall}).revocationsUnderLoad(floodFromRed)
}
