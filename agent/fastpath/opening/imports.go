package opening

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

// importBatch is how many connections are imported between two rounds' chances to run.
const importBatch = 1024

// untrustedZone is a settled zone whose connections have to be imported.
type untrustedZone struct {
	epoch uint32
	own   Tracked
}

func (k *Keeper) untrusted() map[model.Zone]untrustedZone {
	k.mu.Lock()
	defer k.mu.Unlock()
	zones := map[model.Zone]untrustedZone{}
	for zone, own := range k.settled {
		if epoch, trusted := k.handOver.Epoch(zone); !trusted && k.obstruction() == "" {
			zones[zone] = untrustedZone{epoch, own}
		}
	}
	return zones
}

// importZones reads conntrack once for all zones that wait for it. It then rests, so that a large table and many new
// ports cannot keep it busy.
func (k *Keeper) importZones(ctx context.Context) {
	zones := k.untrusted()
	if len(zones) == 0 {
		return
	}
	began := time.Now()
	err := k.importFrom(zones)
	k.mu.Lock()
	k.importFailure = err
	k.mu.Unlock()
	rest(ctx, began)
}

// rest waits twice as long as some work has taken, and reports whether ctx still runs.
func rest(ctx context.Context, began time.Time) bool {
	select {
	case <-ctx.Done():
	case <-time.After(2 * time.Since(began)):
	}
	return ctx.Err() == nil
}

func (k *Keeper) importFrom(zones map[model.Zone]untrustedZone) error {
	var table conntrack.Table
	defer table.Close()
	networkOf := map[model.Zone]model.Zone{}
	for zone, z := range zones {
		for tracked := range z.own {
			networkOf[tracked] = zone
		}
	}
	entries, err := table.Find(func(e conntrack.Entry) bool {
		atAnEnd := func(p netip.Prefix) bool {
			return p.Contains(e.Original.Source.Addr()) || p.Contains(e.Original.Destination.Addr())
		}
		return e.Original.Protocol == model.UDP && slices.ContainsFunc(zones[networkOf[e.Zone]].own[e.Zone], atAnEnd)
	})
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(entries, importBatch) {
		if err := k.importEntries(batch, zones, networkOf); err != nil {
			return err
		}
	}
	for zone, z := range zones {
		k.handOver.Trust(zone, z.epoch)
	}
	return nil
}

// importEntries leaves out the zones that have been released since the dump began. Their entries may have been flushed.
func (k *Keeper) importEntries(entries []conntrack.Entry, zones map[model.Zone]untrustedZone, networkOf map[model.Zone]model.Zone) error {
	k.work.Lock()
	defer k.work.Unlock()
	for _, entry := range entries {
		zone := networkOf[entry.Zone]
		if epoch, _ := k.handOver.Epoch(zone); epoch != zones[zone].epoch {
			continue
		}
		if err := k.programs.Import(zone, entry, k.handOver.Timeouts); err != nil {
			return err
		}
	}
	return nil
}
