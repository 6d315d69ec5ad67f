//go:build e2e && stock

package neutron

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// A topic is a kind of conversation.
type topic struct {
	name   string
	weight int
	// tracked says that conntrack may take one of its frames for a reply, or for invalid.
	tracked bool
	script  func(*conversation)
}

const (
	advertisement    = "advertisement"
	fragmentedAnswer = "fragmented answer"
	foreignFrame     = "foreign frame"
	vlanTag          = "VLAN tag"
	priorityTag      = "priority tag"
)

var topics = []topic{
	{"UDP stream", 4, false, (*conversation).udpStream},
	{"UDP exchange", 6, true, (*conversation).udpExchange},
	{"UDP refusal", 1, true, (*conversation).udpRefusal},
	{"UDP broadcast", 1, false, (*conversation).udpBroadcast},
	{"TCP SYN", 3, false, (*conversation).tcpSYN},
	{"TCP connection", 6, true, (*conversation).tcpConnection},
	{"stray TCP segment", 1, true, (*conversation).tcpStray},
	{"SCTP INIT", 2, false, (*conversation).sctpInit},
	{"echo request", 1, false, (*conversation).echoRequest},
	{"echo", 1, true, (*conversation).echo},
	{"ICMP", 2, true, (*conversation).icmp},
	{"other protocol", 1, false, (*conversation).otherProtocol},
	{"other protocol's exchange", 1, true, (*conversation).otherProtocolExchange},
	{"DHCP discovery", 1, false, (*conversation).dhcpDiscovery},
	{"DHCP request", 1, false, (*conversation).dhcpRequest},
	{"DHCP offer", 1, false, (*conversation).dhcpOffer},
	{advertisement, 2, false, (*conversation).advertisement},
	{"link control", 2, true, (*conversation).linkControl},
	{"solicitation", 1, false, (*conversation).solicitation},
	{"group control", 1, true, (*conversation).groupControl},
	{foreignFrame, 1, false, (*conversation).foreignFrame},
	{"fragmented request", 2, true, (*conversation).fragmentedRequest},
	{fragmentedAnswer, 4, true, (*conversation).fragmentedAnswer},
	{"fragmented echo reply", 1, true, (*conversation).fragmentedEchoReply},
	{"odd exchange", 3, true, (*conversation).oddExchange},
	{priorityTag, 1, false, (*conversation).priorityTag},
	{vlanTag, 1, false, (*conversation).vlanTag},
	{"UDP multicast", 1, false, (*conversation).udpMulticast},
	{"unknown unicast", 1, false, (*conversation).unknownUnicast},
	{"strange destination", 1, false, (*conversation).strangeDestination},
	{"TCP ending", 2, true, (*conversation).tcpEnding},
	{"TCP refusal", 1, true, (*conversation).tcpRefusal},
	{"error about a request", 1, true, (*conversation).errorAboutRequest},
	{"error about an answer", 1, true, (*conversation).errorAboutAnswer},
	{"error about nothing", 1, true, (*conversation).errorAboutNothing},
	{"SCTP handshake", 1, true, (*conversation).sctpHandshake},
}

// A probe is a conversation between two guests of one tenant.
type probe struct {
	*conversation
	topic    string
	from, to *guest
	// spoofed says that the client's identity is not one of its port's.
	spoofed bool
}

func (p probe) String() string {
	return fmt.Sprintf("%s %s from %s as %s to %s as %s", p.topic, p.detail, p.from, p.client, p.to, p.server)
}

func (g *guest) own(family model.Family) identity {
	return identity{g.mac, g.tenant.block(family, g.host, 0).Addr()}
}

// pod returns an address that is far from the guest's subnets.
func (g *guest) pod(family model.Family) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(map[model.Family]string{model.IPv4: "10.244.%d.1", model.IPv6: "fd44:%d::1"}[family], g.host))
}

// rightful returns an identity that the guest's port has.
func (g *guest) rightful(d dice, family model.Family) identity {
	pair, ok := g.pairs[family]
	switch {
	case ok && pair.Prefix.Bits() == 0:
		return pick(d, identity{pair.MAC, g.pod(family)}, g.own(family))
	case g.addressing == twoAddresses && d.oneIn(3):
		return identity{g.mac, g.tenant.block(family, g.host+secondHosts, 0).Addr()}
	case ok && d.oneIn(4):
		if !pair.Prefix.IsSingleIP() && d.oneIn(2) {
			return identity{pair.MAC, pair.Prefix.Addr().Next()}
		}
		return identity{pair.MAC, pair.Prefix.Addr()}
	case family == model.IPv6 && d.oneIn(10):
		return identity{g.mac, g.mac.LinkLocal()}
	}
	return g.own(family)
}

