package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cilium/ebpf/ringbuf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// Translator reads a router's conntrack. It leaves out the tuples that are to stay on the slow path.
type Translator func(model.RouterID, []model.Tuple) (map[model.Tuple]model.Translation, error)

// ServeNATLookups waits, until the deadline at most, for the programs to ask how connections are translated, and
// serves up to limit look-ups. It returns ErrNotLoaded if there are no maps. Only one goroutine may call it.
func (r *Routers) ServeNATLookups(deadline time.Time, limit int, translate Translator) error {
	r.mutex.Lock()
	open := r.open
	r.mutex.Unlock()
	if open == nil {
		return ErrNotLoaded
	}
	lookups, err := readLookups(open.natLookups, deadline, limit)
	if len(lookups) == 0 {
		return err
	}
	bySlot := map[maps.Slot][]model.Tuple{}
	for _, lookup := range lookups {
		slot, tuple := maps.DecodeNATLookup(lookup)
		bySlot[slot] = append(bySlot[slot], tuple)
	}

	// A look-up names its router's generation. If the router changes meanwhile, the result is never used.
	asked, found := monotonic(), map[maps.Slot]map[model.Tuple]model.Translation{}
	for slot, id := range r.routersIn(open, bySlot) {
		translations, translateErr := translate(id, bySlot[slot])
		found[slot], err = translations, errors.Join(err, translateErr)
	}

	r.mutex.Lock()
	defer r.mutex.Unlock()
	for _, lookup := range lookups {
		slot, tuple := maps.DecodeNATLookup(lookup)
		if translation, known := found[slot][tuple]; known && r.open == open {
			if err := open.kernel[bpf.ShuntMapTranslations].Put(lookup, maps.CompileTranslation(translation, asked)); err != nil {
				return fmt.Errorf("write the map %s: %w", bpf.ShuntMapTranslations, err)
			}
		}
	}
	return err
}

func (r *Routers) routersIn(open *routerMaps, slots map[maps.Slot][]model.Tuple) map[maps.Slot]model.RouterID {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	routers := map[maps.Slot]model.RouterID{}
	for id, written := range open.routers {
		if slots[written.slot] != nil {
			routers[written.slot] = id
		}
	}
	return routers
}

// readLookups waits for one look-up, and takes those that are there already as well.
func readLookups(ring *ringbuf.Reader, deadline time.Time, limit int) (lookups []bpf.ShuntNatLookup, err error) {
	ring.SetDeadline(deadline)
	var record ringbuf.Record
	for more := true; more && len(lookups) < limit; more = record.Remaining > 0 {
		var lookup bpf.ShuntNatLookup
		if err = ring.ReadInto(&record); err == nil {
			_, err = binary.Decode(record.RawSample, binary.NativeEndian, &lookup)
		}
		if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, ringbuf.ErrClosed) {
			break
		}
		if err != nil {
			return lookups, fmt.Errorf("read the map %s: %w", bpf.ShuntMapQuestions, err)
		}
		lookups = append(lookups, lookup)
	}
	return lookups, nil
}
