//go:build e2e

package traffic_test

import (
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// longLease keeps a lease from running out by itself while a test checks that it was ended.
const longLease = 8 * time.Second

func TestFirewall(t *testing.T) {
	newCloud(t, bystanderPorts, lab.Options{L2Population: true, Lease: longLease}).firewall()
}

func (c cloud) firewall() {
	c.step("rules", func(c cloud) {
		c.step("fast path on", cloud.rules)
		c.Cleanup(func() { c.FastPath("on") })
		c.FastPath("off")
		c.step("fast path off", cloud.rules)
	})
	c.step("only replies pass without a rule", cloud.stateful)
	c.step("stateless groups need a rule for replies", cloud.stateless)
	c.step("spoofing", cloud.spoofing)
	c.step("a lease serves only its own port", cloud.borrowedLease)
	c.step("deleting a rule stops open connections", func(c cloud) {
		c.revocation(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	})
	c.step("deleting an egress rule stops them too", func(c cloud) {
		c.revocation(func(f *topology.File) { f.SecurityGroup("clients").Rules = nil })
	})
	c.step("so does leaving a remote group", cloud.memberLeaves)
	c.step("fragmented answers", cloud.fragmentedAnswers)
	c.step("fragments under stateless rules", cloud.statelessFragments)
	c.step("members that may use any address", cloud.membersByMAC)
	c.step("connections in transit are revoked by direction", cloud.transit)
}

const (
	echoRequest      = 8
	echoRequestV6    = 128
	timestampRequest = 13
)

func remotePrefix(text string) topology.Prefix {
	return topology.Prefix{Prefix: netip.MustParsePrefix(text)}
}

func restrictServers(f *topology.File) {
	allow := func(protocol topology.Protocol, first, last uint16, rule topology.Rule) topology.Rule {
		rule.Direction, rule.Protocol, rule.Ports = model.Ingress, protocol, topology.PortRange{Min: first, Max: last}
		return rule
	}
	f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "friends"})
	f.Port("client").SecurityGroups = append(f.Port("client").SecurityGroups, "friends")
	// A member that may use any address must not make every address a member.
	f.Port("client").AddressPairs = []topology.AddressPair{{Address: remotePrefix("0.0.0.0/0")}}
	f.SecurityGroup("servers").Rules = []topology.Rule{
		allow(topology.TCP, 1001, 1030, topology.Rule{}),
		allow(topology.UDP, 2001, 2030, topology.Rule{Family: topology.IPv6}),
		allow(topology.UDP, 3000, 3000, topology.Rule{RemotePrefix: remotePrefix("10.0.0.0/30")}),
		allow(topology.TCP, 3000, 3000, topology.Rule{RemotePrefix: remotePrefix("fd00::/126")}),
		allow(topology.TCP, 4000, 4000, topology.Rule{RemoteGroup: "friends"}),
		allow(topology.UDP, 4000, 4000, topology.Rule{RemoteGroup: "friends", Family: topology.IPv6}),
		allow(topology.ICMP, 0, 0, topology.Rule{ICMPType: new(uint8(echoRequest)), ICMPCode: new(uint8(0))}),
		allow(topology.ICMP, 0, 0, topology.Rule{ICMPType: new(uint8(echoRequestV6)), RemotePrefix: remotePrefix("fd00::1/128")}),
	}
}

// A verdicts holds probes from one VM to another, sorted by what restrictServers should make of them.
type verdicts struct {
	*wire
	passed, dropped frames
}

// probeRules returns new probes each time, since the conntrack entries of old ones would decide their fate.
func (c cloud) probeRules(from, to string) verdicts {
	v := verdicts{wire: c.wire(from, to)}
	from4, to4, from6, to6 := identity4(v.from), identity4(v.to), identity6(v.from), identity6(v.to)
	v.passed = frames{
		"TCP to the first port of a range":  c.synFrame(from4, to4, 1001),
		"TCP to the middle of a range":      c.synFrame(from4, to4, 1024),
		"TCP to the last port of a range":   c.synFrame(from4, to4, 1030),
		"UDP over IPv6 to a range's first":  c.udpFrame(from6, to6, c.FreshPort(), 2001),
		"UDP over IPv6 to a range's last":   c.udpFrame(from6, to6, c.FreshPort(), 2030),
		"ICMP of the allowed type and code": c.icmpFrame(from4, to4, echoRequest),
	}
	v.dropped = frames{
		"TCP below a range":             c.synFrame(from4, to4, 1000),
		"TCP above a range":             c.synFrame(from4, to4, 1031),
		"UDP to a TCP range":            c.udpFrame(from4, to4, c.FreshPort(), 1024),
		"IPv6 to an IPv4 range":         c.synFrame(from6, to6, 1024),
		"IPv4 to an IPv6 range":         c.udpFrame(from4, to4, c.FreshPort(), 2001),
		"UDP over IPv6 above its range": c.udpFrame(from6, to6, c.FreshPort(), 2031),
		"ICMP of another type":          c.icmpFrame(from4, to4, timestampRequest),
	}
	bySource := frames{
		"IPv4 by remote prefix":   c.udpFrame(from4, to4, c.FreshPort(), 3000),
		"IPv6 by remote prefix":   c.synFrame(from6, to6, 3000),
		"IPv4 by remote group":    c.synFrame(from4, to4, 4000),
		"IPv6 by remote group":    c.udpFrame(from6, to6, c.FreshPort(), 4000),
		"ICMPv6 by remote prefix": c.icmpFrame(from6, to6, echoRequestV6),
	}
	if from == "client" {
		maps.Copy(v.passed, bySource)
	} else {
		maps.Copy(v.dropped, bySource)
	}
	return v
}

