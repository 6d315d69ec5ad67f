package plan

import (
	"strconv"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// The keys of a port's other_config that record its network, as the stock agent spells them.
const (
	configNetwork         = "net_uuid"
	configType            = "network_type"
	configPhysicalNetwork = "physical_network"
	configSegment         = "segmentation_id"
	configTag             = "tag"
	// noPhysicalNetwork is how Python prints a missing value.
	noPhysicalNetwork = "None"
)

// portConfig returns what is recorded on the network's ports. An empty value stands for an absent key.
func (n *network) portConfig() map[string]string {
	config := map[string]string{
		configNetwork:         string(n.id),
		configType:            string(n.Segment.Type),
		configPhysicalNetwork: noPhysicalNetwork,
		configSegment:         "",
		configTag:             strconv.Itoa(int(n.VLAN)),
	}
	if n.Segment.PhysicalNetwork != "" {
		config[configPhysicalNetwork] = n.Segment.PhysicalNetwork
	}
	if n.Segment.Type != model.NetworkFlat && n.Segment.Type != model.NetworkLocal {
		config[configSegment] = strconv.FormatUint(uint64(n.Segment.ID), 10)
	}
	return config
}

// recordedNetwork is the inverse of portConfig.
func recordedNetwork(config map[string]string) (networkKey, bool) {
	key := networkKey{model.NetworkID(config[configNetwork]), model.Segment{Type: model.NetworkType(config[configType])}}
	if name := config[configPhysicalNetwork]; name != noPhysicalNetwork {
		key.segment.PhysicalNetwork = name
	}
	if id, err := strconv.ParseUint(config[configSegment], 10, 32); err == nil {
		key.segment.ID = model.SegmentID(id)
	}
	return key, key.id != ""
}

// WasWired reports whether some agent has wired the port of an interface.
func WasWired(iface vswitch.Interface) bool { return iface.Port.OtherConfig[configNetwork] != "" }
