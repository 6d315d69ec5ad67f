package ovs

import (
	"context"
	"fmt"
	"regexp"
	"strconv"

	"shunt/agent/model"
)

// PortCount is what a datapath has received from one of its ports, and what it has sent there.
type PortCount struct{ RxPackets, TxPackets, RxBytes, TxBytes uint64 }

// portCountPattern allows for the "?" that stands for a counter which a port lacks.
var portCountPattern = regexp.MustCompile(`port \d+: (\S+).*\n\s+RX packets:(\S+).*\n\s+TX packets:(\S+).*\n.*\n\s+RX bytes:(\S+).*TX bytes:(\S+)`)

// PortCounts returns the counters of a datapath's ports, by their names.
func (s *Switchd) PortCounts(ctx context.Context, datapath model.Datapath) (map[string]PortCount, error) {
	shown, err := s.Call(ctx, "dpctl/show", "-s", fmt.Sprintf("%s@ovs-%[1]s", datapath))
	if err != nil {
		return nil, fmt.Errorf("read the ports' counters: %w", err)
	}
	number := func(text string) uint64 {
		n, _ := strconv.ParseUint(text, 10, 64)
		return n
	}
	counts := map[string]PortCount{}
	for _, port := range portCountPattern.FindAllStringSubmatch(shown, -1) {
		counts[port[1]] = PortCount{number(port[2]), number(port[3]), number(port[4]), number(port[5])}
	}
	return counts, nil
}
