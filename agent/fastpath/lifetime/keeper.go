package lifetime

import (
	"context"
	"errors"
	"log/slog"
	stdmaps "maps"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/loader"
	"shunt/maps"
)

const (
	roundInterval = time.Second
	// longestPause is how long a connection is silent before its entries are corrected. Of conntrack's 300 s for
	// unacknowledged data, that leaves an agent more than four minutes to be away.
	longestPause = 20 * time.Second
	// looksPerRound keeps a backlog of silent connections from holding up the urgent ones.
	looksPerRound = 1 << 13
)

// Keeper corrects one agent's conntrack entries. It needs nothing of the agent's state, so it works before the
// agent's source has answered. Its methods belong to one goroutine at a time.
type Keeper struct {
	tables  Tables
	pinPath string
	log     *slog.Logger
	began   time.Time

	// streams is nil while no programs are loaded. watches has their connections by index.
	streams *loader.Streams
	watches map[int]*watch
	round   uint32
	failing bool
}

// NewKeeper takes hold of what the programs under pinPath have seen, if there are any. Replacing or removing them
// afterwards loses none of it.
func NewKeeper(tables Tables, pinPath string, log *slog.Logger) *Keeper {
	k := &Keeper{tables: tables, pinPath: pinPath, log: log, began: time.Now()}
	k.report(k.open())
	return k
}

// Run follows the programs, and those that replace them, until ctx ends. It then calls Finish.
func (k *Keeper) Run(ctx context.Context) {
	defer k.Finish()
	for ticks := time.Tick(roundInterval); ; {
		if k.streams != nil && !k.streams.Pinned() {
			k.Finish()
		}
		if k.streams == nil {
			k.report(k.open())
		} else {
			k.report(k.keep(k.streams.Detached()))
		}
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
	}
}

// Finish corrects every entry that may need it, silent or not, and lets go of the programs' table.
func (k *Keeper) Finish() {
	if k.streams == nil {
		return
	}
	k.report(k.keep(true))
	k.streams.Close()
	k.streams, k.watches = nil, nil
}

func (k *Keeper) open() (err error) {
	k.streams, err = loader.OpenStreams(k.pinPath)
	if errors.Is(err, loader.ErrNotLoaded) {
		return nil
	}
	k.watches = map[int]*watch{}
	return err
}

func (k *Keeper) report(err error) {
	if err != nil && !k.failing {
		k.log.Warn("cannot correct conntrack for accelerated connections; idle ones may time out early, and dead ones late", "error", err)
	}
	k.failing = err != nil
}

// A look is the work on one entry in one round.
type look struct {
	entryKey
	index int
	id    uint64
	stray bool
}

// keep makes one round. If it is the last in which the programs see packets, it does not wait for silence.
func (k *Keeper) keep(last bool) error {
	view := k.streams.View()
	due := k.schedule(view, last)
	if len(due) == 0 {
		return nil
	}
	return k.tables.each(
		func(router maps.RouterKey) bool { return due[router] != nil },
		func(router maps.RouterKey) error { return k.correct(view, due[router]) },
	)
}

// schedule returns the looks that are due, by table. Each counts as made, until correct says otherwise.
func (k *Keeper) schedule(view loader.StreamView, last bool) map[maps.RouterKey][]look {
	k.round++
	now, pause, routine := time.Since(k.began), pause(), 0
	due := map[maps.RouterKey][]look{}
	var keys []entryKey
	for index, c := range view.Connections {
		if keys = k.tables.entriesOf(keys[:0], c); len(keys) == 0 {
			continue
		}
		w := k.watches[index]
		if w == nil {
			w = new(watch)
			k.watches[index] = w
		}
		w.update(c, now)
		w.round = k.round
		silent := last || w.silent(now, pause)
		if !w.urgent(c) {
			if w.settled || !silent || routine >= looksPerRound && !last {
				continue
			}
			routine++
		}
		for _, key := range keys {
			due[key.router] = append(due[key.router], look{entryKey: key, index: index, id: c.ID, stray: w.strayUntil > 0})
		}
		w.corrected(c, now, silent)
	}
	stdmaps.DeleteFunc(k.watches, func(_ int, w *watch) bool { return w.round != k.round })
	return due
}

// pause follows the node's timeout, where an operator has shortened that.
func pause() time.Duration {
	timeouts, err := conntrack.ReadTimeouts()
	if err != nil {
		return longestPause
	}
	return min(longestPause, min(timeouts.Unacknowledged, timeouts.Retransmitting)/4)
}

// correct runs in the namespace of the entries.
func (k *Keeper) correct(view loader.StreamView, looks []look) error {
	var table conntrack.Table
	defer table.Close()
	timeouts, err := conntrack.ReadTimeouts()
	for _, look := range looks {
		if err == nil {
			err = look.make(&table, view, timeouts)
		}
		if err != nil {
			delete(k.watches, look.index) // The next round takes the connection for a new one.
		}
	}
	return err
}

func (l look) make(table *conntrack.Table, view loader.StreamView, timeouts conntrack.Timeouts) error {
	entry, found, err := table.Get(l.zone, l.tuple)
	if !found {
		return err
	}
	// The programs see a segment first, so what is read after the entry accounts for all that is in it.
	c, open := view.Connection(l.index)
	if !open || c.ID != l.id {
		return nil
	}
	return table.Update(entry, correction(entry, c, l.stray, timeouts))
}
