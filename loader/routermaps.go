package loader

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// routerMaps is one set of pinned maps.
type routerMaps struct {
	pinPath     string
	build       ebpf.MapID
	kernel      map[string]*ebpf.Map
	generations *Generations
	routers     map[model.RouterID]*writtenRouter
	ports       *table[model.RouterID, bpf.ShuntEntrance, bpf.ShuntRouterPort]
	routes      *table[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute]
	floatingIPs *table[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat]
	budgets     *table[model.RouterID, bpf.ShuntAddressKey, bpf.ShuntBudget]
	meters      *table[model.RouterID, maps.Slot, bpf.ShuntMeterRules]
	filters     *table[model.RouterID, bpf.ShuntFilterKey, bpf.ShuntFilterPage]

	handOver       HandOver
	timeoutsReadAt time.Time
	// hooking says what routers got hooks for at the last round, and changesFollowed how often the kill switch had moved.
	hooking         hookUse
	changesFollowed uint32
}

type writtenRouter struct {
	slot   maps.Slot
	hooks  *routerHooks
	limits routerLimits
	// hooked names the devices through which connections may open, and unhooked says why none does through the others.
	hooked   []string
	unhooked error
	// unfiltered says why the programs lack its filters.
	unfiltered error
	// watched says that it has hooks for its SNAT or port forwarding, and unwatched why some are missing.
	watched   bool
	unwatched error
	// helped says that a connection had a helper when conntrack was last read, at importedAt.
	helped     bool
	importedAt time.Time
}

// openRouterMaps opens the maps and empties them. The routers' conntrack gets the connections that were open.
func openRouterMaps(pinPath string, build ebpf.MapID) (*routerMaps, error) {
	table, err := OpenConnections(pinPath)
	if err != nil {
		return nil, err
	}
	m := &routerMaps{
		pinPath: pinPath, build: build, kernel: map[string]*ebpf.Map{}, routers: map[model.RouterID]*writtenRouter{},
		handOver: HandOver{Connections: table, routers: true},
	}
	for _, name := range []string{
		bpf.ShuntMapKillSwitch, bpf.ShuntMapRouting, bpf.ShuntMapRouterGenerations, bpf.ShuntMapRouterTallies,
		bpf.ShuntMapRouterPorts, bpf.ShuntMapRoutes, bpf.ShuntMapFloatingIps, bpf.ShuntMapWatchedRouters, bpf.ShuntMapPrograms,
		bpf.ShuntMapAddressBudgets, bpf.ShuntMapLimitedGateways,
		bpf.ShuntMapMeterRules, bpf.ShuntMapMeterCounts, bpf.ShuntMapRouterFilters,
	} {
		kernel, err := openPinned(pinPath, name)
		if err != nil {
			m.close()
			return nil, err
		}
		m.kernel[name] = kernel
	}
	if err := m.suspendAll(); err != nil {
		m.close()
		return nil, err
	}
	var errs [6]error
	m.ports, errs[0] = newTable[model.RouterID, bpf.ShuntEntrance, bpf.ShuntRouterPort](m.kernel, bpf.ShuntMapRouterPorts)
	m.routes, errs[1] = newTable[model.RouterID, bpf.ShuntRouteKey, bpf.ShuntRoute](m.kernel, bpf.ShuntMapRoutes)
	m.floatingIPs, errs[2] = newTable[model.RouterID, bpf.ShuntNatKey, bpf.ShuntNat](m.kernel, bpf.ShuntMapFloatingIps)
	m.budgets, errs[3] = newTable[model.RouterID, bpf.ShuntAddressKey, bpf.ShuntBudget](m.kernel, bpf.ShuntMapAddressBudgets)
	m.meters, errs[4] = newTable[model.RouterID, maps.Slot, bpf.ShuntMeterRules](m.kernel, bpf.ShuntMapMeterRules)
	m.filters, errs[5] = newTable[model.RouterID, bpf.ShuntFilterKey, bpf.ShuntFilterPage](m.kernel, bpf.ShuntMapRouterFilters)
	if err := errors.Join(errs[:]...); err != nil {
		m.close()
		return nil, err
	}
	m.hooking = m.mayHook()
	return m, nil
}