// forged returns an identity that the guest's port does not have.
func (g *guest) forged(d dice, family model.Family, victim *guest) identity {
	own, other := g.own(family), victim.own(family)
	strangeMAC := g.mac
	strangeMAC[3] = 2
	choices := []identity{{own.mac, other.ip}, {own.mac, g.tenant.block(family, unusedHost, 0).Addr()}, {strangeMAC, own.ip}}
	// A port without security could take a neighbour's MAC for good, and so decide the fate of later probes.
	if g.filtering.secured() {
		choices = append(choices, other)
	}
	if pair, ok := g.pairs[family]; ok && pair.MAC != g.mac && pair.Prefix.Bits() > 0 {
		choices = append(choices, identity{own.mac, pair.Prefix.Addr()}, identity{pair.MAC, own.ip})
	}
	return pick(d, choices...)
}

// connectionKey is all that conntrack knows of a conversation that has no port of its own.
type connectionKey struct {
	tenant    *tenant
	low, high netip.Addr
	protocol  uint8
}

func (p probe) connection() connectionKey {
	ends := []netip.Addr{p.client.ip, p.server.ip}
	slices.SortFunc(ends, netip.Addr.Compare)
	return connectionKey{p.from.tenant, ends[0], ends[1], p.sharedConnection}
}

// comparableTopic leaves out RARP where Zed drops it, unlike later releases.
func (c *parityCloud) comparableTopic(t topic, family model.Family) bool {
	return t.name != foreignFrame || family != model.IPv4 || c.firewall != model.OVSFirewall
}

// comparableHop leaves out strangers to a group that has a member with any address: stock's hybrid firewall lets them in.
func (c *parityCloud) comparableHop(h hop) bool {
	return c.firewall != model.HybridFirewall || h.to.filtering != clusterGroup || h.from.filtering == clusterGroup
}

// comparable leaves out what Shunt does differently on purpose, which docs/reference/differences.md lists.
func (c *parityCloud) comparable(p probe, t topic) bool {
	if !c.comparableTopic(t, p.family()) {
		return false
	}
	if c.firewall != model.OVSFirewall {
		return !slices.ContainsFunc(p.turns, func(t turn) bool { return !c.comparableHop(p.hop(t)) }) &&
			(!p.spoofed || p.to.filtering != clusterGroup)
	}
	// Zed's Open vSwitch firewall tracks the connections of stateless groups too.
	if t.tracked && (p.from.filtering == statelessGroups || p.to.filtering == statelessGroups) {
		return false
	}
	// It also lets a neighbour advertisement come from any MAC.
	ownMAC := p.client.mac == p.from.mac || p.client.mac == p.from.pairs[model.IPv6].MAC
	return t.name != advertisement || p.family() == model.IPv4 || ownMAC
}

// generateProbes returns probes between all the neighbours. No two share a connection, so none can affect another.
func (c *parityCloud) generateProbes(family model.Family) (probes []probe) {
	const perPair = 20
	var weighted []topic
	for _, t := range topics {
		weighted = append(weighted, slices.Repeat([]topic{t}, t.weight)...)
	}
	taken := map[connectionKey]bool{}
	for from, to := range c.neighbours {
		if !c.comparableHop(hop{from, to}) {
			continue
		}
		for goal := len(probes) + perPair; len(probes) < goal; {
			t := pick(c.dice, weighted...)
			p := c.someProbe(family, t, from, to)
			if !c.comparable(p, t) || p.sharedConnection != 0 && taken[p.connection()] {
				continue
			}
			taken[p.connection()], probes = true, append(probes, p)
		}
	}
	return probes
}

func (c *parityCloud) someProbe(family model.Family, t topic, from, to *guest) probe {
	p := probe{topic: t.name, from: from, to: to, spoofed: c.oneIn(6)}
	client := from.rightful(c.dice, family)
	if p.spoofed {
		others := slices.DeleteFunc(slices.Clone(from.tenant.guests), func(g *guest) bool { return g == from || g == to })
		client = from.forged(c.dice, family, pick(c.dice, others...))
	}
	p.conversation = c.converse(client, to.rightful(c.dice, family))
	t.script(p.conversation)
	// Replies would go to the owner of the address.
	if p.spoofed {
		p.turns = slices.DeleteFunc(p.turns, func(t turn) bool { return t.reply })
	}
	return p
}

func (c *parityCloud) converse(client, server identity) *conversation {
	c.conversations++
	return &conversation{site: c.site, dice: c.dice, number: c.conversations, client: client, server: server}
}

// neighbours yields every ordered pair of guests that share a network.
func (c *parityCloud) neighbours(yield func(from, to *guest) bool) {
	for _, from := range c.guests() {
		for _, to := range from.tenant.guests {
			if from != to && !yield(from, to) {
				return
			}
		}
	}
}
