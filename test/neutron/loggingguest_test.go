//go:build e2e && guest

package neutron

import (
	"testing"

	"shunt/agent/model"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestKernelSecurityGroupLog(t *testing.T) {
	s := newSite(t)
	if !controller.InGuest() {
		s.controller.RunInGuest(t, guestScript)
		return
	}
	s.Must(labtest.Equal(s.Datapath, model.KernelDatapath))
	s.newAudit(shuntL2).withAndWithoutAcceleration()
}
