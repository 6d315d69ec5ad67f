package loader

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// Interest says which of the connections that open on a port are reported. The zero Interest is none.
type Interest struct {
	Slot maps.Slot
	Port model.OFPort
	// Rules allow those that each audience wants. They name no address set.
	Rules [maps.Audiences]policy.Port
	// Rate is for a second. Both limits are for each audience.
	Rate, Burst uint32
}

// Interests writes which ports' connections are reported.
type Interests struct {
	kernel *ebpf.Map
	rules  *Rules
	ports  map[model.PortID]writtenInterest
	// holders has the port whose entry is in each slot. A slot may pass to another port before the first has been set again.
	holders map[maps.Slot]model.PortID
}

type writtenInterest struct {
	slot     maps.Slot
	entry    bpf.ShuntInterests
	policies [maps.Audiences]*Policy
}

// NewInterests removes those of an earlier agent, and takes charge of the map.
func (s *Switch) NewInterests() (*Interests, error) {
	kernel := s.fastPath.collection.Maps[bpf.ShuntMapInterests]
	slots := make([]uint32, kernel.MaxEntries())
	for i := range slots {
		slots[i] = uint32(i)
	}
	if _, err := kernel.BatchUpdate(slots, make([]bpf.ShuntInterests, len(slots)), nil); err != nil {
		return nil, fmt.Errorf("empty the map %s: %w", bpf.ShuntMapInterests, err)
	}
	return &Interests{kernel, s.Rules, map[model.PortID]writtenInterest{}, map[maps.Slot]model.PortID{}}, nil
}

// Set replaces a port's interest. After ErrNoRoom, some connections would open without a report.
func (in *Interests) Set(id model.PortID, interest Interest) (err error) {
	old, had := in.ports[id]
	next := writtenInterest{slot: interest.Slot}
	var ids [maps.Audiences]uint32
	for audience, rules := range interest.Rules {
		if len(rules.Ingress)+len(rules.Egress) == 0 {
			continue
		}
		added, addErr := in.rules.AddPolicy(maps.CompilePolicy(rules), nil)
		if err = errors.Join(err, addErr); added != nil {
			next.policies[audience], ids[audience] = added, added.ID
		}
	}
	next.entry = maps.CompileInterests(interest.Port, ids, interest.Rate, interest.Burst)
	wanted, held := next.entry != bpf.ShuntInterests{}, had && in.holders[old.slot] == id
	if held && (!wanted || old.slot != next.slot) {
		delete(in.holders, old.slot)
		err = errors.Join(err, in.put(old.slot, bpf.ShuntInterests{}))
	}
	delete(in.ports, id)
	if wanted {
		in.ports[id], in.holders[next.slot] = next, id
	}
	// Writing an entry again would refill its buckets and clear its counts.
	if wanted && (!held || old.slot != next.slot || old.entry != next.entry) {
		err = errors.Join(err, in.put(next.slot, next.entry))
	}
	for _, p := range old.policies {
		err = errors.Join(err, in.rules.RemovePolicy(p))
	}
	return err
}

func (in *Interests) put(slot maps.Slot, entry bpf.ShuntInterests) error {
	if err := in.kernel.Put(slot, entry); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapInterests, err)
	}
	return nil
}

// Unreported counts the connections of the port in a slot that an audience has not heard of, since its interest last
// changed. It may be called from any goroutine, and returns zero if the map cannot be read.
func (f *FastPath) Unreported(slot maps.Slot, audience maps.Audience) uint64 {
	var entry bpf.ShuntInterests
	_ = f.collection.Maps[bpf.ShuntMapInterests].Lookup(slot, &entry)
	return entry.Of[audience].Unreported
}

// ReadReports calls tell with each report until ctx ends, and then with those that are left. It may run beside the other
// methods, but must have returned before Close.
func (f *FastPath) ReadReports(ctx context.Context, tell func(model.FirstPacket)) error {
	ring, err := ringbuf.NewReader(f.collection.Maps[bpf.ShuntMapReports])
	if err != nil {
		return fmt.Errorf("open the map %s: %w", bpf.ShuntMapReports, err)
	}
	defer ring.Close()
	defer context.AfterFunc(ctx, func() { _ = ring.Flush() })() // That fails only once the ring is closed.
	for record := new(ringbuf.Record); ; {
		var report bpf.ShuntReport
		if err = ring.ReadInto(record); err == nil {
			_, err = binary.Decode(record.RawSample, binary.NativeEndian, &report)
		}
		if errors.Is(err, ringbuf.ErrFlushed) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read the map %s: %w", bpf.ShuntMapReports, err)
		}
		tell(maps.DecodeReport(report))
	}
}
