package loader

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"shunt/agent/model"
)

// A shape is what decides the programs and the sizes of their maps.
type shape struct {
	hook     Hook
	settings model.FastPathSettings
}

// idlePrograms holds those that no test is using. The verifier takes far longer over them than a test does.
var idlePrograms = map[shape]*ebpf.Collection{}

// loadOrReuse is load, but may take the programs of an earlier test, with their maps wiped.
func loadOrReuse(t testing.TB, settings model.FastPathSettings, hook Hook) *FastPath {
	t.Helper()
	key := shape{hook, settings}
	key.settings.PinPath, key.settings.Lease = "", 0
	kept := idlePrograms[key]
	delete(idlePrograms, key)
	must(t, makePinPath(settings.PinPath))
	if kept == nil {
		loaded, err := Load(settings, hook)
		must(t, err)
		kept = loaded.collection
	} else {
		for name, kernel := range kept.Maps {
			if !strings.HasPrefix(name, ".rodata") {
				wipe(t, kernel)
			}
			if isPinned(name) {
				clone, err := kernel.Clone()
				must(t, err)
				must(t, errors.Join(clone.Pin(filepath.Join(settings.PinPath, name)), clone.Close()))
			}
		}
	}
	f := &FastPath{attacher: attacher{pinPath: settings.PinPath}, hook: hook, collection: cloneCollection(t, kept)}
	must(t, f.initialise(settings))
	t.Cleanup(func() {
		reportGuards(t, &FastPath{collection: kept})
		f.Close()
		// Programs that were attached may go on seeing packets.
		if f.hooksMade > 0 || f.native || idlePrograms[key] != nil {
			kept.Close()
		} else {
			idlePrograms[key] = kept
		}
	})
	return f
}

func cloneCollection(t testing.TB, from *ebpf.Collection) *ebpf.Collection {
	clone := &ebpf.Collection{Programs: map[string]*ebpf.Program{}, Maps: map[string]*ebpf.Map{}}
	var err error
	for name, program := range from.Programs {
		clone.Programs[name], err = program.Clone()
		must(t, err)
	}
	for name, kernel := range from.Maps {
		clone.Maps[name], err = kernel.Clone()
		must(t, err)
	}
	return clone
}

// rawValues returns a slice with room for count values of a map.
func rawValues(kernel *ebpf.Map, count int) reflect.Value {
	return reflect.MakeSlice(reflect.SliceOf(reflect.ArrayOf(int(kernel.ValueSize()), reflect.TypeFor[byte]())), count, count)
}

func wipe(t testing.TB, kernel *ebpf.Map) {
	switch kernel.Type() {
	case ebpf.Array, ebpf.PerCPUArray:
		keys, copies := make([]uint32, kernel.MaxEntries()), 1
		for i := range keys {
			keys[i] = uint32(i)
		}
		if kernel.Type() == ebpf.PerCPUArray {
			copies = ebpf.MustPossibleCPU()
		}
		_, err := kernel.BatchUpdate(keys, rawValues(kernel, copies*len(keys)).Interface(), nil)
		must(t, err)
	case ebpf.RingBuf:
		ring, err := ringbuf.NewReader(kernel)
		must(t, err)
		defer ring.Close()
		for ring.SetDeadline(time.Now()); err == nil; {
			_, err = ring.Read()
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal(err)
		}
	default:
		must(t, empty(kernel))
	}
}
