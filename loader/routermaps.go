package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// routerMaps is one set of pinned maps.
type routerMaps struct {
	build       ebpf.MapID
	kernel      map[string]*ebpf.Map
	generations *Generations
	slots       map[model.RouterID]maps.Slot
	ports       *table[model.RouterID, bpf.ShuntEntrance, bpf.ShuntRouterPort]
	routes      *table[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute]
	floatingIPs *table[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat]
	natLookups  *ringbuf.Reader
}

// openRouterMaps opens the maps and empties them.
func openRouterMaps(pinPath string, build ebpf.MapID) (*routerMaps, error) {
	m := &routerMaps{build: build, kernel: map[string]*ebpf.Map{}, slots: map[model.RouterID]maps.Slot{}}
	for _, name := range []string{
		bpf.ShuntMapKillSwitch, bpf.ShuntMapRouting, bpf.ShuntMapRouterGenerations, bpf.ShuntMapRouterTallies,
		bpf.ShuntMapRouterPorts, bpf.ShuntMapRoutes, bpf.ShuntMapFloatingIps, bpf.ShuntMapQuestions, bpf.ShuntMapTranslations,
	} {
		kernel, err := openPinned(pinPath, name)
		if err != nil {
			m.close()
			return nil, err
		}
		m.kernel[name] = kernel
	}
	var errs [5]error
	m.generations, errs[0] = m.suspendAll()
	m.ports, errs[1] = newTable[model.RouterID, bpf.ShuntEntrance, bpf.ShuntRouterPort](m.kernel, bpf.ShuntMapRouterPorts)
	m.routes, errs[2] = newTable[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute](m.kernel, bpf.ShuntMapRoutes)
	m.floatingIPs, errs[3] = newTable[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat](m.kernel, bpf.ShuntMapFloatingIps)
	m.natLookups, errs[4] = ringbuf.NewReader(m.kernel[bpf.ShuntMapQuestions])
	if err := errors.Join(errs[:]...); err != nil {
		m.close()
		return nil, err
	}
	return m, nil
}

func (m *routerMaps) suspendAll() (*Generations, error) {
	return newGenerations(m.kernel[bpf.ShuntMapRouterGenerations], m.kernel[bpf.ShuntMapRouterTallies])
}

func (m *routerMaps) close() {
	if m.natLookups != nil {
		m.natLookups.Close()
	}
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
