package loader

import (
	"errors"
	"reflect"
	"sync"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// Routers writes the maps that the L3 agent owns. The L2 agent makes them, and may do so late or again, so Routers
// remembers what they should hold and Refresh fills new ones. It may be used from several goroutines.
type Routers struct {
	pinPath string

	mutex  sync.Mutex
	wanted map[model.RouterID]Router
	// dropped has the routers that did not fit into new maps, until Dropped is called.
	dropped map[model.RouterID]error
	// open is nil while there are no maps to write.
	open *routerMaps
}

// Router is one that the fast path may stand in for.
type Router struct {
	*model.Router
	// Selective lets no connection open through it.
	Selective bool
	// Policy says which connections may open through it otherwise, and which are never accelerated.
	Policy policy.Router
	// Meters are the metering labels that its namespace has.
	Meters []model.Meter
}

// NewRouters returns a writer for the maps under pinPath. It has none until Refresh is called.
func NewRouters(pinPath string) *Routers {
	return &Routers{pinPath: pinPath, wanted: map[model.RouterID]Router{}, dropped: map[model.RouterID]error{}}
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
		if err := r.addAll(); err != nil {
			return Off, err
		}
	}
	if err := r.open.setAliveUntil(uint64(monotonic() + silenceLimit)); err != nil {
		return Off, err
	}
	return readMode(r.open.kernel[bpf.ShuntMapKillSwitch])
}

// addAll abandons the maps if it fails.
func (r *Routers) addAll() (err error) {
	for id, wanted := range r.wanted {
		failure := r.open.add(id, wanted)
		if errors.Is(failure, ErrNoRoom) || errors.Is(failure, errUnmetered) || errors.Is(failure, errExclusions) {
			delete(r.wanted, id)
			r.dropped[id], failure = failure, r.open.remove(id)
		}
		err = errors.Join(err, failure)
	}
	if err != nil {
		r.abandon()
	}
	return err
}

// Dropped returns the routers for which Refresh has found no room since the last call. They stay slow until they are
// added again.
func (r *Routers) Dropped() map[model.RouterID]error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	dropped := r.dropped
	r.dropped = map[model.RouterID]error{}
	return dropped
}

// abandon ends the leases in maps that will no longer be kept up to date: programs may still be using them.
func (r *Routers) abandon() {
	_ = r.open.suspendAll() // Without keep-alives they end anyway.
	r.open.close()
	r.open = nil
}

// Add lets the fast path stand in for a router, under a new generation.
func (r *Routers) Add(router Router) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.open != nil {
		if err := r.open.add(router.ID, router); err != nil {
			delete(r.wanted, router.ID)
			return errors.Join(err, r.open.remove(router.ID))
		}
	}
	r.wanted[router.ID] = router
	return nil
}

// Suspend ends a router's leases and stops new ones until the next Add. Unlike Remove it keeps the router's tally.
func (r *Routers) Suspend(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	delete(r.wanted, id)
	if _, known := r.slot(id); known {
		return r.open.suspend(r.open.routers[id])
	}
	return nil
}

// HasMeters reports whether a router was added with these, or is not there and has none.
func (r *Routers) HasMeters(id model.RouterID, meters []model.Meter) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return reflect.DeepEqual(r.wanted[id].Meters, meters)
}

// Tally returns what has been sent to a router.
func (r *Routers) Tally(id model.RouterID) maps.Tally {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if slot, known := r.slot(id); known {
		return readTally(r.open.kernel[bpf.ShuntMapRouterTallies], slot)
	}
	return maps.Tally{}
}

func (r *Routers) slot(id model.RouterID) (slot maps.Slot, known bool) {
	if r.open == nil || r.open.routers[id] == nil {
		return 0, false
	}
	return r.open.routers[id].slot, true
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

// Forget comes after a router's namespace has gone.
func (r *Routers) Forget(id model.RouterID) error {
	if outsideBPFFileSystem(r.pinPath) {
		return nil
	}
	return unpinRouter(newRouterHooks(r.pinPath, maps.KeyOfRouter(id)).pinPath)
}

// Close gives the routers' conntrack their connections, and lets go of the maps. Their entries stay in force for a
// minute, which carries them through a restart.
func (r *Routers) Close() (err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.open != nil {
		err = r.open.stopOpening()
		r.open.close()
		r.open = nil
	}
	return err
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