func (c cloud) rules() {
	probe := func(judge func(verdicts)) {
		for _, to := range servers {
			for _, from := range []string{"client", "other", "bare"} {
				judge(c.probeRules(from, to))
			}
		}
	}
	c.Edit(func(f *topology.File) {
		f.SecurityGroup("servers").Rules = []topology.Rule{{Direction: model.Ingress}, {Direction: model.Ingress, Family: topology.IPv6}}
	})
	probe(func(v verdicts) { v.wantPassed(v.dropped) })
	c.Edit(restrictServers)
	probe(func(v verdicts) {
		v.wantPassed(v.passed)
		v.wantDropped(v.dropped)
	})
}

func (c cloud) stateful() {
	for _, server := range servers {
		out, back := c.wire("client", server), c.wire(server, "client")
		for _, identify := range []func(*lab.VM) identity{identity4, identity6} {
			client, server, from, to := identify(out.from), identify(out.to), c.FreshPort(), c.FreshPort()
			reply := frames{"a reply": c.udpFrame(server, client, to, from)}
			back.wantDropped(reply)
			out.wantPassed(frames{"a request": c.udpFrame(client, server, from, to)})
			back.wantPassed(reply)
			back.wantDropped(frames{"a reply from another port": c.udpFrame(server, client, c.FreshPort(), from)})
		}
	}
}

func (c cloud) stateless() {
	c.Edit(func(f *topology.File) {
		rules := append(slices.Clone(f.SecurityGroup("barrier").Rules),
			topology.Rule{Direction: model.Ingress, Protocol: topology.UDP},
			topology.Rule{Direction: model.Egress, Protocol: topology.UDP, Ports: topology.PortRange{Min: 6000, Max: 6000}})
		f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "stateless", Stateless: true, Rules: rules})
		f.Port("far").SecurityGroups = []string{"stateless"}
	})
	out, back := c.wire("client", "far"), c.wire("far", "client")
	client, server, port := identity4(out.from), identity4(out.to), c.FreshPort()
	out.wantPassed(frames{"a request": c.udpFrame(client, server, 6000, port), "another": c.udpFrame(client, server, 6001, port)})
	back.wantPassed(frames{"a reply with a rule": c.udpFrame(server, client, port, 6000)})
	back.wantDropped(frames{"a reply without a rule": c.udpFrame(server, client, port, 6001)})
}

