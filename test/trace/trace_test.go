//go:build e2e

package trace

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// A journey is a trace, and the two hosts between which the same packet is really sent.
type journey struct {
	name, sender, receiver string
	args                   string
	// path joins those of both nodes with "|".
	path string
	// says is a part of the last step.
	says string
	fast bool
}

const (
	tcpOut  = "egress:clients:clients-0 "
	udpOut  = "egress:clients:clients-1 "
	icmpOut = "egress:clients:clients-2 "
	ipv6Out = "egress:clients:clients-3 "
	anyOut  = "egress:servers:servers-0 "
	httpsIn = "ingress:servers:servers-1 destination"
	udpIn   = "ingress:servers:servers-2 destination"
	groupIn = "ingress:servers:servers-3:clients destination"
)

var allowed = []journey{
	{"local", "client", "near", "--from client --to 10.1.0.12 --port 443", tcpOut + httpsIn, "port near", true},
	{"port range", "client", "near", "--from tapclient --to 10.1.0.12 --proto udp --port 4050", udpOut + udpIn, "port near", true},
	{"remote group", "client", "near", "--from cli --to 10.1.0.12 --port 3306", tcpOut + groupIn, "port near", true},
	{"ping", "client", "near", "--from 10.1.0.11 --to 10.1.0.12 --proto icmp", icmpOut + "ingress:servers:servers-4 destination", "port near", true},
	{"IPv6", "client", "near", "--from client --to fd00:1::12 --port 443", ipv6Out + "ingress:servers:servers-5 destination", "port near", true},
	{"IPv6 ping", "client", "near", "--from client --to fd00:1::12 --proto icmp", ipv6Out + "ingress:servers:servers-6:clients destination", "port near", true},
	{"stateless", "client", "plain", "--from client --to 10.1.0.16 --proto udp --port 4000", udpOut + "ingress:stateless:stateless-0 destination", "port plain", true},
	{"no port security", "open", "near", "--from open --source 10.1.0.99 --to 10.1.0.12 --port 5000", "egress ingress:servers:servers-7 destination", "port near", true},
	{"VXLAN", "client", "far", "--from client --to 10.1.0.13 --proto udp --port 4001", udpOut + "tunnel|" + udpIn, "port far", true},
	{"VXLAN remote group", "client", "far", "--from client --to 10.1.0.13 --port 3306", tcpOut + "tunnel|" + groupIn, "port far", true},
	{"from another node", "far", "near", "--from 10.1.0.13 --to 10.1.0.12 --proto udp --port 4002", udpIn, "port near", true},
	{"routed", "client", "routed", "--from client --to 10.2.0.11 --proto udp --port 4003", udpOut + "router router " + udpIn, "port routed", true},
	{"routed IPv6", "client", "routed", "--from client --to fd00:2::11 --port 443", ipv6Out + "router router ingress:servers:servers-5 destination", "port routed", true},
	{"routed from another node", "far", "routed", "--from 10.1.0.13 --to 10.2.0.11 --proto udp --port 4004", "router router " + udpIn, "port routed", true},
	{"routed to another node", "routed", "far", "--from routed --to 10.1.0.13 --proto udp --port 4005", anyOut + "router router tunnel|" + udpIn, "port far", true},
	{"to the router", "client", "edge", "--from client --to 10.1.0.1 --proto icmp", icmpOut + "router destination", "router edge itself", false},
	{"to a floating IP", "outside", "near", "--from 203.0.113.1 --to 203.0.113.12 --proto udp --port 4006", "router nat router " + udpIn, "port near", true},
	{"from a floating IP", "near", "outside", "--from near --to 203.0.113.1 --proto udp --port 53", anyOut + "router router nat physical", "physical network external", true},
	{"gateway SNAT", "client", "outside", "--from client --to 203.0.113.1 --proto udp --port 53", udpOut + "router router nat physical", "physical network external", true},
	{"hairpin", "client", "near", "--from client --to 203.0.113.12 --proto udp --port 4007", udpOut + "router nat router nat " + udpIn, "port near", true},
	{"port forwarding", "outside", "routed", "--from 203.0.113.1 --to 203.0.113.20 --port 8443", "router nat router " + httpsIn, "port routed", true},
	{"within a scope", "apart", "edge", "--from apart --to 10.3.0.1 --proto udp --port 4008", anyOut + "router destination", "router edge itself", false},
}

