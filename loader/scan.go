package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
)

// scan shows visit every entry of a map.
func scan[Key, Value any](kernel *ebpf.Map, visit func(Key, *Value)) error {
	const batch = 1024
	var cursor ebpf.MapBatchCursor
	keys, values := make([]Key, batch), make([]Value, batch)
	for last := false; !last; {
		n, err := kernel.BatchLookup(&cursor, keys, values, nil)
		if last = errors.Is(err, ebpf.ErrKeyNotExist); err != nil && !last {
			return fmt.Errorf("read the map %s: %w", kernel, err)
		}
		for i := range n {
			visit(keys[i], &values[i])
		}
	}
	return nil
}

// keysOf lists the keys of a map of any layout. It ends even if a program keeps adding some.
func keysOf(kernel *ebpf.Map) (keys [][]byte, err error) {
	key, err := kernel.NextKeyBytes(nil)
	for ; key != nil && len(keys) < int(kernel.MaxEntries()); key, err = kernel.NextKeyBytes(key) {
		keys = append(keys, key)
	}
	if err != nil {
		return nil, fmt.Errorf("list the map %s: %w", kernel, err)
	}
	return keys, nil
}

func empty(kernel *ebpf.Map) error {
	keys, err := keysOf(kernel)
	for _, key := range keys {
		if err := kernel.Delete(key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return fmt.Errorf("empty the map %s: %w", kernel, err)
		}
	}
	return err
}
