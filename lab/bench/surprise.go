package bench

import (
	"context"
	"fmt"

	"shunt/lab"
)

// surpriseCookie marks the flows that the agents did not write, and leave alone.
const surpriseCookie = "cookie=0xbe"

// addSurprise has each node's OVS take one from the TTL of the datagrams to a port. Neither node can then confirm
// what it has predicted. The first node must be the sender's.
func (m *meter) addSurprise(ctx context.Context, port uint16) error {
	const firstTTL = 64
	for i, member := range m.cluster.Members {
		flow := fmt.Sprintf("%s,table=0,priority=65000,udp,udp_dst=%d,nw_ttl=%d,actions=mod_nw_ttl:%d,resubmit(,0)",
			surpriseCookie, port, firstTTL-i, firstTTL-i-1)
		if _, err := member.Run(ctx, "ovs-ofctl", "-O", "OpenFlow13", "add-flow", lab.IntegrationBridge, flow); err != nil {
			return err
		}
	}
	return nil
}

func (m *meter) removeSurprise(ctx context.Context) error {
	for _, member := range m.cluster.Members {
		if _, err := member.Run(ctx, "ovs-ofctl", "-O", "OpenFlow13", "del-flows", lab.IntegrationBridge, surpriseCookie+"/-1"); err != nil {
			return err
		}
	}
	return nil
}