var denied = []journey{
	{"at egress", "client", "near", "--from client --to 10.1.0.12 --port 5000", "egress", "no egress rule of its security groups (clients)", false},
	{"at ingress", "client", "near", "--from client --to 10.1.0.12 --port 22", tcpOut + "ingress", "no ingress rule of its security groups (servers)", false},
	{"not in the remote group", "open", "near", "--from open --to 10.1.0.12 --port 3306", "egress ingress", "no ingress rule", false},
	{"IPv6", "client", "near", "--from client --to fd00:1::12 --port 3306", ipv6Out + "ingress", "no ingress rule", false},
	{"spoofed", "client", "near", "--from client --source 10.1.0.98 --to 10.1.0.12 --port 443", "anti-spoofing", "spoofed source: 10.1.0.98", false},
	{"DHCP server", "client", "open", "--from client --to 10.1.0.14 --proto udp --source-port 67 --port 68", "anti-spoofing", "DHCP server", false},
	{"on the other node", "client", "far", "--from client --to 10.1.0.13 --port 22", tcpOut + "tunnel|ingress", "no ingress rule", false},
	{"from a port that is down", "off", "near", "--from off --to 10.1.0.12 --port 443", "", "administratively down", false},
	{"to a port that is down", "client", "off", "--from client --to 10.1.0.15 --port 443", tcpOut + "destination", "administratively down", false},
	{"behind the router", "client", "routed", "--from client --to 10.2.0.11 --port 22", tcpOut + "router router ingress", "no ingress rule", false},
	{"behind a floating IP", "outside", "near", "--from 203.0.113.1 --to 203.0.113.12 --proto icmp", "router nat router ingress", "no ingress rule", false},
	{"across scopes", "client", "apart", "--from client --to 10.3.0.11 --port 443", tcpOut + "router router router", "address scopes", false},
	{"an address that nobody has", "client", "near", "--from client --to 10.1.0.77 --port 443", tcpOut[:len(tcpOut)-1], "no port of network blue has the address", false},
	{"nobody behind the router", "client", "routed", "--from client --to 10.2.0.77 --port 443", tcpOut + "router router", "no port of network red has", false},
	{"no port forwarding", "outside", "routed", "--from 203.0.113.1 --to 203.0.113.20 --port 443", "router destination", "no port forwarding for tcp port 443", false},
	{"no route", "client", "outside", "--from client --to 198.51.100.1 --port 443", tcpOut + "router router", "no route", false},
}

// follow traces a journey on node1, and on node2 if it leads there.
func (c *tracer) follow(t *testing.T, j journey) (first, last result) {
	t.Helper()
	args := strings.Fields(j.args)
	first = traceOn(t, c.node, args...)
	last, path := first, first.path()
	if peers := first.Steps[len(first.Steps)-1].Peers; len(peers) > 0 {
		if peers[0] != c.Member("node2").LocalIP {
			t.Errorf("it leaves for %v", peers)
		}
		last = traceOn(t, c.Member("node2"), strings.Fields(first.Next.Command)[2:]...)
		path += "|" + last.path()
	}
	if path != j.path || !strings.Contains(last.Steps[len(last.Steps)-1].Detail, j.says) {
		t.Errorf("got  %s\nwant %s, ending in %q\n%+v", path, j.path, j.says, last.Steps)
	}
	return first, last
}

func TestTrace(t *testing.T) {
	c := newTracer(t)
	for _, j := range allowed {
		t.Run("allowed/"+j.name, func(t *testing.T) { c.testAllowed(t, j) })
	}
	t.Run("denied", c.testDenied)
	t.Run("accelerated TCP", c.testAcceleratedTCP)
	t.Run("table", c.testTable)
	t.Run("next hop", c.testNextHop)
	t.Run("bad requests", c.testBadRequests)
	t.Run("faults", c.testFaults)
}

