package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	stdmaps "maps"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"shunt/bpf"
	"shunt/maps"
)

// Inspector reads a pinned fast path, and changes nothing. It needs no running agent.
type Inspector struct {
	kernel map[string]*ebpf.Map
	// explain is loaded when it is first needed.
	explain *ebpf.Program
}

// Inspect opens the maps under pinPath. It returns ErrNotLoaded if there are none.
func Inspect(pinPath string) (*Inspector, error) {
	if _, err := checkBuild(pinPath); err != nil {
		return nil, err
	}
	names, err := mapNames()
	if err != nil {
		return nil, err
	}
	i := &Inspector{kernel: map[string]*ebpf.Map{}}
	for _, name := range names {
		m, err := openPinned(pinPath, name)
		if err != nil {
			i.Close()
			return nil, err
		}
		i.kernel[name] = m
	}
	return i, nil
}

// Close lets go of the maps.
func (i *Inspector) Close() {
	for _, m := range i.kernel {
		m.Close()
	}
	i.explain.Close()
}

// cache is the flow cache at one moment.
type cache struct {
	// leased has the entries whose leases run, and lapsed the others that enter or leave by a tunnel.
	leased, lapsed []bpf.ShuntFlow
	generations    []uint32
	lease          time.Duration
}

func (i *Inspector) readCache() (c cache, err error) {
	var node bpf.ShuntNode
	if err := i.kernel[bpf.ShuntMapNode].Lookup(only, &node); err != nil {
		return c, fmt.Errorf("read the map %s: %w", bpf.ShuntMapNode, err)
	}
	tick, err := tickLength()
	if err != nil {
		return c, err
	}
	var routerGenerations []uint32
	if err := errors.Join(
		scan(i.kernel[bpf.ShuntMapGenerations], func(_ uint32, g *uint32) { c.generations = append(c.generations, *g) }),
		scan(i.kernel[bpf.ShuntMapRouterGenerations], func(_ uint32, g *uint32) { routerGenerations = append(routerGenerations, *g) }),
	); err != nil {
		return c, err
	}
	// An entry may be torn, and then name any slot.
	holds := func(in []uint32, slot, generation uint32) bool { return int(slot) < len(in) && in[slot] == generation }

	now := monotonic()
	c.lease = time.Duration(node.LeaseJiffies) * tick
	err = scan(i.kernel[bpf.ShuntMapFlows], func(_ uint32, entry *bpf.ShuntFlow) {
		plan, router := &entry.Plan, entry.Plan.Rewrite.Router
		if plan.Expires != 0 && maps.Since(entry.ConfirmedAt, now) < c.lease &&
			holds(c.generations, plan.Input.Slot, plan.Input.Generation) && holds(c.generations, plan.Output.Slot, plan.Output.Generation) &&
			(plan.Hops == 0 || holds(routerGenerations, router.Slot, router.Generation)) {
			c.leased = append(c.leased, *entry)
		} else if plan.Encapsulation != 0 || entry.Key.Input.Ifindex < 0 {
			c.lapsed = append(c.lapsed, *entry)
		}
	})
	return c, err
}

// Flows returns what the fast path carries: the flows that have a lease, the paths that need no connections, and each
// direction of an open connection in which it has forwarded a packet.
func (i *Inspector) Flows() (flows []maps.Flow, err error) {
	cached, err := i.readCache()
	if err != nil {
		return nil, err
	}
	table, err := mapConnections(i.kernel)
	if err != nil {
		return nil, err
	}
	defer table.Close()
	opening := table.IsOpening()
	for _, entry := range cached.leased {
		if entry.Plan.Checks == 0 || opening && !maps.HasConnections(&entry) {
			flows = append(flows, maps.DecodeFlow(&entry))
		}
	}
	if !opening {
		return flows, nil
	}
	ends, err := i.readEnds(cached)
	if err != nil {
		return nil, err
	}
	table.Each(func(c maps.Opened) { flows = append(flows, ends.flowsOf(c)...) })
	return flows, nil
}

// Fill says how full one map is.
type Fill struct {
	Map               string
	Entries, Capacity int
}

// Fill returns the fill of every map that can run out of room, sorted by name. An LRU map cannot: it is full for good
// once it has been busy, and makes room by dropping its oldest entry.
func (i *Inspector) Fill() ([]Fill, error) {
	var fills []Fill
	for _, name := range slices.Sorted(stdmaps.Keys(i.kernel)) {
		m := i.kernel[name]
		fill := Fill{Map: name, Capacity: int(m.MaxEntries())}
		switch {
		case name == bpf.ShuntMapFlows:
			cached, err := i.readCache()
			if err != nil {
				return nil, err
			}
			fill.Entries = len(cached.leased)
		case name == bpf.ShuntMapConnections:
			table, err := mapConnections(i.kernel)
			if err != nil {
				return nil, err
			}
			table.Each(func(maps.Opened) { fill.Entries++ })
			fill.Capacity = table.Capacity()
			table.Close()
		case slices.Contains([]ebpf.MapType{ebpf.Array, ebpf.PerCPUArray, ebpf.RingBuf, ebpf.LRUHash, ebpf.ProgramArray}, m.Type()):
			continue
		default:
			keys, err := keysOf(m)
			if err != nil {
				return nil, err
			}
			fill.Entries = len(keys)
		}
		fills = append(fills, fill)
	}
	return fills, nil
}

// Explain asks the fast path's own code what it makes of a flow.
func (i *Inspector) Explain(probe maps.Probe) (maps.Explanation, error) {
	if err := i.loadExplain(); err != nil {
		return maps.Explanation{}, fmt.Errorf("load the program that reads the maps: %w", err)
	}
	data, err := binary.Append(nil, binary.NativeEndian, maps.CompileProbe(probe))
	if err != nil {
		return maps.Explanation{}, err
	}
	result, err := i.explain.Run(&ebpf.RunOptions{Data: data})
	if err != nil {
		return maps.Explanation{}, fmt.Errorf("run the program that reads the maps: %w", err)
	}
	return maps.DecodeExplanation(result), nil
}

func (i *Inspector) loadExplain() error {
	if i.explain != nil {
		return nil
	}
	spec, err := bpf.LoadShunt()
	if err != nil {
		return err
	}
	if err := complete(spec, i.kernel[bpf.ShuntMapFlows].MaxEntries(), i.kernel[bpf.ShuntMapConnections].MaxEntries()); err != nil {
		return err
	}
	var loaded struct {
		Program *ebpf.Program `ebpf:"shunt_explain"`
	}
	err = spec.LoadAndAssign(&loaded, &ebpf.CollectionOptions{MapReplacements: i.kernel})
	i.explain = loaded.Program
	return err
}
