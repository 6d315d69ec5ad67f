package bench

import (
	"context"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"

	"shunt/lab"
)

func awaitNativeXDP(ctx context.Context, member *lab.Member) error {
	return lab.Await(ctx, func() error {
		uplink, err := member.Link(lab.UnderlayNIC)
		if err != nil {
			return err
		}
		if xdp := uplink.Attrs().Xdp; xdp == nil || xdp.AttachMode != nl.XDP_ATTACHED_DRV {
			return fmt.Errorf("the uplink of %s has no native XDP", member.Name)
		}
		return nil
	})
}

// queuedAt returns the number of frames that have passed the root qdisc of an end's device.
func queuedAt(at end) (uint64, error) {
	device, err := at.node.Link(at.device)
	if err != nil {
		return 0, err
	}
	qdiscs, err := at.node.Netlink.QdiscList(device)
	for _, qdisc := range qdiscs {
		if attrs := qdisc.Attrs(); attrs.Parent == netlink.HANDLE_ROOT && attrs.Statistics != nil && attrs.Statistics.Basic != nil {
			return uint64(attrs.Statistics.Basic.Packets), nil
		}
	}
	return 0, err
}
