package hybridfw

import (
	"errors"
	"math"
	"strings"
	"testing"

	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/set"
)

func TestZonesAreInheritedAndRestUntilTheyAreEmpty(t *testing.T) {
	var pool zonePool
	pool.inherit(map[string]model.Zone{"tapkept": 5000, "tapgone": 5001})
	if zone := pool.claim("kept"); zone != 5000 {
		t.Errorf("the port has zone %d instead of its old one", zone)
	}
	pool.releaseUnclaimed()
	given := set.Of[model.Zone]{5000: {}, 5001: {}}
	for range math.MaxUint16 - int(firstZone) - 1 {
		zone, err := pool.allocate()
		if err != nil || zone < firstZone || given.Has(zone) {
			t.Fatalf("got zone %d, %v", zone, err)
		}
		given.Add(zone)
	}
	if _, err := pool.allocate(); !errors.Is(err, errNoZone) {
		t.Errorf("a full pool gives %v", err)
	}
	pool.recycle()
	if zone, err := pool.allocate(); zone != 5001 || err != nil {
		t.Errorf("got zone %d, %v instead of the released one", zone, err)
	}
}

func TestHybridFirewallRefusesPortsThatItCannotName(t *testing.T) {
	e := New(nil)
	admit := func(id model.PortID) error {
		return e.Admit(nil, state.Port{ID: id, Answer: &model.Port{ID: id, PortSecurity: true}})
	}
	if err := errors.Join(admit("web-server-1"), admit("web-server-1")); err != nil {
		t.Fatal(err)
	}
	if err := admit("web-server-2"); err == nil || !strings.Contains(err.Error(), "web-server-1") {
		t.Errorf("a port with the same chain names gives %v", err)
	}
	if admit("a -j DROP") == nil {
		t.Error("a port with spaces in its ID is admitted")
	}
	e.remove("web-server-1")
	if err := admit("web-server-2"); err != nil {
		t.Errorf("after the first port has gone: %v", err)
	}
}

func TestAStatelessPortIsSuspendedWhenAMemberLeaves(t *testing.T) {
	e, spec := New([]model.Family{model.IPv4}), webPort(peersIn)
	spec.Policy.Stateless = true
	e.respecify(e.port(spec.ID), spec)
	e.Reviewed()
	pass := &plan.Pass{State: &state.State{}}
	pass.State.AddressSets = spec.Sets
	pass.Changed.AddressSets.Add(peersSetID)
	narrowed := 0
	count := func(*plannedPort) { narrowed++ }
	sets := e.compileSets(pass, nil, count)
	spec.Sets[peersSetID] = spec.Sets[peersSetID][:1]
	if e.compileSets(pass, sets, count); narrowed != 1 {
		t.Errorf("the port was suspended %d times", narrowed)
	}
}
