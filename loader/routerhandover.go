package loader

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// errInRouters says that only the hand-over in routers' namespaces has failed. That takes CAP_SYS_ADMIN.
var errInRouters = errors.New("hand the open connections over to their routers")

// InRouters runs work in the namespace of every router that is wanted. One that has just gone is left out.
func InRouters(wanted func(maps.RouterKey) bool, work func(maps.RouterKey) error) error {
	names, err := netns.List()
	errs := []error{err}
	for _, name := range names {
		id, isRouter := model.RouterIn(name)
		if key := maps.KeyOfRouter(id); isRouter && wanted(key) {
			errs = append(errs, InRouter(id, func() error { return work(key) }))
		}
	}
	return errors.Join(errs...)
}

// InRouter runs work in a router's namespace, unless the router has just gone.
func InRouter(id model.RouterID, work func() error) error {
	ns, err := netns.Open(id.Namespace())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(work)
}

// flushIntoRouters forgets the connections of a router that has gone.
func (h *HandOver) flushIntoRouters() {
	byRouter := map[maps.RouterKey][]write{}
	for _, w := range h.pending {
		key := maps.RouterKey(h.zones[w.Zone].Router)
		byRouter[key] = append(byRouter[key], w)
	}
	if len(byRouter) == 0 {
		return
	}
	err := InRouters(func(key maps.RouterKey) bool { return byRouter[key] != nil }, func(key maps.RouterKey) error {
		var table conntrack.Table
		defer table.Close()
		h.put(&table, byRouter[key], write.inRouter, func(w *write) error { return h.resolveInRouter(&table, w) })
		delete(byRouter, key)
		return nil
	})
	if names, _ := netns.List(); err == nil && len(byRouter) > 0 && len(names) == 0 {
		err = fmt.Errorf("no router's namespace is to be seen in %s", netns.Dir)
	}
	if h.err = cmp.Or(h.err, err); err != nil {
		return
	}
	for _, writes := range byRouter {
		for _, w := range writes {
			w.release = true
			h.record(w)
		}
	}
}

// inRouter returns the entry that a router's conntrack is to have. A handshake is written as established, with its own
// timeout. That state lets each of its segments through, also one that has passed since the connection was read.
func (w write) inRouter() conntrack.Connection {
	c := w.connection()
	// The kernel sets a timeout even if it refuses the rest, so what may be a stray SYN is looked up first.
	c.Known, c.ForgetAcks, c.NewSource = w.IsBound() && !w.Unheard, w.IsBound(), w.Outside(0)
	if outside := w.Outside(1); outside.IsValid() {
		c.Destination, c.NewDestination = outside, w.Destination
	}
	if w.State == maps.SynSent || w.State == maps.SynReceived {
		c.State = conntrack.Established
	}
	return c
}

// resolveInRouter deals with the entries that have one of a connection's tuples. Most were picked up from one of its own
// packets, and may run the other way. That matters only to a handshake, and to a firewall.
func (h *HandOver) resolveInRouter(table *conntrack.Table, w *write) error {
	want := w.inRouter()
	want.Known = false
	mayBeStray := !isTracked(w.status)
	if w.IsBound() {
		mayBeStray = w.Unheard
	}
	for _, tuple := range []model.Tuple{want.Tuple, want.Reply()} {
		entry, found, err := table.Get(0, tuple)
		if err != nil {
			return err
		}
		same, reversed := entry.Original == want.Tuple && entry.Reply == want.Reply(), entry.Original == want.Reply() && entry.Reply == want.Tuple
		switch {
		case !found:
		// A SYN that has gone unanswered may be a stray in a connection of conntrack's.
		case entry.State == conntrack.Established && entry.Assured && !want.Assured && mayBeStray:
			w.release = true
			return nil
		case reversed && h.isFiltered(w.Zone):
			want.Reverses = true
			return h.putAgainIfRaced(table, w, want)
		case same || reversed && (want.Assured || w.Protocol == model.UDP):
			want.Known, want.Replied, want.Assured = true, want.Replied || entry.Replied, want.Assured || entry.Assured
			return h.putAgainIfRaced(table, w, want)
		// Conntrack has dropped the binding, and has given its port to another connection.
		case w.IsBound() && entry.Reply == want.Reply():
			w.release = true
			return nil
		default:
			if err := table.Delete(entry); err != nil {
				return err
			}
		}
	}
	return h.putAgainIfRaced(table, w, want)
}

// putAgainIfRaced starts over, a few times, if a packet has made, changed or ended an entry meanwhile.
func (h *HandOver) putAgainIfRaced(table *conntrack.Table, w *write, c conntrack.Connection) error {
	err := table.Put([]conntrack.Connection{c})[0]
	if w.tries++; w.tries < 20 && (errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EBUSY)) {
		return h.resolveInRouter(table, w)
	}
	return err
}

// discard forgets the connections of the zones that are picked, in which none may open any more.
func (h *HandOver) discard(picked func(model.Zone) bool) {
	for bucket := range h.buckets {
		h.visit(bucket, 0, everyEntry, func(s slot) {
			for old := s.status; h.looksAfter(s.Zone) && picked(s.Zone) && old.Tag == s.status.Tag; old = h.status(s.bucket, s.way) {
				if h.swap(s, old, bpf.ShuntStatus{}) {
					h.uncount(s, old)
					return
				}
			}
		})
	}
}

// releaseRouters leaves the work to the L3 agent while that runs: it releases a zone that someone has distrusted.
func releaseRouters(h *HandOver) error {
	opened := map[model.Zone]uint32{}
	for zone := range h.routerZones() {
		h.Distrust(zone)
	}
	time.Sleep(graceTime)
	for zone := range h.routerZones() {
		opened[zone] = atomic.LoadUint32(&h.zones[zone].Opened)
	}
	waits := func(zone model.Zone) bool {
		return int32(atomic.LoadUint32(&h.zones[zone].Released)-opened[zone]) < 0
	}
	for deadline := time.Now().Add(5 * time.Second); slices.ContainsFunc(slices.Collect(h.routerZones()), waits); time.Sleep(graceTime) {
		if isGranted(&h.opening.RoutedUntil) && time.Now().Before(deadline) {
			continue
		}
		if err := h.Release(waits); err != nil {
			return fmt.Errorf("%w: %w", errInRouters, err)
		}
		break
	}
	return nil
}