func (c *tracer) testAllowed(t *testing.T, j journey) {
	first, last := c.follow(t, j)
	if last.Verdict == "dropped" || first.FastPath.Accelerated != j.fast || first.FastPath.Leased {
		t.Fatalf("%s; fast path: %+v", last.Verdict, first.FastPath)
	}
	deliver := func() arrival { return c.inboxes[j.receiver].deliver(t, c.hosts[j.sender], first.Packet) }
	got, want := deliver(), last.leaving()
	if got.source != want.Source || want.Protocol != "icmp" && binary.BigEndian.Uint16(got.segment[2:]) != want.DestinationPort {
		t.Errorf("%x arrived from %s; want %+v", got.segment, got.source, want)
	}
	if want.Protocol == "tcp" {
		return // A SYN never hits.
	}
	before := c.hits(t)
	if j.fast {
		labtest.For(t).Await(func() error {
			if deliver(); c.hits(t) == before || !traceOn(t, c.node, strings.Fields(j.args)...).FastPath.Leased {
				return errors.New("the flow does not hit, or trace does not see its lease")
			}
			return nil
		})
		return
	}
	for range 5 {
		deliver()
	}
	if c.hits(t) != before {
		t.Errorf("the flow hits, but trace says: %s", first.FastPath.Reason)
	}
}

func (c *tracer) testDenied(t *testing.T) {
	marks, protocols := map[journey]token{}, map[journey]string{}
	for _, j := range denied {
		t.Run(j.name, func(t *testing.T) {
			first, last := c.follow(t, j)
			if last.Verdict != "dropped" {
				t.Errorf("the packet is %s", last.Verdict)
			}
			marks[j], protocols[j] = send(t, c.hosts[j.sender], first.Packet), first.Packet.Protocol
		})
	}
	// These follow the denied packets on the same ways, and arrive after any that got through.
	for _, fence := range [][4]string{
		{"client", "near", "10.1.0.11", "10.1.0.12"}, {"open", "near", "10.1.0.14", "10.1.0.12"}, {"client", "open", "10.1.0.11", "10.1.0.14"},
		{"client", "far", "10.1.0.11", "10.1.0.13"}, {"client", "routed", "10.1.0.11", "10.2.0.11"},
		{"outside", "near", "203.0.113.1", "203.0.113.12"}, {"client", "outside", "10.1.0.11", "203.0.113.1"}, {"edge", "apart", "10.3.0.1", "10.3.0.11"},
	} {
		c.inboxes[fence[1]].deliver(t, c.hosts[fence[0]], packet{"tcp", netip.MustParseAddr(fence[2]), 50000, netip.MustParseAddr(fence[3]), 443})
	}
	for j, mark := range marks {
		if _, arrived := c.inboxes[j.receiver].find(protocols[j], mark); arrived {
			t.Errorf("%s: the packet arrived", j.name)
		}
	}
}

func (c *tracer) testAcceleratedTCP(t *testing.T) {
	listener, err := c.hosts["far"].Listen("tcp", ":443")
	labtest.Must(t, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn) // The client notices a failure.
			conn.Close()
		}
	}()
	conn, err := c.hosts["client"].Dial(t.Context(), "tcp", "10.1.0.13:443")
	labtest.Must(t, err)
	defer conn.Close()
	labtest.Must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	before, port := c.hits(t), fmt.Sprint(conn.LocalAddr().(*net.TCPAddr).Port)
	labtest.For(t).Await(func() error {
		_, writeErr := conn.Write([]byte{1})
		_, readErr := conn.Read([]byte{0})
		labtest.Must(t, errors.Join(writeErr, readErr))
		fast := traceOn(t, c.node, "--from", "client", "--to", "10.1.0.13", "--port", "443", "--source-port", port).FastPath
		if !fast.Leased || c.hits(t) == before {
			return fmt.Errorf("no hit, or no lease: %+v", fast)
		}
		return nil
	})
}

func (c *tracer) testTable(t *testing.T) {
	got, err := c.node.Shunt(t.Context(), "trace", "--from", "client", "--to", "10.1.0.12", "--proto", "tcp", "--port", "3306")
	want := `Packet         tcp 10.1.0.11:49152 > 10.1.0.12:3306
  source       port client on tapclient, network blue
  egress       port client: allowed by rule clients-0 of security group clients (IPv4 tcp 1-4999 to anywhere)
  ingress      port near: allowed by rule servers-3 of security group servers (IPv4 tcp 3306 from remote group clients)
  destination  delivered to port near on tapnear
Verdict        delivered
Fast path      yes, once the connection is established
`
	if got != want || err != nil {
		t.Errorf("got %v:\n%s", err, got)
	}
}

