package apply

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/files"
	"shunt/agent/model"
	"shunt/agent/set"
)

// allocator hands out the link subnets of distributed routers and the rule priorities of their floating IPs. It keeps
// them in the stock agent's files, so that neither a restart nor a change of agent renumbers anything.
type allocator struct {
	mu                sync.Mutex
	links, priorities pool
	// wanted has the floating IPs of each router, as it was last compiled.
	wanted map[model.RouterID][]netip.Addr
}

func newAllocator(stateDir string) *allocator {
	first := plan.LinkRange.Addr().As4()
	return &allocator{
		links: pool{
			path: filepath.Join(stateDir, "fip-linklocal-networks"), size: 1 << (31 - plan.LinkRange.Bits()),
			value: func(i int) string {
				return fmt.Sprintf("%d.%d.%d.%d/31", first[0], first[1], int(first[2])+i/128, i%128*2)
			},
		},
		priorities: pool{
			path: filepath.Join(stateDir, "fip-priorities"), size: plan.FloatingPriorities,
			value: func(i int) string { return strconv.Itoa(plan.FirstFloatingPriority + i) },
		},
		wanted: map[model.RouterID][]netip.Addr{},
	}
}

// allocate returns a router's link subnet and the priorities of its floating IPs. It writes nothing.
func (a *allocator) allocate(id model.RouterID, addresses []netip.Addr) (subnet netip.Prefix, priorities map[netip.Addr]int, err error) {
	a.want(id, addresses)
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, other := range a.links.holders {
		if other != id && other.ToRouterDevice() == id.ToRouterDevice() {
			return subnet, nil, fmt.Errorf("router %s already has the device %s", other, id.ToRouterDevice())
		}
	}
	subnet, err = take(&a.links, string(id), id, func(text string) (netip.Prefix, bool) {
		p, err := netip.ParsePrefix(text)
		return p, err == nil && p.Bits() == 31 && p == p.Masked() && plan.LinkRange.Contains(p.Addr())
	})
	priorities = map[netip.Addr]int{}
	for _, address := range addresses {
		if err != nil {
			break
		}
		priorities[address], err = take(&a.priorities, address.String(), id, func(text string) (int, bool) {
			n, err := strconv.Atoi(text)
			return n, err == nil && n >= plan.FirstFloatingPriority && n < plan.FirstFloatingPriority+plan.FloatingPriorities
		})
	}
	return subnet, priorities, err
}

// want notes the floating IPs whose priorities the next release is to leave to the router.
func (a *allocator) want(id model.RouterID, addresses []netip.Addr) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.wanted[id] = addresses; len(addresses) == 0 {
		delete(a.wanted, id)
	}
}

// release takes back what the router no longer wants, once the kernel is rid of it.
func (a *allocator) release(id model.RouterID, linked bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.links.load(); err != nil {
		return err
	}
	if !linked {
		a.links.drop(string(id))
	}
	for key, holder := range a.priorities.holders {
		if holder == id && !slices.Contains(a.wanted[id], netip.MustParseAddr(key)) {
			a.priorities.drop(key)
		}
	}
	return errors.Join(a.links.save(), a.priorities.save())
}

func (a *allocator) save() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return errors.Join(a.links.save(), a.priorities.save())
}

// A pool hands out values, and records them in a file of lines "KEY,VALUE".
type pool struct {
	path string
	// value returns each of the size values of the pool.
	size  int
	value func(int) string

	entries map[string]string
	// holders has the keys that a router has asked for since the agent started.
	holders map[string]model.RouterID
	unsaved bool
}

// take returns the key's value. A key without one, or with one that parse refuses, gets a free one.
func take[T any](p *pool, key string, holder model.RouterID, parse func(string) (T, bool)) (value T, err error) {
	if err := p.load(); err != nil {
		return value, err
	}
	value, ok := parse(p.entries[key])
	if !ok {
		free, err := p.free()
		if err != nil {
			return value, err
		}
		p.entries[key], p.unsaved = free, true
		value, _ = parse(free)
	}
	p.holders[key] = holder
	return value, nil
}

func (p *pool) free() (string, error) {
	used := map[string]bool{}
	for _, value := range p.entries {
		used[value] = true
	}
	for i := range p.size {
		if value := p.value(i); !used[value] {
			return value, nil
		}
	}
	// What went away while no agent ran has never been released.
	for key := range p.entries {
		if p.holders[key] == "" {
			p.drop(key)
			return p.free()
		}
	}
	return "", fmt.Errorf("all %d values for %s are in use", p.size, p.path)
}

func (p *pool) drop(key string) {
	_, present := p.entries[key]
	p.unsaved = p.unsaved || present
	delete(p.entries, key)
	delete(p.holders, key)
}

func (p *pool) load() error {
	if p.entries != nil {
		return nil
	}
	text, err := os.ReadFile(p.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read what distributed routers have been allocated: %w", err)
	}
	p.entries, p.holders = map[string]string{}, map[string]model.RouterID{}
	for line := range strings.Lines(string(text)) {
		if key, value, ok := strings.Cut(strings.TrimSpace(line), ","); ok {
			p.entries[key] = value
		}
	}
	return nil
}

func (p *pool) save() error {
	if !p.unsaved {
		return nil
	}
	var text strings.Builder
	for _, key := range set.Sorted(p.entries) {
		fmt.Fprintf(&text, "%s,%s\n", key, p.entries[key])
	}
	if err := files.Replace(p.path, text.String(), 0o644); err != nil {
		return fmt.Errorf("record what distributed routers have been allocated: %w", err)
	}
	p.unsaved = false
	return nil
}
