//go:build e2e

package traffic_test

import (
	"slices"

	"shunt/lab"
)

// priorityTags shows what becomes of a frame from a flat network whose tag names no VLAN. The physical bridge strips
// an empty tag, and the frame passes. It keeps one with a priority, which the integration bridge drops, as it does
// under the stock agent. The cached flow ignores the priority, so each frame has to meet an empty cache. The fast path
// has a lease for the untagged frame all along, and must not change either verdict.
func (d *duel) priorityTags(dialogues []dialogue) {
	i := slices.IndexFunc(dialogues, func(ways dialogue) bool { return ways[0].from.name == "outside" })
	way := dialogues[i][0]
	tagged := func(priority byte) (arrived bool) {
		for _, member := range d.Members {
			d.Command(member.Namespace, "ovs-appctl", lab.EmptyCache)
		}
		a := d.packet(way, 64)
		d.Must(d.transmit(way.from, slices.Concat(a.frame[:12], []byte{0x81, 0, priority << 5, 0}, a.frame[12:])))
		for range 3 {
			d.deliver(way, d.packet(way, 64).keptSlow())
		}
		return slices.ContainsFunc(d.watch.take(a.number()), func(s sighting) bool { return s.at == way.to })
	}
	for _, position := range []string{"off", "on"} {
		if d.FastPath(position); position == "on" {
			d.awaitLease(way)
		}
		if empty, priority := tagged(0), tagged(5); !empty || priority {
			d.Errorf("%s, fast path %s: an empty tag arrives: %t, a priority tag: %t", way.name, position, empty, priority)
		}
	}
}
