package metering

import (
	"errors"
	"maps"
	"slices"
	"time"

	"shunt/agent/metering/ledger"
	"shunt/agent/model"
	"shunt/loader"
)

// followFastPath opens the fast path's counters when they appear, or have been replaced. It reports whether it has.
func (a *Agent) followFastPath() (opened bool) {
	counts, err := loader.OpenMeterCounts(a.config.PinPath)
	if errors.Is(err, loader.ErrNotLoaded) {
		a.fastErr = nil
		return false
	} else if err != nil {
		a.fastErr = err
		return false
	}
	if a.fast != nil && a.fast.ID == counts.ID {
		counts.Close()
		return false
	}
	if a.ledger.FastMap != counts.ID {
		for id, counter := range a.ledger.Counters {
			a.readFast(id, counter, time.Now())
			counter.Fast.Reading = model.Traffic{}
		}
	}
	a.closeFastPath()
	a.fast, a.fastErr, a.ledger.FastMap = counts, nil, counts.ID
	return true
}

func (a *Agent) closeFastPath() {
	if a.fast != nil {
		a.fast.Close()
	}
}

func (a *Agent) readFast(id model.CounterID, counter *ledger.Counter, now time.Time) {
	if a.fast == nil {
		return
	}
	if reading, err := a.fast.Read(id); err != nil {
		a.fastErr = err
	} else {
		a.enter(counter, counter.Fast.Read(reading), now)
	}
}

// keepFast gives the fast path the ledger's counters. The L3 agent accelerates no router whose counters are missing.
func (a *Agent) keepFast() {
	if a.fast != nil {
		a.fastErr = a.fast.Keep(slices.Collect(maps.Keys(a.ledger.Counters)))
	}
}
