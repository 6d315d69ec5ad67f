//go:build e2e && guest

package neutron

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

func TestKernelVPNWithAStockRouter(t *testing.T) {
	s := newSite(t)
	if !controller.InGuest() {
		s.controller.RunInGuest(t, guestScript)
		return
	}
	// The stock agent starts Python for each command to strongSwan.
	s.Patience, s.Pace = 15*time.Minute, 3*time.Second
	wire := s.Eavesdrop(s.Lab, lab.ExternalNIC)
	ours, theirs := s.addVPNPair("v2")
	group := s.addOpenGroup()
	here, there := s.boot(ours.node, ours.first, group), s.boot(theirs.node, theirs.first, group)
	s.serve(s.Outside, outsideName)
	t.Log("the stock agent builds its router")
	out, back := s.talk(here, there), s.talk(there, here)
	s.awaitVPNStatus(ours, model.VPNActive, model.VPNActive)
	confide := func() error {
		return errors.Join(out.RoundTrip("confidential\n", patience), back.RoundTrip("confidential\n", patience))
	}
	s.Must(confide())
	public := s.follow(outbound(here, netip.MustParseAddr(ours.gateway)))
	s.awaitRouting(ours.node, ours.project, true, public.Exchange)

	t.Log("Shunt takes over from the stock agent")
	before, busy := s.awaitAssociations(theirs), &traffic{site: s}
	busy.repeat(slowly(confide))
	s.swap(theirs.node, stockVPN, shuntVPN)
	s.awaitVPNStatus(theirs, model.VPNActive, model.VPNActive)
	busy.end("exchanges through the tunnel")
	s.Must(labtest.Equal(s.awaitAssociations(theirs), before))

	s.Must(public.RoundTrip("public\n", patience))
	s.Await(func() error { return labtest.Equal(wire.Count([]byte("public")) > 0, true) })
	s.Must(labtest.Equal(wire.Count([]byte("confidential")), 0))
}