// The second node has no router, so only its source can say which neighbour is the gateway.
func (c *tracer) testNextHop(t *testing.T) {
	args := []string{"--from", "far", "--to", "10.2.0.11", "--port", "443"}
	for _, args := range [][]string{args, append(args, "--via", "10.1.0.1")} {
		r := traceOn(t, c.Member("node2"), args...)
		if r.path() != anyOut+"tunnel" || !r.FastPath.Accelerated || traceOn(t, c.node, strings.Fields(r.Next.Command)[2:]...).Verdict != "delivered" {
			t.Errorf("%s: %+v", args, r)
		}
	}
	c.expect(t, "delivered", "leaves by VXLAN", "--from client --to ff02::1 --proto icmp")
	c.expect(t, "delivered", "leaves by VXLAN", "--from client --to 224.0.0.251 --proto udp --port 5353")
}

func (c *tracer) testBadRequests(t *testing.T) {
	for args, want := range map[string]string{
		"--from nobody --to 10.1.0.12 --port 1":                    "no such port",
		"--from o --to 10.1.0.12 --port 1":                         "open, device tapopen",
		"--from open --to fd00:1::12 --port 1":                     "no IPv6 address",
		"--from 10.1.0.11 --to fd00:1::12 --port 1":                "cannot be the source",
		"--from 192.0.2.1 --to 192.0.2.2 --port 1":                 "neither",
		"--from 192.0.2.1 --to 10.1.0.12 --port 1 --network green": `"green"`,
	} {
		if _, err := c.node.Shunt(t.Context(), strings.Fields("trace "+args)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

// These are faults that the agents know nothing of, or that no topology describes.
func (c *tracer) testFaults(t *testing.T) {
	labtest.For(t).Shell(c.node.Namespace, "ovs-ofctl -O OpenFlow14 add-flow br-int table=82,priority=200,udp,tp_dst=4090,actions=drop")
	c.expect(t, "dropped", "none of its rules yields: table=82,priority=200", "--from client --to 10.1.0.12 --proto udp --port 4090")
	labtest.For(t).Shell(c.hosts["edge"], "iptables -I FORWARD -p udp --dport 4091 -j DROP")
	c.expect(t, "dropped", "-A FORWARD -p udp -m udp --dport 4091 -j DROP", "--from client --to 10.2.0.11 --proto udp --port 4091")
	labtest.For(t).Shell(c.hosts["edge"], "iptables -I FORWARD -p udp -m multiport --dports 4092,4093 -j DROP")
	c.expect(t, "unknown", "multiport", "--from client --to 10.2.0.11 --proto udp --port 4092")
	labtest.For(t).Shell(c.hosts["plain"], "ip link set eth0 down")
	c.expect(t, "dropped", "tapplain of port plain is down", "--from client --to 10.1.0.16 --proto udp --port 4000")

	_, err := c.node.Plug(t.Context(), lab.VMSpec{Port: "stray", MAC: model.MAC{2, 5: 1}})
	labtest.Must(t, err)
	labtest.Must(t, c.Sync(t.Context()))
	c.expect(t, "dropped", "port stray is unbound", "--from tapstray --to 10.1.0.12 --port 443")
	if r := traceOn(t, c.node, "--from", "client", "--to", "10.1.0.77", "--port", "443"); !strings.Contains(fmt.Sprint(r.Warnings), "stray") {
		t.Errorf("no warning names the unbound port: %+v", r)
	}

	labtest.Must(t, c.Shunt(t.Context(), "fastpath", "off"))
	if fast := traceOn(t, c.node, "--from", "client", "--to", "10.1.0.12", "--port", "443").FastPath; fast.Accelerated || !strings.Contains(fast.Reason, "off") {
		t.Errorf("with the fast path off: %+v", fast)
	}
}

// expect waits until a trace on node1 has a verdict, and a last step that says something.
func (c *tracer) expect(t *testing.T, verdict, says, args string) {
	t.Helper()
	labtest.For(t).Await(func() error {
		r := traceOn(t, c.node, strings.Fields(args)...)
		if r.Verdict != verdict || !strings.Contains(r.Steps[len(r.Steps)-1].Detail, says) {
			return fmt.Errorf("want %s and %q; got %+v", verdict, says, r)
		}
		return nil
	})
}
