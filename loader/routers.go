package loader

import (
	"errors"
	"fmt"
	"sync"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// Routers writes the maps that the L3 agent owns. The L2 agent makes them, and may do so late or again, so Routers
// remembers what they should hold and Refresh fills new ones. It may be used from several goroutines.
type Routers struct {
	pinPath string

	mutex  sync.Mutex
	wanted map[model.RouterID]wantedRouter
	// open is nil while there are no maps to write.
	open *routerMaps
}

type wantedRouter struct {
	router *model.Router
	tcp    bool
}

// NewRouters returns a writer for the maps under pinPath. It has none until Refresh is called.
func NewRouters(pinPath string) *Routers {
	return &Routers{pinPath: pinPath, wanted: map[model.RouterID]wantedRouter{}}
}

// Refresh follows the pins and lets the programs grant leases to routed flows for another minute. It returns the
// position of the kill switch, or an error, such as ErrNotLoaded, that says why nothing is routed by the fast path.
func (r *Routers) Refresh() (Mode, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	build, err := checkBuild(r.pinPath)
	if r.open != nil && (err != nil || build != r.open.build) {
		r.abandon()
	}
	if err != nil {
		return Off, err
	}
	if r.open == nil {
		if r.open, err = openRouterMaps(r.pinPath, build); err != nil {
			return Off, err
		}
		for id, wanted := range r.wanted {
			err = errors.Join(err, r.open.add(id, wanted))
		}
		if err != nil {
			r.abandon()
			return Off, err
		}
	}
	if err := r.open.setAliveUntil(uint64(monotonic() + silenceLimit)); err != nil {
		return Off, err
	}
	return readMode(r.open.kernel[bpf.ShuntMapKillSwitch])
}

// abandon ends the leases in maps that will no longer be kept up to date: programs may still be using them.
func (r *Routers) abandon() {
	_, _ = newGenerations(r.open.kernel[bpf.ShuntMapRouterGenerations]) // Without keep-alives they end anyway.
	r.open.close()
	r.open = nil
}

// Add lets the fast path stand in for a router, under a new generation. Without tcp it leaves TCP alone.
func (r *Routers) Add(router *model.Router, tcp bool) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	wanted := wantedRouter{router, tcp}
	if r.open != nil {
		if err := r.open.add(router.ID, wanted); err != nil {
			delete(r.wanted, router.ID)
			return errors.Join(err, r.open.remove(router.ID))
		}
	}
	r.wanted[router.ID] = wanted
	return nil
}

// Remove ends a router's leases, and leaves its traffic to the namespace.
func (r *Routers) Remove(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	delete(r.wanted, id)
	if r.open == nil {
		return nil
	}
	return r.open.remove(id)
}

// Resets returns, by router, the connections that have become due for expiry since the last call.
func (r *Routers) Resets() (map[model.RouterID][]maps.Reset, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.open == nil {
		return nil, nil
	}
	if mode, err := readMode(r.open.kernel[bpf.ShuntMapKillSwitch]); err != nil || mode != On {
		return nil, err
	}
	due, err := r.open.resets.due()
	bySlot := map[maps.Slot][]maps.Reset{}
	for _, reset := range due {
		bySlot[reset.Router] = append(bySlot[reset.Router], reset)
	}
	byRouter := map[model.RouterID][]maps.Reset{}
	for id, slot := range r.open.slots {
		if resets := bySlot[slot]; resets != nil {
			byRouter[id] = resets
		}
	}
	return byRouter, err
}

// Close lets go of the maps. Their entries stay in force for a minute, which carries them through a restart.
func (r *Routers) Close() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.open != nil {
		r.open.close()
		r.open = nil
	}
}

// UnloadRouters ends all leases of routed flows and empties the L3 agent's maps, if this build has any pinned.
func UnloadRouters(pinPath string) error {
	build, err := checkBuild(pinPath)
	if errors.Is(err, ErrNotLoaded) || errors.Is(err, errOtherBuild) {
		return nil
	}
	if err != nil {
		return err
	}
	open, err := openRouterMaps(pinPath, build)
	if err != nil {
		return err
	}
	open.close()
	return nil
}

// routerMaps is one set of pinned maps.
type routerMaps struct {
	build       ebpf.MapID
	kernel      map[string]*ebpf.Map
	generations *Generations
	slots       map[model.RouterID]maps.Slot
	ports       *table[model.RouterID, bpf.ShuntMacKey, bpf.ShuntRouterPort]
	routes      *table[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute]
	floatingIPs *table[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat]
	resets      resetReader
}

// openRouterMaps opens the maps and empties them.
func openRouterMaps(pinPath string, build ebpf.MapID) (*routerMaps, error) {
	m := &routerMaps{build: build, kernel: map[string]*ebpf.Map{}, slots: map[model.RouterID]maps.Slot{}}
	for _, name := range []string{
		bpf.ShuntMapKillSwitch, bpf.ShuntMapResets, bpf.ShuntMapRouting, bpf.ShuntMapRouterGenerations,
		bpf.ShuntMapRouterPorts, bpf.ShuntMapRoutes, bpf.ShuntMapFloatingIps,
	} {
		kernel, err := openPinned(pinPath, name)
		if err != nil {
			m.close()
			return nil, err
		}
		m.kernel[name] = kernel
	}
	m.resets.kernel = m.kernel[bpf.ShuntMapResets]
	var errs [4]error
	m.generations, errs[0] = newGenerations(m.kernel[bpf.ShuntMapRouterGenerations])
	m.ports, errs[1] = newTable[model.RouterID, bpf.ShuntMacKey, bpf.ShuntRouterPort](m.kernel[bpf.ShuntMapRouterPorts])
	m.routes, errs[2] = newTable[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute](m.kernel[bpf.ShuntMapRoutes])
	m.floatingIPs, errs[3] = newTable[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat](m.kernel[bpf.ShuntMapFloatingIps])
	if err := errors.Join(errs[:]...); err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (m *routerMaps) close() {
	for _, kernel := range m.kernel {
		kernel.Close()
	}
}

func (m *routerMaps) setAliveUntil(deadline uint64) error {
	if err := m.kernel[bpf.ShuntMapRouting].Put(only, bpf.ShuntRouting{AliveUntil: deadline}); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapRouting, err)
	}
	return nil
}

func (m *routerMaps) add(id model.RouterID, wanted wantedRouter) (err error) {
	slot, known := m.slots[id]
	if !known {
		if slot, err = m.generations.Allocate(); err != nil {
			return err
		}
		m.slots[id] = slot
	}
	if err := m.write(id, maps.CompileRouter(wanted.router, slot, wanted.tcp)); err != nil {
		return err
	}
	return m.generations.Renew(slot)
}

func (m *routerMaps) remove(id model.RouterID) error {
	slot, known := m.slots[id]
	if !known {
		return nil
	}
	if err := errors.Join(m.generations.Suspend(slot), m.write(id, maps.RouterEntries{})); err != nil {
		return err
	}
	delete(m.slots, id)
	return m.generations.Release(slot)
}

func (m *routerMaps) write(id model.RouterID, entries maps.RouterEntries) error {
	_, portsErr := m.ports.set(id, entries.Ports)
	_, routesErr := m.routes.set(id, entries.Routes)
	_, floatingErr := m.floatingIPs.set(id, entries.FloatingIPs)
	return errors.Join(portsErr, routesErr, floatingErr)
}
