package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/bpf"
	"shunt/maps"
)

// errUnmetered says that the fast path cannot count for a router's labels, which keeps that one router slow.
var errUnmetered = errors.New("it is metered")

// writeMeters gives the programs a router's labels. Only the metering agent makes a counter, which shows that it reads it.
func (m *routerMaps) writeMeters(id model.RouterID, slot maps.Slot, meters []model.Meter) error {
	for _, meter := range meters {
		if err := m.kernel[bpf.ShuntMapMeterCounts].Lookup(meter.Counter, new([]bpf.ShuntMeterCount)); err != nil {
			return fmt.Errorf("%w, and the metering agent has not made its counters under %s", errUnmetered, m.pinPath)
		}
	}
	entries, err := maps.CompileMeters(meters, slot)
	if err != nil {
		return fmt.Errorf("%w, and %w", errUnmetered, err)
	}
	_, err = m.meters.set(id, entries)
	return err
}

// MeterCounts is the map in which the programs of any build count for metering labels. It can be read after it has lost
// its pin.
type MeterCounts struct {
	// ID tells the map from one that has replaced it.
	ID     uint32
	kernel *ebpf.Map
}

// OpenMeterCounts returns ErrNotLoaded if there is no such map under pinPath.
func OpenMeterCounts(pinPath string) (*MeterCounts, error) {
	kernel, err := openPinned(pinPath, bpf.ShuntMapMeterCounts)
	if err != nil {
		return nil, err
	}
	info, err := kernel.Info()
	if err != nil {
		kernel.Close()
		return nil, fmt.Errorf("examine the map %s: %w", bpf.ShuntMapMeterCounts, err)
	}
	id, _ := info.ID()
	return &MeterCounts{uint32(id), kernel}, nil
}

// Close lets go of the map.
func (c *MeterCounts) Close() { c.kernel.Close() }

// Read returns all that a counter has counted, which is nothing if it does not exist.
func (c *MeterCounts) Read(id model.CounterID) (sum model.Traffic, err error) {
	var perCPU []bpf.ShuntMeterCount
	if err := c.kernel.Lookup(id, &perCPU); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return sum, fmt.Errorf("read the map %s: %w", bpf.ShuntMapMeterCounts, err)
	}
	for _, count := range perCPU {
		sum = sum.Plus(model.Traffic{Packets: count.Packets, Bytes: count.Bytes})
	}
	return sum, nil
}

// Keep makes those of the counters that do not exist, and deletes all others.
func (c *MeterCounts) Keep(ids []model.CounterID) error {
	var have []model.CounterID
	var id model.CounterID
	err := c.kernel.NextKey(nil, &id)
	for ; err == nil; err = c.kernel.NextKey(id, &id) {
		have = append(have, id)
	}
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		err = nil
	}
	for _, id := range set.Without(have, ids) {
		err = errors.Join(err, c.kernel.Delete(id))
	}
	for _, id := range set.Without(ids, have) {
		if err == nil {
			err = c.kernel.Update(id, make([]bpf.ShuntMeterCount, ebpf.MustPossibleCPU()), ebpf.UpdateNoExist)
		}
	}
	if err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapMeterCounts, err)
	}
	return nil
}

// hasMeterCounts reports whether a metering agent has counters under pinPath, which it may not have read yet.
func hasMeterCounts(pinPath string) bool {
	counts, err := OpenMeterCounts(pinPath)
	if err != nil {
		return false
	}
	defer counts.Close()
	return counts.kernel.NextKey(nil, new(model.CounterID)) == nil
}
