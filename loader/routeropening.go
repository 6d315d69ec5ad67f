package loader

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// routedSilenceLimit is how long after a round routed connections still open.
const routedSilenceLimit = time.Second

// restampInterval is well within the life of a stamp.
const restampInterval = 20 * time.Second

// Round lets connections open through the routers for another second, and hands over those that are due. elapsed is the
// time since the last round.
func (r *Routers) Round(elapsed time.Duration) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	m := r.open
	if m == nil {
		return nil
	}
	h := &m.handOver
	killSwitch, err := readKillSwitch(m.kernel[bpf.ShuntMapKillSwitch])
	if err != nil {
		return err
	}
	// A detach may have come and gone since the last round.
	if hooking := m.mayHook(); hooking != m.hooking || killSwitch.Changes != m.changesFollowed {
		m.hooking = hooking
		for id := range r.wanted {
			if err := r.checkHooks(id); err != nil {
				return err
			}
		}
		m.changesFollowed = killSwitch.Changes
	}
	if err := m.readTimeouts(); err != nil {
		return err
	}
	// One router's trouble stops no other's connections.
	defer grant(&h.opening.RoutedUntil, routedSilenceLimit)
	if !slices.ContainsFunc(slices.Collect(h.routerZones()), h.isUsed) {
		return nil
	}
	return errors.Join(m.release(func(zone model.Zone) bool { _, trusted := h.Epoch(zone); return !trusted }), h.Round(elapsed))
}

func (m *routerMaps) readTimeouts() error {
	if time.Since(m.timeoutsReadAt) < 2*time.Second {
		return nil
	}
	timeouts, err := conntrack.ReadTimeouts()
	if err == nil {
		m.handOver.Timeouts, m.timeoutsReadAt = timeouts, time.Now()
	}
	return err
}

// hookUse says what a router's hooks are good for.
type hookUse struct{ watching, opening bool }

// mayHook goes by whether the operator allows hooks, and the L2 agent lets connections open at all.
func (m *routerMaps) mayHook() hookUse {
	mode, err := readMode(m.kernel[bpf.ShuntMapKillSwitch])
	allowed := err == nil && mode != Detached
	return hookUse{watching: allowed, opening: allowed && m.handOver.opening.Hint != 0}
}

// release gives conntrack the connections of the routers that are picked.
func (m *routerMaps) release(picked func(model.Zone) bool) error {
	h := &m.handOver
	zones := slices.DeleteFunc(slices.Collect(h.routerZones()), func(zone model.Zone) bool { return !h.isUsed(zone) || !picked(zone) })
	if len(zones) == 0 {
		return nil
	}
	err := m.readTimeouts()
	if err == nil {
		err = h.Release(func(zone model.Zone) bool { return slices.Contains(zones, zone) })
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errInRouters, err)
	}
	return nil
}

// releaseOrDiscard comes before routers change. A connection that was handed over afterwards would bring back what the
// change has revoked, so one that conntrack refuses now is left for it to pick up.
func (m *routerMaps) releaseOrDiscard(picked func(model.Zone) bool) error {
	err := m.release(picked)
	if err != nil {
		m.handOver.discard(picked)
	}
	return err
}

