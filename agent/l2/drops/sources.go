package drops

import (
	"context"
	"fmt"
	"log/slog"

	"shunt/agent/l2/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
	"shunt/flows"
)

type portPlans = map[model.PortID]plan.Port

// NewCounter returns a counter that knows no port, and reads nothing before ReadFrom.
func NewCounter(log *slog.Logger) *Counter {
	return &Counter{log: log, ports: portPlans{}, wanted: make(chan struct{}, 1), read: make(chan struct{})}
}

// ReadFrom names the integration bridge, and what else drops packets. It comes before Run.
func (c *Counter) ReadFrom(switchd *ovs.Switchd, name string, others []Source) {
	b := bridge{switchd, name}
	c.sources = []*source{{count: b.countFlows, inFlows: true}, {count: b.countMeters}, {count: countQdiscs}}
	for _, other := range others {
		c.sources = append(c.sources, &source{count: func(ctx context.Context, ports portPlans) ([]model.DropCount, error) {
			return other.CountDrops(ctx, set.Sorted(ports))
		}})
	}
}

type bridge struct {
	switchd *ovs.Switchd
	name    string
}

func (b bridge) countFlows(ctx context.Context, ports portPlans) (counts []model.DropCount, _ error) {
	byNumber := make(map[model.OFPort]model.PortID, len(ports))
	for id, p := range ports {
		byNumber[p.Device.OFPort] = id
	}
	read, err := b.switchd.FlowCounts(ctx, b.name, flows.TableDropped)
	for _, flow := range read {
		if number, reason, ok := flows.Counted(flow.Priority, flow.Registers); ok && flow.Packets > 0 {
			counts = append(counts, model.DropCount{Counter: fmt.Sprint(number, reason), Port: byNumber[number], Reason: reason, Packets: flow.Packets})
		}
	}
	return counts, err
}

func (b bridge) countMeters(ctx context.Context, ports portPlans) (counts []model.DropCount, err error) {
	var dropped map[flows.MeterID]uint64
	for id, p := range ports {
		meters := p.Device.RecordedMeters()
		for _, meter := range meters.All() {
			if *meter == 0 {
				continue
			}
			if dropped == nil {
				if dropped, err = b.switchd.MeterDrops(ctx, b.name); err != nil {
					return nil, err
				}
			}
			counts = append(counts, model.DropCount{Counter: fmt.Sprint(*meter), Port: id, Reason: model.DropRateLimit, Packets: dropped[*meter]})
		}
	}
	return counts, nil
}

// countQdiscs reads the policers and shapers that OVS has put on the ports' devices.
func countQdiscs(_ context.Context, ports portPlans) (counts []model.DropCount, _ error) {
	limited := map[int]model.PortID{}
	for id, p := range ports {
		if p.IsWired() && p.Wired.QoS.Limited() && p.Device.Index != 0 {
			limited[p.Device.Index] = id
		}
	}
	if len(limited) == 0 {
		return nil, nil
	}
	read, err := netdev.RateLimitDrops()
	for qdisc, packets := range read {
		if id, ok := limited[qdisc.Device]; ok {
			counts = append(counts, model.DropCount{Counter: fmt.Sprint(qdisc), Port: id, Reason: model.DropRateLimit, Packets: packets})
		}
	}
	return counts, err
}
