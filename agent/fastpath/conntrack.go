package fastpath

import (
	"context"
	"errors"
	"slices"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/maps"
)

// usesKernelConntrack reports whether the firewall's connections are in the kernel's table, rather than in that of
// the userspace datapath or in none.
func (s *Switch) usesKernelConntrack() bool {
	settings := s.config.Settings
	return settings.Firewall == model.HybridFirewall ||
		settings.Firewall == model.OVSFirewall && settings.OVS.Datapath == model.KernelDatapath
}

func (s *Switch) tuneConntrack(ctx context.Context) error {
	switch firewall := s.config.Settings.Firewall; {
	case s.usesKernelConntrack():
		return conntrack.TolerateBypass(firewall == model.HybridFirewall)
	case firewall == model.OVSFirewall:
		_, err := s.config.Switchd.Call(ctx, "dpctl/ct-disable-tcp-seq-chk", "netdev@ovs-netdev")
		return err
	default:
		return nil
	}
}

// expire shortens the life of reset connections. The userspace datapath's conntrack believes an RST by itself.
func (s *Switch) expire(resets []maps.Reset) {
	if len(resets) == 0 || !s.usesKernelConntrack() {
		return
	}
	networks := map[maps.NetworkKey]*writtenNetwork{}
	for id, n := range s.written.networks {
		networks[maps.KeyOf(id)] = n
	}
	var table conntrack.Table
	defer table.Close()
	var err error
	for _, reset := range resets {
		for _, passage := range slices.Compact([]maps.Passage{reset.In, reset.Out}) {
			for zone := range s.zonesOf(passage, networks[passage.Network]) {
				err = errors.Join(err, expire(&table, zone, passage))
			}
		}
	}
	if err != nil {
		s.log.Warn("reset connections stay in conntrack until they time out", "error", err)
	}
}

func expire(table *conntrack.Table, zone model.Zone, passage maps.Passage) error {
	entry, found, err := table.Get(zone, model.Tuple{Protocol: model.TCP, Source: passage.Source, Destination: passage.Destination})
	if !found {
		return err
	}
	return table.Update(entry, conntrack.Change{Timeout: 10 * time.Second})
}

// zonesOf returns the zones of the filtered ports at either end of a passage.
func (s *Switch) zonesOf(passage maps.Passage, n *writtenNetwork) map[model.Zone]bool {
	if n == nil {
		return nil
	}
	atAnEnd := func(source model.AddressPair) bool {
		return source.Prefix.Contains(passage.Source.Addr()) || source.Prefix.Contains(passage.Destination.Addr())
	}
	zones := map[model.Zone]bool{}
	for id, entry := range n.ports {
		if zone := s.ports[id].Zone; zone != 0 && entry.Filtered && slices.ContainsFunc(entry.sources, atAnEnd) {
			zones[zone] = true
		}
	}
	return zones
}
