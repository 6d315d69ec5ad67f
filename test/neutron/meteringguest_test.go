//go:build e2e && guest && soak

package neutron

import (
	"testing"

	"shunt/agent/model"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestKernelMetering(t *testing.T) {
	s := newSite(t)
	if !controller.InGuest() {
		s.controller.RunInGuest(t, guestScript)
		return
	}
	s.Must(labtest.Equal(s.Datapath, model.KernelDatapath))
	testMetering(s)
}
