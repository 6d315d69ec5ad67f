package l2

import (
	"context"
	"slices"

	"shunt/agent/host"
	"shunt/agent/model"
	"shunt/maps"
)

// usesKernelConntrack reports whether the firewall's connections are in the kernel's table, rather than in that of
// the userspace datapath or in none.
func (f *accelerator) usesKernelConntrack() bool {
	settings := f.agent.settings
	return settings.Firewall == model.HybridFirewall ||
		settings.Firewall == model.OVSFirewall && settings.OVS.Datapath == model.KernelDatapath
}

func (f *accelerator) tuneConntrack(ctx context.Context) error {
	switch firewall := f.agent.settings.Firewall; {
	case f.usesKernelConntrack():
		return host.TolerateBypass(firewall == model.HybridFirewall)
	case firewall == model.OVSFirewall:
		_, err := f.agent.switchd.Call(ctx, "dpctl/ct-disable-tcp-seq-chk", "netdev@ovs-netdev")
		return err
	default:
		return nil
	}
}

// expire shortens the life of reset connections. The userspace datapath's conntrack believes an RST by itself.
func (f *accelerator) expire(resets []maps.Reset) {
	if len(resets) == 0 || !f.usesKernelConntrack() {
		return
	}
	networks := map[maps.NetworkKey]*fastNetwork{}
	for id, n := range f.compiled.networks {
		networks[maps.KeyOf(id)] = n
	}
	var connections []host.TCPConnection
	for _, reset := range resets {
		for _, passage := range slices.Compact([]maps.Passage{reset.In, reset.Out}) {
			for zone := range f.zonesOf(passage, networks[passage.Network]) {
				connections = append(connections, host.TCPConnection{Zone: zone, Source: passage.Source, Destination: passage.Destination})
			}
		}
	}
	if err := host.ExpireConnections(connections); err != nil {
		f.agent.log.Warn("reset connections stay in conntrack until they time out", "error", err)
	}
}

// zonesOf returns the zones of the filtered ports at either end of a passage.
func (f *accelerator) zonesOf(passage maps.Passage, n *fastNetwork) (zones set[model.Zone]) {
	if n == nil {
		return nil
	}
	atAnEnd := func(source model.AddressPair) bool {
		return source.Prefix.Contains(passage.Source.Addr()) || source.Prefix.Contains(passage.Destination.Addr())
	}
	for entry := range n.ports {
		if p := f.agent.ports[entry.ID]; p != nil && p.network != nil && entry.Filtered && slices.ContainsFunc(entry.sources, atAnEnd) {
			if zone := f.agent.conntrackZone(p); zone != 0 {
				zones.add(zone)
			}
		}
	}
	return zones
}