// spoofing sends to a port without port security, so that only the sender's side can drop anything.
func (c cloud) spoofing() {
	w := c.wire("other", "bare")
	own4, own6, to4, to6 := identity4(w.from), identity6(w.from), identity4(w.to), identity6(w.to)
	linkLocal := identity{own6.mac, own6.mac.LinkLocal()}
	falseMAC, false4, false6 := model.MAC{0xfa, 0x16, 0x3e, 9, 9, 9}, netip.MustParseAddr("10.0.0.99"), netip.MustParseAddr("fd00::99")
	everyone := identity{model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, netip.MustParseAddr("255.255.255.255")}
	advertise := func(target netip.Addr) []byte {
		return c.icmp6Frame(own6, to6, layers.ICMPv6TypeNeighborAdvertisement,
			&layers.ICMPv6NeighborAdvertisement{Flags: 0x20, TargetAddress: target.AsSlice()})
	}
	honest := frames{
		"IPv4":                      c.udpFrame(own4, to4, c.FreshPort(), 9),
		"IPv6":                      c.udpFrame(own6, to6, c.FreshPort(), 9),
		"link-local IPv6":           c.udpFrame(linkLocal, to6, c.FreshPort(), 9),
		"ARP":                       c.arpFrame(own4.mac, own4, to4),
		"a neighbour advertisement": advertise(own6.ip),
		"a DHCP request":            c.udpFrame(identity{own4.mac, netip.IPv4Unspecified()}, everyone, 68, 67),
		"a DHCPv6 request":          c.udpFrame(linkLocal, to6, 546, 547),
	}
	byAddress := frames{
		"a false IPv4 source":             c.udpFrame(identity{own4.mac, false4}, to4, c.FreshPort(), 9),
		"a false IPv6 source":             c.udpFrame(identity{own6.mac, false6}, to6, c.FreshPort(), 9),
		"a false MAC and address":         c.udpFrame(identity{falseMAC, false4}, to4, c.FreshPort(), 9),
		"ARP for a false address":         c.arpFrame(own4.mac, identity{own4.mac, false4}, to4),
		"a false neighbour advertisement": advertise(false6),
	}
	always := frames{
		"IPv4 from a false MAC":  c.udpFrame(identity{falseMAC, own4.ip}, to4, c.FreshPort(), 9),
		"ARP from a false MAC":   c.arpFrame(falseMAC, identity{falseMAC, own4.ip}, to4),
		"a DHCP offer":           c.udpFrame(own4, to4, 67, 68),
		"a DHCPv6 advertisement": c.udpFrame(linkLocal, to6, 547, 546),
		"a router advertisement": c.icmp6Frame(linkLocal, to6, layers.ICMPv6TypeRouterAdvertisement, &layers.ICMPv6RouterAdvertisement{}),
	}

	secure := c.Edit(func(f *topology.File) { f.Port("other").PortSecurity, f.Port("other").SecurityGroups = new(false), nil })
	w.wantPassed(byAddress)
	w.wantPassed(always)
	secure()
	// The false MAC was advertised for the port's own address.
	c.Command(w.to.Namespace, "ip", "neighbour", "flush", "all")
	w.wantPassed(honest)
	w.wantDropped(byAddress)
	w.wantDropped(always)
	// A tag that names no VLAN hides a frame from iptables.
	w.wantDropped(byAddress, 0x81, 0, 0, 0)
	w.wantDropped(byAddress, 0x88, 0xa8, 5<<5, 0)

	c.Edit(func(f *topology.File) {
		f.Port("other").AddressPairs = []topology.AddressPair{
			{Address: remotePrefix("10.0.0.96/30")},
			{Address: remotePrefix("10.0.0.99/32"), MAC: &falseMAC},
			{Address: remotePrefix("fd00::99/128")},
		}
	})
	if w.from.Hybrid {
		// As under the stock agent, this firewall checks the MAC and the address of ARP each by itself.
		delete(always, "ARP from a false MAC")
	}
	w.wantPassed(byAddress)
	w.wantDropped(always)
}

func (c cloud) borrowedLease() {
	for _, server := range servers {
		from, to := c.FreshPort(), c.FreshPort()
		c.wantFast(c.connect("udp", c.endpoint("client", from), c.endpoint(server, to)))
		probe := frames{"the client's datagram": c.udpFrame(identity4(c.VM("client")), identity4(c.VM(server)), from, to)}
		c.wire("client", server).wantPassed(probe)
		c.wire("other", server).wantDropped(probe)
	}
}

// revocation checks that a change stops accelerated connections in both directions by the time that it is reported,
// and that they go on when it is undone.
func (c cloud) revocation(revoke func(*topology.File)) {
	flows := c.openAll()
	c.wantFast(flows...)
	restore := c.Edit(revoke)
	requests, replies := map[*flow][]byte{}, map[*flow][]byte{}
	for _, f := range flows {
		var err error
		requests[f], err = f.send(f.client)
		c.Must(err)
		replies[f], err = f.send(f.server)
		c.Must(err)
	}
	for _, server := range servers {
		c.barrier(c.VM("client"), c.VM(server))
	}
	for _, f := range flows {
		if request, reply := c.pending(f.server), c.pending(f.client); request != nil || reply != nil {
			c.Fatalf("%s still carries the request %q and the reply %q", f.name, request, reply)
		}
	}
	restore()
	for _, f := range flows {
		if f.client.LocalAddr().Network() == "tcp" {
			c.Must(f.receive(f.server, requests[f]))
			c.Must(f.receive(f.client, replies[f]))
		}
	}
	c.wantFast(flows...)
}

func (c cloud) memberLeaves() {
	c.Edit(func(f *topology.File) {
		f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "friends"})
		f.Port("client").SecurityGroups = []string{"clients", "barrier", "friends"}
		f.SecurityGroup("servers").Rules = []topology.Rule{{Direction: model.Ingress, RemoteGroup: "friends"}}
	})
	c.revocation(func(f *topology.File) { f.Port("client").SecurityGroups = []string{"clients", "barrier"} })
}
