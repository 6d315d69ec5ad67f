package zones

import (
	"context"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// maxDump is the most connections that ovs-vswitchd is asked to list, in one reply of about 100 MB. A table that is
// larger fills too slowly to outrun a limit.
const maxDump = 500_000

// userspaceTable is the userspace datapath's own connection table.
type userspaceTable struct {
	datapath ovs.Conntrack
	db       *ovs.DB
	// bridge is the integration bridge, whose ports' tags are the zones.
	bridge string
}

func (t userspaceTable) usage(ctx context.Context) (count, capacity int, err error) {
	return t.datapath.Usage(ctx)
}

func (t userspaceTable) count(ctx context.Context, total int) (map[model.Zone]int, error) {
	held := map[model.Zone]int{}
	for _, iface := range t.db.Interfaces() {
		zone := model.Zone(iface.Port.Tag)
		if _, counted := held[zone]; counted || iface.Bridge != t.bridge || !isLocalVLAN(zone) {
			continue
		}
		count, err := t.datapath.Count(ctx, iface.Port.Tag)
		if err != nil {
			return nil, err
		}
		held[zone], total = count, total-count
	}
	held[0] = max(total, 0)
	return held, nil
}

// evict cannot delete connections one by one in good time. It deletes all those of the address that has opened the most,
// if they are most of the zone's.
func (t userspaceTable) evict(ctx context.Context, zone model.Zone, holds, _ int) error {
	if holds > maxDump {
		return nil
	}
	connections, err := t.datapath.Dump(ctx, model.LocalVLAN(zone))
	if err != nil {
		return err
	}
	opened := map[netip.Addr]int{}
	for _, c := range connections {
		opened[c.Source]++
		if opened[c.Source] > len(connections)/2 {
			return t.datapath.FlushAddress(ctx, c.Zone, c.Source)
		}
	}
	return nil
}
