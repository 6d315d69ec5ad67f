package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// ErrNoRoom says that a map is full. What is in the maps stays in force, and what did not fit is for the caller to
// withdraw.
var ErrNoRoom = errors.New("the fast path has no room")

// table is a map whose entries come from several owners, such as networks. It writes only what changes.
type table[Owner, Key, Value comparable] struct {
	name    string
	kernel  *ebpf.Map
	written map[Key]held[Owner, Value]
	keys    map[Owner]map[Key]struct{}
}

type held[Owner, Value comparable] struct {
	owner Owner
	value Value
}

// newTable empties the map and takes charge of it.
func newTable[Owner, Key, Value comparable](all map[string]*ebpf.Map, name string) (*table[Owner, Key, Value], error) {
	t := &table[Owner, Key, Value]{name, all[name], map[Key]held[Owner, Value]{}, map[Owner]map[Key]struct{}{}}
	return t, empty(t.kernel)
}

// set makes entries the owner's only ones, taking a key over from any other owner. It reports whether an entry was
// removed or changed. After an error, calling it again writes the rest.
func (t *table[Owner, Key, Value]) set(owner Owner, entries map[Key]Value) (revoked bool, err error) {
	if len(t.written)-len(t.keys[owner])+len(entries) > int(t.kernel.MaxEntries()) {
		return false, t.noRoom()
	}
	for key := range t.keys[owner] {
		if _, kept := entries[key]; kept {
			continue
		}
		revoked = true
		if err := t.kernel.Delete(key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return revoked, fmt.Errorf("delete from the map %s: %w", t.name, err)
		}
		t.forget(key)
	}
	for key, value := range entries {
		old, existed := t.written[key]
		if existed && old == (held[Owner, Value]{owner, value}) {
			continue
		}
		revoked = revoked || existed
		err := t.kernel.Put(key, value)
		if errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.ENOMEM) {
			return revoked, t.noRoom()
		}
		if err != nil {
			return revoked, fmt.Errorf("write to the map %s: %w", t.name, err)
		}
		if existed {
			t.forget(key)
		}
		if t.keys[owner] == nil {
			t.keys[owner] = map[Key]struct{}{}
		}
		t.written[key], t.keys[owner][key] = held[Owner, Value]{owner, value}, struct{}{}
	}
	return revoked, nil
}

func (t *table[Owner, Key, Value]) noRoom() error {
	return fmt.Errorf("%w in the map %s", ErrNoRoom, t.name)
}

func (t *table[Owner, Key, Value]) forget(key Key) {
	owner := t.written[key].owner
	delete(t.written, key)
	delete(t.keys[owner], key)
	if len(t.keys[owner]) == 0 {
		delete(t.keys, owner)
	}
}
