//go:build e2e

package traffic_test

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"shunt/lab"
	"shunt/lab/labtest"
)

func TestRouterFastPath(t *testing.T) {
	// With the longest lease, a flow that was not cut off would still be fast when the test looks.
	r := newRouterLab(t, lab.Options{Accelerate: true, L2Population: true, NIC: lab.Tap, Lease: 8 * time.Second})
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	r.step("the namespace is prepared", (*routerLab).preparedNamespace)
	r.step("routed and translated flows go around the namespace", (*routerLab).flowsGoAround)
	r.step("frames come out as the namespace writes them", (*routerLab).equalFrames)
	r.step("ICMP errors, traceroute and path MTU discovery", (*routerLab).icmpErrors)
	r.step("a removed port forwarding cuts its flows off", (*routerLab).unforwardedWhileFast)
	r.step("a moved floating IP cuts its flows off from the old VM", (*routerLab).movedWhileFast)
	r.step("a new address scope cuts routed flows off", (*routerLab).scopedWhileFast)
	r.step("a VLAN external network", (*routerLab).fastVLAN)
	r.step("restarts lose no packet", (*routerLab).restartsWhileFast)
	r.step("foreign rules keep the router slow", (*routerLab).foreignRulesWhileFast)
	r.step("metering", (*routerLab).metering)
}

// received counts the packets that have entered the router's namespace.
func (r *routerLab) received(ns *lab.Namespace) (sum uint64) {
	r.Helper()
	links, err := ns.Netlink.LinkList()
	r.Must(err)
	for _, link := range links {
		sum += link.Attrs().Statistics.RxPackets
	}
	return sum
}

// awaitBypass repeats send, which sends so many packets, until nine in ten hit and stay out of the namespace. Hits
// alone would not show that: the way to the namespace may have some too.
func (r *routerLab) awaitBypass(what string, packets uint64, send func()) {
	r.Helper()
	r.awaitBypassOf(r.namespace(), what, packets, send)
}

func (r *routerLab) awaitBypassOf(ns *lab.Namespace, what string, packets uint64, send func()) {
	r.Helper()
	r.Await(func() error {
		hits, received := r.hits(), r.received(ns)
		send()
		if hits, received = r.hits()-hits, r.received(ns)-received; hits < packets*9/10 || received > packets/10 {
			return fmt.Errorf("%s: of %d packets %d hit and %d entered the namespace; node1 has %+v", what, packets, hits, received, r.lastStatus())
		}
		return nil
	})
}

const routedBatch = 10

func (r *routerLab) accelerated(conn *labtest.Probe) *labtest.Probe {
	r.Helper()
	r.awaitBypass(fmt.Sprint(conn.RemoteAddr().Network(), " to ", conn.Server), 2*routedBatch, func() {
		for range routedBatch {
			r.alive(conn)
		}
	})
	return conn
}

func (r *routerLab) preparedNamespace() {
	if status := r.RouterStatus("r1"); !status.Accelerated || status.Reason != "" {
		r.Fatalf("the router is %+v", status)
	}
	r.expectText("rules", r.inside("iptables-save"), true, "--to-source 203.0.113.10\n", "--to-source 203.0.113.2 --random-fully\n")
	r.Must(r.namespace().Do(func() error {
		for name, want := range map[string]string{
			"be_liberal": "1", "ignore_invalid_rst": "0", "timeout_unacknowledged": "300", "timeout_max_retrans": "300",
		} {
			if got, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_tcp_" + name); strings.TrimSpace(string(got)) != want {
				return fmt.Errorf("%s is %q (%w), want %s", name, got, err, want)
			}
		}
		return nil
	}))
}

