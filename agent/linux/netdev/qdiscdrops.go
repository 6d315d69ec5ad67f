package netdev

import (
	"fmt"

	"github.com/vishvananda/netlink"
)

// Qdisc names one by its device's index and its kind.
type Qdisc struct {
	Device int
	Kind   string
}

// RateLimitDrops returns how many packets each qdisc has dropped that polices what a device receives, or shapes what it
// sends.
func RateLimitDrops() (map[Qdisc]uint64, error) {
	qdiscs, err := Consistent(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("list the qdiscs: %w", err)
	}
	drops := map[Qdisc]uint64{}
	for _, qdisc := range qdiscs {
		kind, attrs := qdisc.Type(), qdisc.Attrs()
		if (kind == "ingress" || kind == "clsact" || kind == "htb") && attrs.Statistics != nil && attrs.Statistics.Queue != nil {
			drops[Qdisc{attrs.LinkIndex, kind}] = uint64(attrs.Statistics.Queue.Drops)
		}
	}
	return drops, nil
}