// Untrusted returns the routers that are due for Import. Nothing opens through most of them until then.
func (r *Routers) Untrusted() (ids []model.RouterID) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for id := range r.wanted {
		if slot, known := r.slot(id); known && (len(r.open.routers[id].hooked) > 0 || r.open.routers[id].watched) {
			zone, written := maps.RouterZone(slot), r.open.routers[id]
			h := &r.open.handOver
			_, trusted := h.Epoch(zone)
			again := (h.zones[zone].HasTakenPorts || written.helped) && time.Since(written.importedAt) > restampInterval
			if !trusted && !h.isUsed(zone) || trusted && again {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

// Import reads a router's conntrack, and then lets connections open through it. A UDP flow that the router translates
// otherwise than its floating IP would, as one that is older than that or that the stock agent has given a random port,
// is kept from opening. So is a TCP connection whose port another has been given, and any UDP flow that a firewall has let
// through. Its SNAT and port forwarding are accelerated from here on, unless a connection still has a helper from a rule
// that has gone.
func (r *Routers) Import(id model.RouterID) error {
	r.mutex.Lock()
	m, router, rules := r.open, r.wanted[id].Router, r.wanted[id].Policy
	slot, known := r.slot(id)
	if !known || router == nil {
		r.mutex.Unlock()
		return nil
	}
	zone := maps.RouterZone(slot)
	epoch, _ := m.handOver.Epoch(zone)
	generation, watched := m.generations.Generation(slot), m.routers[id].watched
	fixed, filtered := map[netip.Addr]netip.Addr{}, false
	if len(m.routers[id].hooked) > 0 {
		fixed, filtered = fixedAddresses(router), m.handOver.isFiltered(zone)
	}
	r.mutex.Unlock()

	// A large table takes long to read, and no router's work is to wait for that.
	var tuples []model.Tuple
	var helped bool
	var err error
	if watched || len(fixed) > 0 || filtered {
		tuples, helped, err = irregularFlows(id, fixed, filtered, rules)
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.open != m || m.routers[id] == nil {
		return err
	}
	if err == nil && len(tuples) > 0 {
		err = m.stamp(zone, tuples)
	}
	if err == nil && watched && !helped {
		err = m.watch(slot, generation)
	}
	if err != nil {
		m.handOver.Distrust(zone)
		return err
	}
	m.routers[id].importedAt, m.routers[id].helped = time.Now(), helped
	m.handOver.zones[zone].HasTakenPorts = slices.ContainsFunc(tuples, func(t model.Tuple) bool { return t.Protocol == model.TCP })
	m.handOver.Trust(zone, epoch)
	return nil
}

// watch has the hooks write down a router's translations, for as long as it has that generation.
func (m *routerMaps) watch(slot maps.Slot, generation uint32) error {
	if err := m.kernel[bpf.ShuntMapWatchedRouters].Put(slot, generation); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapWatchedRouters, err)
	}
	return nil
}

func (m *routerMaps) stamp(zone model.Zone, tuples []model.Tuple) error {
	var program *ebpf.Program
	if err := m.kernel[bpf.ShuntMapPrograms].Lookup(bpf.ShuntSharedProgramPROGRAM_IMPORT, &program); err != nil {
		return fmt.Errorf("read the map %s: %w", bpf.ShuntMapPrograms, err)
	}
	defer program.Close()
	for _, tuple := range tuples {
		if err := runImport(program, maps.Opened{Zone: zone, Tuple: tuple}); err != nil {
			return err
		}
	}
	return nil
}

// fixedAddresses returns the fixed address of each floating IP, under both.
func fixedAddresses(router *model.Router) map[netip.Addr]netip.Addr {
	fixed := map[netip.Addr]netip.Addr{}
	for _, floating := range router.FloatingIPs {
		if floating.FixedIP.IsValid() {
			fixed[floating.Address], fixed[floating.FixedIP] = floating.FixedIP, floating.FixedIP
		}
	}
	return fixed
}

// irregularFlows returns both directions of those flows, as they would be known in the router's zone, and says whether any
// connection has a helper without being excluded.
func irregularFlows(id model.RouterID, fixed map[netip.Addr]netip.Addr, filtered bool, rules policy.Router) (tuples []model.Tuple, helped bool, err error) {
	inside := func(t model.Tuple) model.Tuple {
		if address, translated := fixed[t.Destination.Addr()]; translated {
			t.Destination = netip.AddrPortFrom(address, t.Destination.Port())
		}
		return t
	}
	excluded := func(t model.Tuple) bool {
		return rules.Excludes(policy.Packet{Protocol: t.Protocol, Source: t.Source, Destination: t.Destination})
	}
	err = InRouter(id, func() error {
		var table conntrack.Table
		defer table.Close()
		entries, err := table.Find(func(e conntrack.Entry) bool {
			helped = helped || e.Helped && !excluded(e.Original) && !excluded(e.Reply)
			there, back := inside(e.Original), inside(e.Reply)
			floats := fixed[there.Source.Addr()].IsValid() || fixed[back.Source.Addr()].IsValid()
			regular := there.Source == back.Destination && there.Destination == back.Source && (there != e.Original || back != e.Reply)
			otherPort := back != e.Reply && there.Source.Port() != back.Destination.Port()
			untranslated := e.Original.Source == e.Reply.Destination && e.Original.Destination == e.Reply.Source
			closed := floats && !regular || filtered && (floats || untranslated)
			return e.Original.Protocol == model.UDP && closed || e.Original.Protocol == model.TCP && otherPort
		})
		for _, e := range entries {
			tuples = append(tuples, inside(e.Original), inside(e.Reply))
		}
		return err
	})
	return tuples, helped, err
}

// NotOpening says why connections do not open through some of a router's devices, on a node where they otherwise do.
func (r *Routers) NotOpening(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if _, known := r.slot(id); known {
		return r.open.routers[id].unhooked
	}
	return nil
}

// NotWatched says why a router's SNAT and port forwarding are not accelerated, if that is for want of hooks or for a helper.
func (r *Routers) NotWatched(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if _, known := r.slot(id); !known {
		return nil
	}
	if written := r.open.routers[id]; !written.watched || !written.helped {
		return written.unwatched
	}
	return errors.New("one of its connections has a conntrack helper")
}

// CheckHooks puts back those of a router's hooks that someone has removed.
func (r *Routers) CheckHooks(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.checkHooks(id)
}

func (r *Routers) checkHooks(id model.RouterID) error {
	wanted, isWanted := r.wanted[id]
	if _, known := r.slot(id); !known || !isWanted {
		return nil
	}
	written := r.open.routers[id]
	hooked, watched, made := written.hooked, written.watched, written.hooks.hooksMade
	if r.open.limit(wanted.Router, written) {
		return r.open.add(id, wanted)
	}
	r.open.hook(written.limits.served(wanted), written)
	if slices.Equal(hooked, written.hooked) && watched == written.watched && (made == written.hooks.hooksMade || len(hooked) == 0 && !watched) {
		return nil
	}
	return r.open.add(id, wanted)
}

// hook sees to a router's hooks, and notes what they are good for.
func (m *routerMaps) hook(router Router, written *writtenRouter) {
	written.hooked, written.unhooked, written.watched, written.unwatched = nil, nil, false, nil
	use := m.mayHook()
	if use.watching = use.watching && maps.Translates(router.Router); use == (hookUse{}) {
		if written.limits.entries == nil && (written.hooks.stubs != nil || len(written.hooks.budgetStubs) > 0) {
			// The command that detaches may not see the namespace.
			written.unhooked = InRouter(router.ID, written.hooks.detach)
		}
		return
	}
	if use.opening {
		written.unhooked = cmp.Or(maps.WhyNothingOpens(router.Router), written.unfiltered)
		if router.Selective {
			written.unhooked = errors.New("an extension's rules tell connections apart")
		}
	}
	if use.opening = use.opening && written.unhooked == nil; use == (hookUse{}) {
		return
	}
	var hooked []maps.RouterDevice
	err := InRouter(router.ID, func() (err error) {
		zone, key := maps.RouterZone(written.slot), maps.KeyOfRouter(router.ID)
		hooked, err = written.hooks.attach(maps.RouterDevices(router.Router), zone, key, m.kernel[bpf.ShuntMapPrograms])
		if use.opening {
			written.hooked, written.unhooked = keepingMarks(hooked)
		}
		return err
	})
	if use.opening {
		written.unhooked = errors.Join(written.unhooked, err)
	}
	if use.watching {
		written.watched, written.unwatched = len(hooked) > 0, err
	}
}