func (r *routerLab) flowsGoAround() {
	for _, path := range [][4]string{
		{"outside", "203.0.113.10", "near", "203.0.113.1"},
		{"outside", "203.0.113.11", "far", "203.0.113.1"},
		{"near", "203.0.113.1", "outside", "203.0.113.10"},
		{"far", "203.0.113.1", "outside", "203.0.113.11"},
		{"near", "10.2.0.10", "green1", "10.1.0.10"},
		{"far", "10.2.0.10", "green1", "10.1.0.11"},
		{"far", "10.2.0.11", "green2", "10.1.0.11"},
	} {
		r.accelerated(r.reaches(path[0], "udp", path[1], path[2], path[3]))
		r.Must(r.accelerated(r.reaches(path[0], "tcp", path[1], path[2], path[3])).Echo(256 << 10))
	}
	// The last six are translated as the router's conntrack chooses.
	r.forwardPorts()
	r.Reapply()
	for _, path := range [][5]string{
		{"near", "udp", "203.0.113.11", "far", "203.0.113.10"},
		{"near", "tcp", "203.0.113.10", "near", "203.0.113.10"},
		{"green1", "tcp", "198.18.0.1", "outside", "203.0.113.2"},
		{"green1", "udp", "203.0.113.1", "outside", "203.0.113.2"},
		{"green2", "udp", "203.0.113.1", "outside", "203.0.113.2"},
		{"green1", "udp", "203.0.113.10", "near", "203.0.113.2"},
		{"outside", "udp", "203.0.113.20:1005", "spare", "203.0.113.1"},
		{"outside", "tcp", "203.0.113.20:22", "green1", "203.0.113.1"},
	} {
		conn := r.reaches(path[0], path[1], path[2], path[3], path[4])
		source := conn.Source
		if r.accelerated(conn); conn.Source != source {
			r.Fatalf("%s saw the source change from %s to %s", conn.Server, source, conn.Source)
		}
		if path[1] == "tcp" {
			r.Must(conn.Echo(256 << 10))
		}
	}
}

// provoke sends on conn until an ICMP error about it arrives, and describes that.
func (r *routerLab) provoke(at string, conn net.Conn, size int) (description string) {
	r.Helper()
	listener, err := r.At(at).ListenPacket("ip4:icmp", "0.0.0.0")
	r.Must(err)
	defer listener.Close()
	r.Await(func() error {
		// A write may only return the error that an earlier one caused.
		_, _ = conn.Write(make([]byte, size))
		r.Must(listener.SetDeadline(time.Now().Add(time.Second)))
		buffer := make([]byte, 1500)
		n, from, err := listener.ReadFrom(buffer)
		if err != nil {
			return err
		}
		message, err := icmp.ParseMessage(1, buffer[:n])
		r.Must(err)
		const quotedAddresses = 8 + 12
		local, remote := conn.LocalAddr().(*net.UDPAddr), conn.RemoteAddr().(*net.UDPAddr)
		if want := append(local.IP.To4(), remote.IP.To4()...); !bytes.HasPrefix(buffer[quotedAddresses:n], want) {
			return fmt.Errorf("%v from %s quotes % x, want % x", message.Type, from, buffer[quotedAddresses:quotedAddresses+8], want)
		}
		description = fmt.Sprintf("%v/%d from %s", message.Type, message.Code, from)
		return nil
	})
	return description
}

func (r *routerLab) icmpErrors() {
	expect := func(got, want string) {
		r.Helper()
		if got != want {
			r.Errorf("got %q, want %q", got, want)
		}
	}
	for _, path := range [][5]string{
		{"near", "203.0.113.1", "outside", "203.0.113.10", "10.1.0.1"},
		{"outside", "203.0.113.11", "far", "203.0.113.1", "203.0.113.11"},
		{"green1", "10.1.0.11", "far", "10.2.0.10", "10.2.0.1"},
	} {
		from, to, server, source, firstHop := path[0], path[1], path[2], path[3], path[4]
		port := int(r.FreshPort())
		stop := r.serve(server, port)
		conn := r.accelerated(r.reaches(from, "udp", fmt.Sprint(to, ":", port), fmt.Sprint(server, ":", port), source))
		r.Must(ipv4.NewConn(conn.Conn).SetTTL(1))
		expect(r.provoke(from, conn, 10), "time exceeded/0 from "+firstHop)
		r.Must(ipv4.NewConn(conn.Conn).SetTTL(2))
		r.accelerated(conn)
		stop()
		expect(r.provoke(from, conn, 10), "destination unreachable/3 from "+to)
	}

	// The external network has a larger MTU than the tenant's. Once told so, the sender fragments.
	conn := r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
	expect(r.provoke("outside", conn, 1472), "destination unreachable/4 from 203.0.113.10")
	routes, err := r.Outside.Netlink.RouteGet(netip.MustParseAddr("203.0.113.10").AsSlice())
	if r.Must(err); routes[0].MTU != 1450 {
		r.Errorf("the outside has learnt the MTU %d, want 1450", routes[0].MTU)
	}
	large := strings.Repeat("x", 1471) + "\n"
	r.Await(func() error { return conn.RoundTrip(large, 2*time.Second) })
}

