package trace

import (
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// outlets returns the ports to which the datapath outputs a local port's packets. A trunk's parent and subports are
// patch ports, which the datapath does not have: their packets end at the guest's device on the trunk's bridge.
func (n *node) outlets(device string) []ovs.Attachment {
	inner, _ := n.attachment(device)
	for innerPrefix, outerPrefix := range map[string]string{"tpi-": "tpt-", "spi-": "spt-"} {
		if id, found := strings.CutPrefix(device, innerPrefix); found {
			outer, _ := n.attachment(outerPrefix + id)
			return slices.DeleteFunc(slices.Clone(n.attachments), func(a ovs.Attachment) bool { return a.Bridge != outer.Bridge || !a.IsUplink() })
		}
	}
	return []ovs.Attachment{inner}
}

// bridged reports whether a port is plugged through a Linux bridge. A trunk's parent has its veth in the trunk's bridge.
func (n *node) bridged(id model.PortID) bool {
	_, found := n.attachment(id.SwitchVeth())
	return found
}

// tunnels returns the tunnel ports that can carry a segment. Their names begin with their type.
func (n *node) tunnels(segment model.Segment) []ovs.Attachment {
	return slices.DeleteFunc(slices.Clone(n.attachments), func(a ovs.Attachment) bool {
		return !a.Peer.IsValid() || a.Bridge != n.wiring.Settings.Tunnels.Bridge || !strings.HasPrefix(a.Name, string(segment.Type)+"-")
	})
}

var tunnelIDNames = map[model.NetworkType]string{model.NetworkVXLAN: "VXLAN", model.NetworkGRE: "GRE key", model.NetworkGeneve: "Geneve"}
