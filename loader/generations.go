package loader

import (
	"fmt"

	"github.com/cilium/ebpf"

	"shunt/bpf"
	"shunt/maps"
)

// Generations hands out the slots of a generation map. A lease dies when one of its slots changes its generation.
type Generations struct {
	kernel, tallies *ebpf.Map
	newest          uint32
	current         map[maps.Slot]uint32
	// unused is the lowest slot that was never allocated; released lists the free ones below it.
	unused   maps.Slot
	released []maps.Slot
}

// newGenerations suspends every slot, which ends all leases, and takes charge of the map.
func newGenerations(kernel, tallies *ebpf.Map) (*Generations, error) {
	g := &Generations{kernel: kernel, tallies: tallies, current: map[maps.Slot]uint32{}, unused: maps.Slot(bpf.ShuntSlotSLOT_FIRST_FREE)}
	if err := kernel.Lookup(bpf.ShuntSlotSLOT_NEWEST, &g.newest); err != nil {
		return nil, fmt.Errorf("read the newest generation: %w", err)
	}
	var slots []uint32
	for slot := uint32(g.unused); slot < kernel.MaxEntries(); slot++ {
		slots = append(slots, slot)
	}
	if _, err := kernel.BatchUpdate(slots, make([]uint32, len(slots)), nil); err != nil {
		return nil, fmt.Errorf("suspend the fast path: %w", err)
	}
	return g, nil
}

// Allocate returns a suspended slot with an empty tally.
func (g *Generations) Allocate() (slot maps.Slot, err error) {
	switch n := len(g.released); {
	case n > 0:
		slot, g.released = g.released[n-1], g.released[:n-1]
	case uint32(g.unused) < g.kernel.MaxEntries():
		slot, g.unused = g.unused, g.unused+1
	default:
		return 0, fmt.Errorf("%w for another port, segment or router", ErrNoRoom)
	}
	if err := g.tallies.Put(slot, make([]bpf.ShuntTally, ebpf.MustPossibleCPU())); err != nil {
		return 0, fmt.Errorf("clear the tally of slot %d: %w", slot, err)
	}
	return slot, nil
}

// readTally returns nothing counted if the tally cannot be read.
func readTally(tallies *ebpf.Map, slot maps.Slot) maps.Tally {
	var perCPU []bpf.ShuntTally
	_ = tallies.Lookup(slot, &perCPU)
	return maps.DecodeTally(perCPU)
}

// Release suspends a slot and frees it. Its next user inherits nothing, because no generation is used twice.
func (g *Generations) Release(slot maps.Slot) error {
	if err := g.Suspend(slot); err != nil {
		return err
	}
	g.released = append(g.released, slot)
	return nil
}

// Suspend ends the slot's leases and stops new ones.
func (g *Generations) Suspend(slot maps.Slot) error { return g.put(slot, 0) }

// Renew ends the slot's leases and allows new ones, for packets that enter the node from now on.
func (g *Generations) Renew(slot maps.Slot) error {
	g.newest++
	if err := g.put(maps.Slot(bpf.ShuntSlotSLOT_NEWEST), g.newest); err != nil {
		return err
	}
	return g.put(slot, g.newest)
}

// Generation returns that of a slot, or zero while it is suspended.
func (g *Generations) Generation(slot maps.Slot) uint32 { return g.current[slot] }

func (g *Generations) put(slot maps.Slot, generation uint32) error {
	if err := g.kernel.Put(slot, generation); err != nil {
		return fmt.Errorf("write generation slot %d: %w", slot, err)
	}
	g.current[slot] = generation
	return nil
}
