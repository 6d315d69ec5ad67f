package flows

import "shunt/agent/policy"

// priorityDeny lies above every flow of tableInput that admits a port's packets.
const priorityDeny = 100

// Deny returns the flows that drop what a port sends if it meets m, whatever the port's rules say. Each packet is
// matched by itself. A condition on an address set or on source ports is taken to be met.
func Deny(p Port, m policy.Match) (flows []Flow) {
	for _, ip := range ipTypes {
		if m.Family != 0 && ip != ipTypeOf(m.Family) {
			continue
		}
		for _, ports := range portMasks(m.Destination.Ports) {
			flows = append(flows, flow(tableInput, priorityDeny, match{
				inPort: p.OFPort, ether: ip, protocol: m.Protocol, src: m.Source.Prefix, dst: m.Destination.Prefix,
				dstPort: ports, icmpType: m.ICMPType, icmpCode: m.ICMPCode,
			}))
		}
	}
	return flows
}