func (m *routerMaps) suspendAll() (err error) {
	releaseErr := m.stopOpening()
	m.generations, err = newGenerations(m.kernel[bpf.ShuntMapRouterGenerations], m.kernel[bpf.ShuntMapRouterTallies])
	return errors.Join(releaseErr, err)
}

// stopOpening gives the routers' conntrack every connection.
func (m *routerMaps) stopOpening() error {
	for zone := range m.handOver.routerZones() {
		m.handOver.Distrust(zone)
	}
	time.Sleep(graceTime)
	defer grant(&m.handOver.opening.RoutedUntil, 0)
	return m.releaseOrDiscard(func(model.Zone) bool { return true })
}

func (m *routerMaps) close() {
	for _, written := range m.routers {
		written.hooks.close()
	}
	for _, kernel := range m.kernel {
		kernel.Close()
	}
	m.handOver.Close()
}

func (m *routerMaps) setAliveUntil(deadline uint64) error {
	if err := m.kernel[bpf.ShuntMapRouting].Put(only, bpf.ShuntRouting{AliveUntil: deadline}); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapRouting, err)
	}
	return nil
}

// suspend ends a router's leases. Its conntrack gets its connections, so that a change reaches them like any other.
func (m *routerMaps) suspend(written *writtenRouter) error {
	zone := maps.RouterZone(written.slot)
	_, trusted := m.handOver.Epoch(zone)
	m.handOver.Distrust(zone)
	if trusted {
		time.Sleep(graceTime)
	}
	releaseErr := m.releaseOrDiscard(func(z model.Zone) bool { return z == zone })
	return errors.Join(releaseErr, m.generations.Suspend(written.slot))
}

func (m *routerMaps) add(id model.RouterID, wanted Router) error {
	written := m.routers[id]
	if written == nil {
		slot, err := m.generations.Allocate()
		if err != nil {
			return err
		}
		written = &writtenRouter{slot: slot, hooks: newRouterHooks(m.pinPath, maps.KeyOfRouter(id))}
		m.routers[id] = written
		atomic.StoreUint32(&m.handOver.zones[maps.RouterZone(slot)].Router, uint32(maps.KeyOfRouter(id)))
	}
	if err := m.suspend(written); err != nil {
		return err
	}
	if err := m.writeMeters(id, written.slot, wanted.Meters); err != nil {
		return err
	}
	filters, err := m.writeFilters(id, written, wanted.Policy)
	if err != nil {
		return err
	}
	m.limit(wanted.Router, written)
	wanted = written.limits.served(wanted)
	m.hook(wanted, written)
	if err := m.writeLimits(wanted.Router, written); err != nil {
		return err
	}
	if err := m.write(id, maps.CompileRouter(wanted.Router, written.slot, written.hooked, filters)); err != nil {
		return err
	}
	return m.generations.Renew(written.slot)
}

// remove leaves the router's hooks on its devices.
func (m *routerMaps) remove(id model.RouterID) error {
	written := m.routers[id]
	if written == nil {
		return nil
	}
	written.limits = routerLimits{}
	if err := errors.Join(m.suspend(written), m.write(id, maps.RouterEntries{}), m.writeLimits(&model.Router{ID: id}, written), m.writeMeters(id, written.slot, nil)); err != nil {
		return err
	}
	if _, err := m.writeFilters(id, written, policy.Router{}); err != nil {
		return err
	}
	written.hooks.close()
	delete(m.routers, id)
	return m.generations.Release(written.slot)
}

func (m *routerMaps) write(id model.RouterID, entries maps.RouterEntries) error {
	_, portsErr := m.ports.set(id, entries.Ports)
	_, routesErr := m.routes.set(id, entries.Routes)
	_, floatingErr := m.floatingIPs.set(id, entries.FloatingIPs)
	return errors.Join(portsErr, routesErr, floatingErr)
}
