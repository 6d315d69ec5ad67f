//go:build e2e && guest

package neutron

import (
	"testing"

	"shunt/agent/model"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestKernelOperatorsView(t *testing.T) {
	s := newSite(t)
	if !controller.InGuest() {
		s.controller.RunInGuest(t, guestScript)
		return
	}
	s.Must(labtest.Equal(s.Datapath, model.KernelDatapath))
	testOperatorsView(s, "[ovs]\novsdb_timeout = 60\n")
}
