package loader

import (
	"errors"
	"fmt"
	"iter"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// The limits on the number of buckets. The most hold 1.8 million connections in 192 MiB.
const minBuckets, maxBuckets = 1 << 6, 1 << 18

// bucketsFor sizes the table so that it is about half full with that many connections.
func bucketsFor(connections int) uint32 {
	return uint32(min(max(1<<bits.Len(uint(max(connections, 1)-1)/4), minBuckets), maxBuckets))
}

// Connections is the programs' table of opened connections, mapped into memory. It does not depend on the build that
// made it, and stays usable after its pins have gone. Goroutines and processes may share it.
type Connections struct {
	buckets []bpf.ShuntBucket
	// due has a byte for each bucket, for the zones of networks, and then the same for those of routers.
	due     []uint64
	zones   []bpf.ShuntZoneState
	opening *bpf.ShuntOpening
	// portZones is a hash map, and so is read by system calls.
	portZones *ebpf.Map
	mappings
}

// OpenConnections returns ErrNotLoaded if no table is pinned.
func OpenConnections(pinPath string) (*Connections, error) {
	kernel := map[string]*ebpf.Map{}
	for _, name := range []string{bpf.ShuntMapConnections, bpf.ShuntMapDueBuckets, bpf.ShuntMapZones, bpf.ShuntMapOpening, bpf.ShuntMapPortZones} {
		m, err := openPinned(pinPath, name)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		kernel[name] = m
	}
	return mapConnections(kernel)
}

// Connections maps the table of these programs.
func (f *FastPath) Connections() (*Connections, error) { return mapConnections(f.collection.Maps) }

func mapConnections(kernel map[string]*ebpf.Map) (*Connections, error) {
	c := new(Connections)
	var errs [5]error
	var opening []bpf.ShuntOpening
	c.buckets, errs[0] = mapArray[bpf.ShuntBucket](&c.mappings, kernel[bpf.ShuntMapConnections])
	c.due, errs[1] = mapArray[uint64](&c.mappings, kernel[bpf.ShuntMapDueBuckets])
	c.zones, errs[2] = mapArray[bpf.ShuntZoneState](&c.mappings, kernel[bpf.ShuntMapZones])
	opening, errs[3] = mapArray[bpf.ShuntOpening](&c.mappings, kernel[bpf.ShuntMapOpening])
	c.portZones, errs[4] = kernel[bpf.ShuntMapPortZones].Clone()
	if err := errors.Join(errs[:]...); err != nil {
		c.Close()
		return nil, fmt.Errorf("read the table of connections: %w", err)
	}
	c.opening = &opening[0]
	return c, nil
}

// Close ends every use of the table.
func (c *Connections) Close() {
	c.unmap()
	c.portZones.Close()
	*c = Connections{}
}

// Terms are those on which connections open.
type Terms struct {
	Hint model.Hint
	// Hybrid says that the firewall has a zone for each port.
	Hybrid bool
	// Quota is how many connections that conntrack lacks each zone may have.
	Quota int
	// FirstPort and LastPort bound the outer source ports of VXLAN. The last is not used.
	FirstPort, LastPort uint16
	Timeouts            conntrack.Timeouts
}

// SetTerms tells the programs the terms.
func (c *Connections) SetTerms(t Terms) {
	o := c.opening
	o.Hint, o.Quota, o.FirstPort, o.PortCount = uint32(t.Hint), int32(t.Quota), t.FirstPort, t.LastPort-t.FirstPort
	var portZones uint32
	if t.Hybrid {
		portZones = 1
	}
	o.PortZones = portZones
	for state := range o.Timeouts {
		// The programs compare times that wrap round.
		o.Timeouts[state] = maps.Coarse(min(timeoutIn(maps.State(state), t.Timeouts), 100*24*time.Hour))
	}
}

// OpenFor lets connections open for a few seconds at most. Afterwards OVS has the last word on those that are open.
func (c *Connections) OpenFor(d time.Duration) { grant(&c.opening.Until, d) }

func grant(until *uint32, d time.Duration) {
	if d <= 0 {
		d = -time.Second
	}
	atomic.StoreUint32(until, maps.Coarse(monotonic()+d))
}

func isGranted(until *uint32) bool {
	return atomic.LoadUint32(until)-maps.Coarse(monotonic()) < maps.Coarse(10*time.Second)
}

// SetDormant spares packets their hints and stamps, or ends that. It is for a table whose networks have all been
// released, and they all have to be read again afterwards.
func (c *Connections) SetDormant(dormant bool) {
	if dormant {
		atomic.StoreUint32(&c.opening.Dormant, 1)
	} else if atomic.SwapUint32(&c.opening.Dormant, 0) != 0 {
		for zone := range maps.RouterZone(0) {
			c.Distrust(zone)
		}
	}
}

// IsOpening reports whether the time that OpenFor has given still runs.
func (c *Connections) IsOpening() bool { return isGranted(&c.opening.Until) }

// Untracked counts the open connections that conntrack lacks, in the zones given and in all routers.
func (c *Connections) Untracked(zones iter.Seq[model.Zone]) (count int) {
	for zone := range zones {
		count += int(atomic.LoadInt32(&c.zones[zone].Untracked))
	}
	for zone := range c.routerZones() {
		count += int(atomic.LoadInt32(&c.zones[zone].Untracked))
	}
	return count
}

// routerZones yields the zones that stand for a router, or have. Slots are handed out from the lowest.
func (c *Connections) routerZones() iter.Seq[model.Zone] {
	return func(yield func(model.Zone) bool) {
		zone := maps.RouterZone(maps.Slot(bpf.ShuntSlotSLOT_FIRST_FREE))
		for int(zone) < len(c.zones) && atomic.LoadUint32(&c.zones[zone].Router) != 0 && yield(zone) {
			zone++
		}
	}
}

// isUsed reports whether a connection has opened in a zone since that was last released.
func (c *Connections) isUsed(zone model.Zone) bool {
	return atomic.LoadUint32(&c.zones[zone].Opened) != atomic.LoadUint32(&c.zones[zone].Released)
}

// SetDetour says whether a zone's network has a local port without hooks that may pass on replies.
func (c *Connections) SetDetour(zone model.Zone, has bool) { c.zones[zone].HasDetour = has }

// Distrust stops connections from opening in a zone until conntrack has been read again.
func (c *Connections) Distrust(zone model.Zone) { atomic.AddUint32(&c.zones[zone].Epoch, 1) }

// Epoch returns what Trust needs, and whether that has been called since the last Distrust.
func (c *Connections) Epoch(zone model.Zone) (epoch uint32, trusted bool) {
	epoch = atomic.LoadUint32(&c.zones[zone].Epoch)
	return epoch, atomic.LoadUint32(&c.zones[zone].ReadyIn) == epoch+1
}

// Trust says that the zone's UDP connections have been imported, from a dump that began in that epoch.
func (c *Connections) Trust(zone model.Zone, epoch uint32) {
	atomic.StoreUint32(&c.zones[zone].ReadyIn, epoch+1)
}

// A slot is an entry of the table, with the connection that it held when it was read.
type slot struct {
	maps.Opened
	bucket, way int
	status      bpf.ShuntStatus
}

func (c *Connections) statusWord(bucket, way int) *uint64 {
	return (*uint64)(unsafe.Pointer(&c.buckets[bucket].Status[way]))
}

func (c *Connections) status(bucket, way int) bpf.ShuntStatus {
	word := atomic.LoadUint64(c.statusWord(bucket, way))
	return *(*bpf.ShuntStatus)(unsafe.Pointer(&word))
}

func (c *Connections) swap(s slot, old, next bpf.ShuntStatus) bool {
	return atomic.CompareAndSwapUint64(c.statusWord(s.bucket, s.way), *(*uint64)(unsafe.Pointer(&old)), *(*uint64)(unsafe.Pointer(&next)))
}

// A filter picks entries before they are decoded, which takes far longer.
type filter func(bpf.ShuntStatus, *bpf.ShuntConnection) bool

func everyEntry(bpf.ShuntStatus, *bpf.ShuntConnection) bool { return true }

func openEntry(status bpf.ShuntStatus, _ *bpf.ShuntConnection) bool { return isOpen(status) }

// visit shows see the entries of a bucket that are in use, and that wanted picks.
func (c *Connections) visit(bucket int, now time.Duration, wanted filter, see func(slot)) {
	// Most buckets are empty, and a pass over the table is mostly this.
	if s := (*[bucketWays]uint64)(unsafe.Pointer(&c.buckets[bucket].Status)); s[0]|s[1]|s[2]|s[3]|s[4]|s[5]|s[6] != 0 {
		c.visitWays(bucket, now, wanted, see)
	}
}

const bucketWays = len(bpf.ShuntBucket{}.Status)

func (c *Connections) visitWays(bucket int, now time.Duration, wanted filter, see func(slot)) {
	for way := range bucketWays {
		status := c.status(bucket, way)
		if maps.State(status.State) < maps.Closed || !wanted(status, &c.buckets[bucket].Connection[way]) {
			continue
		}
		opened := maps.DecodeOpened(status, &c.buckets[bucket].Connection[way], now)
		// Otherwise the entry has gone to another connection meanwhile.
		if again := c.status(bucket, way); again.Tag == status.Tag && maps.State(again.State) >= maps.Closed {
			see(slot{opened, bucket, way, status})
		}
	}
}

func isOpen(status bpf.ShuntStatus) bool { return maps.State(status.State) > maps.Reset }

// live shows see the open connections of a bucket that have not expired.
func (c *Connections) live(bucket int, now time.Duration, see func(maps.Opened)) {
	c.visit(bucket, now, openEntry, func(s slot) {
		if maps.Coarse(s.Idle) <= c.opening.Timeouts[s.State] {
			see(s.Opened)
		}
	})
}

// Each shows see every open connection.
func (c *Connections) Each(see func(maps.Opened)) {
	now := monotonic()
	for bucket := range c.buckets {
		c.live(bucket, now, see)
	}
}

// Sample returns a few open connections, and among them the last to open in a zone unless that has ended.
func (c *Connections) Sample(zone model.Zone) (sample []maps.Opened) {
	c.live(int(c.zones[zone].Newest)%len(c.buckets), monotonic(), func(o maps.Opened) { sample = append(sample, o) })
	return sample
}

// Capacity returns the number of entries.
func (c *Connections) Capacity() int { return len(c.buckets) * bucketWays }

// Import puts a UDP connection that conntrack has into a network's zone of the table, where there is room. In any case
// it does not open.
func (f *FastPath) Import(zone model.Zone, entry conntrack.Entry, timeouts conntrack.Timeouts) error {
	c := maps.Opened{Zone: zone, Tuple: entry.Original, State: maps.UDPUnreplied, Tracked: entry.Timeout}
	if entry.Assured {
		c.State = maps.UDPStream
	} else if entry.Replied {
		c.State = maps.UDPReplied
	}
	c.Idle = max(0, timeoutIn(c.State, timeouts)-entry.Timeout-time.Second)
	// The slow path asks more of these than their role, which is all that a hint says. The hybrid firewall's, in their
	// ports' zones, may have marks. Without a state they only leave a stamp.
	if entry.Labelled || entry.Expected || entry.Helped || entry.Zone != zone {
		c.State = bpf.ShuntStateSTATE_FREE
	}
	return runImport(f.collection.Programs[bpf.ShuntProgShuntImport], c)
}

func runImport(program *ebpf.Program, c maps.Opened) error {
	input := maps.CompileImport(c, monotonic())
	data := unsafe.Slice((*byte)(unsafe.Pointer(&input)), unsafe.Sizeof(input))
	if _, err := program.Run(&ebpf.RunOptions{Data: data}); err != nil {
		return fmt.Errorf("import a connection from conntrack: %w", err)
	}
	return nil
}
