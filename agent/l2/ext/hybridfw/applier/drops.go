package applier

import (
	"context"

	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// CountDrops reads the counters of the ports' rules. It may be called from any goroutine.
func (*Extension) CountDrops(ctx context.Context, ports []model.PortID) (counts []model.DropCount, _ error) {
	for _, family := range Families() {
		saved, err := iptables.Describe(ctx, netns.Current, family)
		if err != nil {
			return nil, err
		}
		counts = append(counts, hybridfw.CountDrops(saved, family, ports)...)
	}
	return counts, nil
}
