package l3

import (
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

// stateSource notes the HA states that it is told of.
type stateSource struct {
	memorySource
	states []model.HAState
}

func (s *stateSource) SetHAState(_ model.RouterID, state model.HAState) {
	s.states = append(s.states, state)
}

func TestAPromotionIsReportedOnlyIfItLasts(t *testing.T) {
	const none, primary, backup = model.HANone, model.HAPrimary, model.HABackup
	for name, test := range map[string]struct{ turns, atOnce, later []model.HAState }{
		"found primary at start": {[]model.HAState{primary}, []model.HAState{primary}, nil},
		"promoted":               {[]model.HAState{backup, primary}, []model.HAState{backup}, []model.HAState{primary}},
		"promoted for a moment":  {[]model.HAState{backup, primary, backup}, []model.HAState{backup}, nil},
		"demoted, then removed":  {[]model.HAState{primary, backup, none}, []model.HAState{primary, backup, none}, nil},
	} {
		source, now := &stateSource{}, time.Now()
		a := &Agent{source: source, queue: newQueue()}
		confirmed := now.Add(2 * time.Second)
		for _, state := range test.turns {
			a.queue.Entry("r").setHAState(state, confirmed)
			a.reportHAStates(now)
		}
		if wakes := a.queue.nextRetry(now).Equal(confirmed); !slices.Equal(source.states, test.atOnce) || wakes != (test.later != nil) {
			t.Errorf("%s: reported %q at once, want %q; the loop wakes for more: %t", name, source.states, test.atOnce, wakes)
		}
		source.states = nil
		if a.reportHAStates(confirmed); !slices.Equal(source.states, test.later) {
			t.Errorf("%s: reported %q later, want %q", name, source.states, test.later)
		}
	}
}
