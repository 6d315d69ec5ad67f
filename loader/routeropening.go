package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// routedSilenceLimit is how long after a round routed connections still open.
const routedSilenceLimit = time.Second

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
	if hooking := m.mayHook(); hooking != m.hooking {
		m.hooking = hooking
		if err := r.addAll(); err != nil {
			return err
		}
	}
	used := slices.ContainsFunc(slices.Collect(h.routerZones()), h.isUsed)
	var err error
	if used {
		err = errors.Join(m.release(func(zone model.Zone) bool { _, trusted := h.Epoch(zone); return !trusted }), h.Round(elapsed))
	}
	if err == nil {
		grant(&h.opening.RoutedUntil, routedSilenceLimit)
	}
	return err
}

// mayHook reports whether the L2 agent lets connections open at all, and the operator allows hooks.
func (m *routerMaps) mayHook() bool {
	mode, err := readMode(m.kernel[bpf.ShuntMapKillSwitch])
	return err == nil && mode != Detached && m.handOver.opening.Hint != 0
}

// release gives conntrack the connections of the routers that are picked.
func (m *routerMaps) release(picked func(model.Zone) bool) (err error) {
	h := &m.handOver
	if time.Since(m.timeoutsReadAt) > 2*time.Second {
		if h.Timeouts, err = conntrack.ReadTimeouts(); err != nil {
			return err
		}
		m.timeoutsReadAt = time.Now()
	}
	zones := slices.DeleteFunc(slices.Collect(h.routerZones()), func(zone model.Zone) bool { return !h.isUsed(zone) || !picked(zone) })
	if len(zones) == 0 {
		return nil
	}
	if err := h.Release(func(zone model.Zone) bool { return slices.Contains(zones, zone) }); err != nil {
		return fmt.Errorf("%w: %w", errInRouters, err)
	}
	return nil
}

// Untrusted returns the routers through which nothing opens until Import has been called.
func (r *Routers) Untrusted() (ids []model.RouterID) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for id := range r.wanted {
		if slot, known := r.slot(id); known && len(r.open.routers[id].hooked) > 0 {
			zone := maps.RouterZone(slot)
			if _, trusted := r.open.handOver.Epoch(zone); !trusted && !r.open.handOver.isUsed(zone) {
				ids = append(ids, id)
			}
		}
	}
	return ids
}

// Import reads a router's conntrack, and then lets connections open through it. A UDP flow that the router translates
// otherwise than its floating IP would, as one that is older than that or that the stock agent has given a random port,
// is kept from opening.
func (r *Routers) Import(id model.RouterID) error {
	r.mutex.Lock()
	m, router := r.open, r.wanted[id].Router
	slot, known := r.slot(id)
	if !known || router == nil {
		r.mutex.Unlock()
		return nil
	}
	zone := maps.RouterZone(slot)
	epoch, _ := m.handOver.Epoch(zone)
	r.mutex.Unlock()

	// A large table takes long to read, and no router's work is to wait for that.
	tuples, err := irregularFlows(router)
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if err != nil || r.open != m {
		return err
	}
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
	m.handOver.Trust(zone, epoch)
	return nil
}

// irregularFlows returns both directions of those flows, as they would be known in the router's zone.
func irregularFlows(router *model.Router) (tuples []model.Tuple, err error) {
	fixed := map[netip.Addr]netip.Addr{}
	for _, floating := range router.FloatingIPs {
		if floating.FixedIP.IsValid() {
			fixed[floating.Address], fixed[floating.FixedIP] = floating.FixedIP, floating.FixedIP
		}
	}
	if len(fixed) == 0 {
		return nil, nil
	}
	inside := func(t model.Tuple) model.Tuple {
		if address, translated := fixed[t.Destination.Addr()]; translated {
			t.Destination = netip.AddrPortFrom(address, t.Destination.Port())
		}
		return t
	}
	err = InRouter(router.ID, func() error {
		var table conntrack.Table
		defer table.Close()
		entries, err := table.Find(func(e conntrack.Entry) bool {
			there, back := inside(e.Original), inside(e.Reply)
			floats := fixed[there.Source.Addr()].IsValid() || fixed[back.Source.Addr()].IsValid()
			regular := there.Source == back.Destination && there.Destination == back.Source && (there != e.Original || back != e.Reply)
			return e.Original.Protocol == model.UDP && floats && !regular
		})
		for _, e := range entries {
			tuples = append(tuples, inside(e.Original), inside(e.Reply))
		}
		return err
	})
	return tuples, err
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

// CheckHooks puts back those of a router's hooks that someone has removed.
func (r *Routers) CheckHooks(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	wanted, isWanted := r.wanted[id]
	if _, known := r.slot(id); !known || !isWanted {
		return nil
	}
	written := r.open.routers[id]
	hooked, made := written.hooked, written.hooks.hooksMade
	r.open.hook(wanted, written)
	if slices.Equal(hooked, written.hooked) && (made == written.hooks.hooksMade || len(hooked) == 0) {
		return nil
	}
	return r.open.add(id, wanted)
}

// hook sees to a router's hooks, and notes which devices have them.
func (m *routerMaps) hook(router Router, written *writtenRouter) {
	written.hooked, written.unhooked = nil, nil
	if !m.hooking || !m.mayHook() {
		return
	}
	devices, reason := maps.RouterDevices(router.Router)
	if router.Selective {
		reason = errors.New("an extension's rules tell connections apart")
	}
	if written.unhooked = reason; reason != nil {
		return
	}
	written.unhooked = InRouter(router.ID, func() (err error) {
		zone, key := maps.RouterZone(written.slot), maps.KeyOfRouter(router.ID)
		written.hooked, err = written.hooks.attach(devices, zone, key, m.kernel[bpf.ShuntMapPrograms])
		return err
	})
}