func (r *routerLab) movedWhileFast() {
	for i, vm := range []string{"near", "far"} {
		floating := &r.router().FloatingIPs[i]
		address := floating.Address.String()
		inbound := r.accelerated(r.reaches("outside", "udp", address, vm, "203.0.113.1"))
		stream := r.accelerated(r.reaches("outside", "tcp", address, vm, "203.0.113.1"))
		outbound := r.accelerated(r.reaches(vm, "udp", "203.0.113.1", "outside", address))
		heir := []string{"spare", "green2"}[i]
		floating.FixedIP = r.VM(heir).IPv4()
		r.Reapply()
		if r.alive(inbound); inbound.Server != heir+":7000" {
			r.Fatalf("an open flow still reaches %s", inbound.Server)
		}
		if r.alive(outbound); outbound.Source.Addr().String() != "203.0.113.2" {
			r.Fatalf("the old VM still sends as %s", outbound.Source)
		}
		r.broken(stream)
		r.accelerated(inbound)
	}
}

func (r *routerLab) unforwardedWhileFast() {
	r.forwardPorts()
	r.Reapply()
	conn := r.accelerated(r.reaches("outside", "udp", "203.0.113.20:1005", "spare", "203.0.113.1"))
	floating := &r.router().FloatingIPs[len(r.router().FloatingIPs)-1]
	floating.PortForwardings = floating.PortForwardings[:1]
	r.Reapply()
	r.broken(conn)
}

func (r *routerLab) scopedWhileFast() {
	r.Topology.Network("blue").AddressScope, r.Topology.Network("green").AddressScope = "one", "one"
	r.Reapply()
	conn := r.accelerated(r.reaches("green2", "udp", "10.1.0.12", "spare", "10.2.0.11"))
	r.Topology.Network("green").AddressScope = "another"
	r.Reapply()
	r.broken(conn)
}

func (r *routerLab) fastVLAN() {
	r.useVLANGateway()
	for address, vm := range map[string]string{"192.0.2.10": "near", "192.0.2.11": "far"} {
		r.accelerated(r.reaches("tagged", "udp", address, vm, "192.0.2.1"))
		r.Must(r.accelerated(r.reaches("tagged", "tcp", address, vm, "192.0.2.1")).Echo(256 << 10))
	}
}

func (r *routerLab) restartsWhileFast() {
	conn := r.accelerated(r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1"))
	r.withoutLoss(func() {
		r.Here.L3.Kill()
		r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
		r.restart(func() {})
		r.killAgents()
		r.startAgents()
	})
	r.accelerated(conn)
}

func (r *routerLab) foreignRulesWhileFast() {
	r.configure("[DEFAULT]\nperiodic_interval = 2")
	r.restart(func() {})
	conn := r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
	r.inside("iptables", "-A", "FORWARD", "-d", "10.1.0.10")
	r.Await(func() error {
		if status := r.RouterStatus("r1"); status.Accelerated || !strings.Contains(status.Reason, "filter FORWARD") {
			return fmt.Errorf("the router is %+v", status)
		}
		return nil
	})
	r.inside("iptables", "-Z", "FORWARD")
	for range routedBatch {
		r.alive(conn)
	}
	r.expectText("the rule's counter", r.inside("iptables", "-vS", "FORWARD"), true, fmt.Sprintf("-d 10.1.0.10/32 -c %d ", routedBatch))
	r.inside("iptables", "-D", "FORWARD", "-d", "10.1.0.10")
	r.accelerated(conn)
}
