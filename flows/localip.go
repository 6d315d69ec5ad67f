package flows

import (
	"net/netip"

	"shunt/agent/model"
)

// A local IP is translated outside both ports' firewalls: a request before it meets the client's rules, and a reply
// after it has met them. Rules and conntrack thus see a plain connection between the two ports' own addresses.
//
// Static NAT learns, from each packet that a client sends to the server, under which address it has asked. That includes
// the server's own, so a connection that takes over the ports of an earlier one is not mistaken for it.

const (
	// askedLimit is the most flows that static NAT learns in one table for one network.
	askedLimit = 1 << 16
	// These are the seconds that such a flow lasts without a packet: one of a TCP connection that is open, one of a client,
	// and any other. A connection whose flow has ended, or has found no room, goes by that of its client and protocol.
	streamLifetime, clientLifetime, askedLifetime = 3600, 1<<16 - 1, 30

	echoReply, echoRequest uint8 = 0, 8
)

// LocalIPOwner returns the flows that keep the node from hearing the ARP of a local IP's real owner on another node,
// which would draw the clients away. The server alone may reach that owner.
func LocalIPOwner(server Port, l model.LocalIP) []Flow {
	heard := match{unset: regAsked, vlan: tagged(server.VLAN), ether: arp, src: host(l.Address)}
	toServer := heard
	toServer.dst = host(l.FixedIP)
	return []Flow{
		flow(tableClassify, priorityToLocalIP, toServer, setAsked(), resubmit(tableClassify)),
		flow(tableClassify, priorityLocalIPOwner, heard),
	}
}

// LocalIP returns the flows by which a client reaches a server under a local IP. Conntrack translates unless static is
// set or the bridge filters either port, since the firewall has the network's zone for itself.
func (b Integration) LocalIP(client, server Port, l model.LocalIP, static bool) []Flow {
	question := match{inPort: client.OFPort, ether: arp, arpRequest: true, dst: host(l.Address)}
	flows := []Flow{flow(tableClassify, priorityToLocalIP, question, answerARP(server.MAC, l.Address)...)}
	if static || b.Filters(client) || b.Filters(server) {
		return append(append(flows, staticRequests(client, server, l)...), b.staticReplies(client, server, l.FixedIP)...)
	}
	return append(flows, trackedNAT(client, server, l)...)
}

func setAsked() action { return actionf("set_field:1->reg%d", regAsked) }

func setClient(client Port) action { return actionf("set_field:%d->reg%d", client.OFPort, regClient) }

func trackedNAT(client, server Port, l model.LocalIP) []Flow {
	flows := []Flow{
		flow(tableTranslated, priorityDefault, match{}, "ct_clear", resubmit(tableClassify)),
		flow(tableClassify, priorityToLocalIP, match{unset: regAsked, inPort: client.OFPort, ether: ipv4, dst: host(l.Address)},
			setAsked(), setDestinationMAC(server.MAC), actionf("ct(commit,table=%d,zone=%d,nat(dst=%s))", tableTranslated, client.VLAN, l.FixedIP)),
	}
	for _, address := range client.macs() {
		reply := match{unset: regClient, inPort: server.OFPort, dstMAC: mac(address), ether: ipv4, src: host(l.FixedIP)}
		flows = append(flows, flow(tableClassify, priorityFromLocalIP, reply,
			setClient(client), actionf("ct(table=%d,zone=%d,nat)", tableTranslated, client.VLAN)))
	}
	return flows
}

func staticRequests(client, server Port, l model.LocalIP) (flows []Flow) {
	for _, asked := range []netip.Addr{l.Address, l.FixedIP} {
		learn := func(table TableID, lifetime int, more string) action {
			return actionf("learn(table=%d,priority=%d,idle_timeout=%d,cookie=%#x,limit=%d,"+
				"reg%d=%d,eth_type=0x800,ip_src=%s,NXM_OF_IP_DST[]=NXM_OF_IP_SRC[],%sload:%#x->NXM_OF_IP_SRC[])",
				table, priorityEntry, lifetime, learnedCookieOf(client.VLAN), askedLimit, regClient, client.OFPort, l.FixedIP, more, asked.AsSlice())
		}
		request := func(m match, actions ...action) {
			actions = append(actions, learn(tableAskedLast, clientLifetime, "NXM_OF_IP_PROTO[],"), setAsked())
			if asked != l.FixedIP {
				// A hint is about a connection with the address's real owner, so conntrack has to judge this one.
				actions = append(actions, setDestinationMAC(server.MAC), actionf("set_field:%s->ip_dst", l.FixedIP), actionf("set_field:0->reg%d", regRole))
			}
			m.unset, m.inPort, m.ether, m.dst = regAsked, client.OFPort, ipv4, host(asked)
			flows = append(flows, flow(tableClassify, priorityToLocalIP, m, append(actions, resubmit(tableClassify))...))
		}
		if asked == l.FixedIP {
			// The client's answer to the server's own ping asks nothing. Fragments show no type.
			request(match{protocol: model.ICMP, fragment: noFragment, icmpType: new(echoRequest)})
			request(match{protocol: model.ICMP, fragment: anyFragment})
		} else {
			request(match{protocol: model.ICMP})
		}
		request(match{protocol: model.UDP},
			learn(tableAskedByPorts, askedLifetime, "nw_proto=17,NXM_OF_UDP_SRC[]=NXM_OF_UDP_DST[],NXM_OF_UDP_DST[]=NXM_OF_UDP_SRC[],"))
		request(match{protocol: model.TCP}, learn(tableAskedByPorts, streamLifetime, string(actionf(
			"fin_idle_timeout=%d,nw_proto=6,NXM_OF_TCP_SRC[]=NXM_OF_TCP_DST[],NXM_OF_TCP_DST[]=NXM_OF_TCP_SRC[],", askedLifetime))))
	}
	return flows
}

// staticReplies returns the flows that look a reply up behind the last firewall on its way. A packet that opens a
// connection is no reply, and must be committed as it is.
func (b Integration) staticReplies(client, server Port, fixed netip.Addr) (flows []Flow) {
	table, rank, state := tableClassify, priorityFromLocalIP, ctState("")
	switch {
	case b.Filters(client):
		table, rank, state = tableDeliver, priorityRestoreLocalIP, ctNotNew
	case b.Filters(server):
		table, rank, state = tableEgressPassed, priorityRestoreLocalIP, ctNotNew
	}
	flows = []Flow{flow(tableAskedByPorts, priorityDefault, match{ether: ipv4, protocol: model.TCP, acknowledges: true}, resubmit(tableAskedLast))}
	for _, address := range client.macs() {
		restore := func(m match, from TableID) {
			m.state, m.unset, m.inPort, m.dstMAC, m.ether, m.src = state, regClient, server.OFPort, mac(address), ipv4, host(fixed)
			flows = append(flows, flow(table, rank, m, setClient(client), resubmit(from), resubmit(table)))
		}
		restore(match{protocol: model.TCP, fragment: noFragment}, tableAskedByPorts)
		restore(match{protocol: model.UDP, fragment: noFragment}, tableAskedByPorts)
		restore(match{protocol: model.ICMP, fragment: noFragment, icmpType: new(echoReply)}, tableAskedLast)
		restore(match{fragment: anyFragment}, tableAskedLast)
	}
	return flows
}
