package config

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
)

// ResourceProviders returns the capacity that an L2 agent with these settings offers.
func (c *Config) ResourceProviders(node model.SwitchSettings) (model.ResourceProviders, error) {
	r := c.reader()
	bandwidths := r.option("ovs", "resource_provider_bandwidths")
	undirected := r.option("ovs", "resource_provider_packet_processing_without_direction")
	providers := model.ResourceProviders{
		Bandwidths:            bandwidths.directedCapacities(""),
		PacketRates:           r.option("ovs", "resource_provider_packet_processing_with_direction").directedCapacities(node.Host),
		UndirectedPacketRates: map[string]*int{},
		BandwidthInventory:    r.option("ovs", "resource_provider_inventory_defaults").inventory(),
		PacketRateInventory:   r.option("ovs", "resource_provider_packet_processing_inventory_defaults").inventory(),
		Hypervisors:           map[string]string{},
	}
	for name, rates := range undirected.capacities("NAME:RATE", node.Host) {
		providers.UndirectedPacketRates[name] = rates[0]
	}
	if len(providers.PacketRates) > 0 && len(providers.UndirectedPacketRates) > 0 {
		undirected.fail("cannot be combined with resource_provider_packet_processing_with_direction")
	}
	// A server from before that provider came ignores its hypervisor.
	devices := append(slices.Collect(maps.Values(node.BridgeMappings)), r.option("ml2", "tunnelled_network_rp_name").line())
	for name := range providers.Bandwidths {
		if !slices.Contains(devices, name) {
			bandwidths.reject(name, "a bridge of bridge_mappings")
		}
	}
	named := r.option("ovs", "resource_provider_hypervisors").dict()
	fallback := r.option("ovs", "resource_provider_default_hypervisor").line()
	if fallback == "" && r.err() == nil {
		// Scheduling depends on the name only where something is offered, so no other node waits for a name server.
		resolver := hostsFile
		if len(providers.Bandwidths) > 0 {
			resolver = net.DefaultResolver
		}
		fallback = qualify(resolver, c.hostname)
	}
	for _, device := range devices {
		providers.Hypervisors[device] = cmp.Or(named[device], fallback, c.hostname)
	}
	return providers, r.err()
}

// hostsFile resolves names by /etc/hosts alone.
var hostsFile = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported }}

// qualify returns the name under which libvirt, and so Placement, knows a machine.
func qualify(resolver *net.Resolver, hostname string) string {
	if strings.Contains(hostname, ".") || strings.HasPrefix(hostname, "localhost") {
		return hostname
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	canonical, err := resolver.LookupCNAME(ctx, hostname)
	if err != nil || strings.HasPrefix(canonical, "localhost") {
		return hostname
	}
	return strings.TrimSuffix(canonical, ".")
}

func (o option) directedCapacities(unnamed string) map[string]model.DirectedCapacity {
	capacities := map[string]model.DirectedCapacity{}
	for name, rates := range o.capacities("NAME:EGRESS:INGRESS", unnamed) {
		capacities[name] = model.DirectedCapacity{Egress: rates[0], Ingress: rates[1]}
	}
	return capacities
}

// capacities reads a list whose entries look like form. Any part of one may be left empty.
func (o option) capacities(form, unnamed string) map[string][]*int {
	count := strings.Count(form, ":")
	capacities := map[string][]*int{}
	for _, entry := range o.entries() {
		parts := strings.Split(entry, ":")
		if len(parts) != 1 && len(parts) != 1+count {
			o.reject(entry, form)
			continue
		}
		name := cmp.Or(parts[0], unnamed)
		if capacities[name] != nil {
			o.fail("%q is listed twice", name)
		}
		capacities[name] = make([]*int, count)
		for i, rate := range parts[1:] {
			if rate != "" {
				capacities[name][i] = new(o.part(rate).integer(0, math.MaxInt))
			}
		}
	}
	return capacities
}

func (o option) inventory() map[string]float64 {
	inventory := map[string]float64{}
	for name, written := range o.dict() {
		if o.part(name).choice("allocation_ratio", "min_unit", "max_unit", "reserved", "step_size") != "allocation_ratio" {
			inventory[name] = float64(o.part(written).integer(0, math.MaxInt32))
			continue
		}
		ratio, err := strconv.ParseFloat(written, 64)
		if inRange := ratio >= 0 && ratio <= math.MaxFloat32; err != nil || !inRange {
			o.reject(written, "an allocation_ratio of 0 or more")
		}
		inventory[name] = ratio
	}
	return inventory
}
