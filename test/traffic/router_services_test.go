//go:build e2e

package traffic_test

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const routerLogPath = lab.StateDir + "/routers.log"

func TestRouterServices(t *testing.T) {
	config := distributedRouting + "[network_log]\nlocal_output_log_base = " + routerLogPath
	r := newRouterLabWith(t, lab.Options{Accelerate: true, NIC: lab.Tap, L2Population: true, Config: config}, addFloatingGateways)
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	// The outside takes the tenants' IPv6 subnets for a part of its link, as it does where they are published.
	r.Shell(r.Outside, "ip route add fd00:1::/64 dev $1; ip route add fd00:2::/64 dev $1", lab.GuestNIC)
	r.step("each connection through SNAT is logged once", func(r *routerLab) { r.snatLog("qrouter-r1"); r.floodedLog() })
	r.step("only published addresses are reached", (*routerLab).ndpProxy)
	r.step("a firewall's verdicts are logged", func(r *routerLab) { r.firewallLog(); r.publishedBehindFirewall() })
	// A connection that outlives its helper's rule keeps its namespace's SNAT slow, so helpers come last.
	r.step("related connections find their way through SNAT", func(r *routerLab) { r.conntrackHelpers("qrouter-r1") })
	r.step("a distributed router", func(r *routerLab) {
		r.router().Distributed = true
		r.snatLog("snat-r1")
		r.distributedNDPProxy()
		r.firewallLog()
		r.conntrackHelpers("snat-r1")
	})
}

// logged counts node1's records that match a pattern.
func (r *routerLab) logged(pattern string) int {
	r.Helper()
	text := labtest.Value(os.ReadFile(r.Here.Path(routerLogPath)))(r)
	return len(regexp.MustCompile("(?m)"+pattern).FindAll(text, -1))
}

func (r *routerLab) awaitLogged(count int, pattern string) {
	r.Helper()
	r.AwaitThat("the log has "+pattern, func() error { return labtest.Equal(r.logged(pattern), count) })
}

// manyConnections makes enough for the later ones to open in the fast path, if they may, and stays below the log's limit.
func (r *routerLab) manyConnections(from, to string) (count int) {
	r.Helper()
	const connections = 20
	for range connections {
		r.Must(labtest.Value(r.dial(from, "tcp", to, labtest.Patience))(r).Close())
		time.Sleep(time.Second / model.MinLogRate)
	}
	return connections
}

func (r *routerLab) opened(name string) *lab.Namespace {
	r.Helper()
	ns := labtest.Value(r.Here.OpenNamespace(name))(r)
	r.Cleanup(ns.Close)
	return ns
}

func (r *routerLab) acceleratedThrough(namespace string, conn *labtest.Probe) {
	r.Helper()
	r.awaitBypassOf(r.opened(namespace), "to "+conn.Server, 2*routedBatch, func() {
		for range routedBatch {
			r.alive(conn)
		}
	})
}

// expectAdopted restarts the agent, which must then find every rule as it spells it.
func (r *routerLab) expectAdopted() {
	r.Helper()
	r.restart(func() {})
	diff := labtest.Value(r.Here.Shunt(r.Deadline(), "check", "--diff", "--accelerate", "--agent", "l3-agent", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath))(r)
	r.expectText("check", diff, false, "tables ", "proxy fd00", "proxy_ndp")
}

func (r *routerLab) snatLog(namespace string) {
	r.Topology.Logs = []topology.Log{{Name: "audit", Router: "r1", Project: "demo"}}
	r.Reapply()
	r.expectAdopted()
	r.reaches("green2", "tcp", "203.0.113.1", "outside", "203.0.113.2")
	r.reaches("near", "tcp", "203.0.113.1", "outside", "203.0.113.10")
	port := r.FreshPort()
	r.serve("outside", int(port))
	to := fmt.Sprint("203.0.113.1:", port)

	// A floating IP is no SNAT.
	r.manyConnections("near", to)
	for _, network := range []string{"udp", "tcp"} {
		r.acceleratedThrough(namespace, labtest.Value(r.dial("green2", network, to, labtest.Patience))(r))
	}
	count := 1 + r.manyConnections("green2", to)
	const record = `^\S+ \S+ \d+ INFO neutron.agent.l3.extensions.snat_log \[-\] action=ACCEPT, project_id=demo, log_resource_ids=\['audit'\], router=r1, ` +
		`pkt=ethernet\(\S+\)ipv4\(csum=\d+,dst='203.0.113.1',\S+,src='10.2.0.11',\S+\)`
	r.awaitLogged(count, record+fmt.Sprintf(`tcp\(ack=0,bits=2,csum=\d+,dst_port=%d,`, port))
	r.awaitLogged(count+1, fmt.Sprintf(`dst_port=%d,`, port))
	if status := r.RouterStatus("r1"); !status.SNATLogged || !status.Accelerated {
		r.Errorf("the router is %+v", status)
	}
}

func (r *routerLab) floodedLog() {
	began, port := time.Now(), r.FreshPort()
	socket := labtest.Value(r.At("green1").ListenPacket("udp", ":0"))(r)
	defer socket.Close()
	var sent uint16
	r.AwaitThat("status counts what is left out", func() error {
		for range 200 {
			sent++
			to := netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 19, byte(sent >> 8), byte(sent)}), port)
			labtest.Value(socket.WriteTo([]byte("flood"), net.UDPAddrFromAddrPort(to)))(r)
		}
		if log := labtest.Value(r.Here.RoutingStatus(r.Deadline()))(r).NetworkLog; log.LeftOut == 0 {
			return fmt.Errorf("the log is %+v", log)
		}
		return nil
	})
	written := r.logged(fmt.Sprintf(`dst_port=%d,`, port))
	if most := model.MinLogBurst + int(time.Since(began).Seconds()*model.MinLogRate); written == 0 || written > most {
		r.Errorf("the flood has left %d records, want 1 to %d", written, most)
	}
}

// ftpSession is the control connection of an FTP client behind SNAT, with both of its ends.
type ftpSession struct {
	client, server net.Conn
	commands       *bufio.Reader
}

func (r *routerLab) openFTP(port uint16) (s ftpSession) {
	r.Helper()
	listener := labtest.Value(r.Outside.Listen("tcp", fmt.Sprint(":", port)))(r)
	defer listener.Close()
	s.client = labtest.Value(r.At("green2").Dial(r.Deadline(), "tcp", fmt.Sprint("203.0.113.1:", port)))(r)
	s.server = labtest.Value(listener.Accept())(r)
	r.Cleanup(func() { s.client.Close(); s.server.Close() })
	r.Must(s.server.SetDeadline(time.Now().Add(labtest.Patience)))
	s.commands = bufio.NewReader(s.server)
	return s
}

// command returns a command as the server receives it.
func (r *routerLab) command(s ftpSession, format string, args ...any) string {
	r.Helper()
	labtest.Value(fmt.Fprintf(s.client, format+"\r\n", args...))(r)
	return labtest.Value(s.commands.ReadString('\n'))(r)
}

// offerData has the client name a port for active mode, and returns what the server is told.
func (r *routerLab) offerData(s ftpSession) string {
	r.Helper()
	// A connection without a helper has its lease long before this ends.
	for range 5 * routedBatch {
		r.command(s, "NOOP")
		time.Sleep(2 * time.Millisecond)
	}
	port := r.FreshPort()
	r.serve("green2", int(port))
	var ip [4]byte
	var high, low uint16
	labtest.Value(fmt.Sscanf(r.command(s, "PORT 10,2,0,11,%d,%d", port>>8, port&0xff), "PORT %d,%d,%d,%d,%d,%d", &ip[0], &ip[1], &ip[2], &ip[3], &high, &low))(r)
	return netip.AddrPortFrom(netip.AddrFrom4(ip), high<<8|low).String()
}

// fetchByTFTP has a server answer from another port than it was asked on.
func (r *routerLab) fetchByTFTP(port uint16, limit time.Duration) error {
	r.Helper()
	listen := func(at string, port uint16) net.PacketConn {
		socket := labtest.Value(r.At(at).ListenPacket("udp", fmt.Sprint(":", port)))(r)
		r.Cleanup(func() { socket.Close() })
		r.Must(socket.SetDeadline(time.Now().Add(labtest.Patience)))
		return socket
	}
	client, server, transfer := listen("green2", 0), listen("outside", port), listen("outside", 0)
	labtest.Value(client.WriteTo([]byte("\x00\x01file\x00octet\x00"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(lab.OutsideAddress.Addr(), port))))(r)
	buffer := make([]byte, 100)
	_, asker, err := server.ReadFrom(buffer)
	r.Must(err)
	labtest.Value(transfer.WriteTo([]byte("\x00\x03\x00\x01data"), asker))(r)
	r.Must(client.SetDeadline(time.Now().Add(limit)))
	_, _, err = client.ReadFrom(buffer)
	return err
}

func (r *routerLab) conntrackHelpers(namespace string) {
	ftp, tftp := r.FreshPort(), r.FreshPort()
	r.router().ConntrackHelpers = []topology.ConntrackHelper{
		{Helper: "ftp", Protocol: topology.TCP, Port: ftp}, {Helper: "tftp", Protocol: topology.UDP, Port: tftp},
		{Helper: "no-such", Protocol: topology.TCP, Port: 1},
	}
	r.Reapply()
	r.expectAdopted()
	if status := r.RouterStatus("r1"); status.ConntrackHelpers != 2 || !strings.Contains(fmt.Sprint(status.Warnings), "the kernel has no helper no-such") {
		r.Errorf("the router is %+v", status)
	}
	r.reaches("green2", "tcp", "203.0.113.1", "outside", "203.0.113.2")
	session := r.openFTP(ftp)
	for range 2 {
		data := r.offerData(session)
		r.expectText("the data address", data, true, "203.0.113.2:")
		r.alive(labtest.Value(r.dial("outside", "tcp", data, labtest.Patience))(r))
	}
	r.Must(r.fetchByTFTP(tftp, labtest.Patience))
	r.acceleratedThrough(namespace, r.reaches("green2", "tcp", "203.0.113.1", "outside", "203.0.113.2"))

	// Other ports have no helper.
	r.expectText("the data address", r.offerData(r.openFTP(r.FreshPort())), true, "10.2.0.11:")
	if err := r.fetchByTFTP(r.FreshPort(), routerSilence); !errors.Is(err, os.ErrDeadlineExceeded) {
		r.Errorf("without a helper, the transfer ends with %v", err)
	}
}

func (r *routerLab) publish(addresses ...string) {
	r.Helper()
	r.router().NDPProxy = new(topology.NDPProxy)
	for _, address := range addresses {
		r.router().NDPProxy.Addresses = append(r.router().NDPProxy.Addresses, netip.MustParseAddr(address))
	}
	r.Reapply()
}

func (r *routerLab) proxyEntries(namespace string) string {
	r.Helper()
	return r.in(namespace, "ip", "-6", "neighbour", "show", "proxy")
}

func (r *routerLab) ndpProxy() {
	r.blocked("outside", "fd00:1::11")
	r.publish("fd00:1::10", "fd00:1::11")
	r.expectAdopted()
	kept := r.accelerated(r.reaches("outside", "tcp", "fd00:1::10", "near", "2001:db8::1"))
	inbound := r.accelerated(r.reaches("outside", "udp", "fd00:1::11", "far", "2001:db8::1"))
	r.manyConnections("outside", "fd00:1::11")
	r.manyConnections("far", "2001:db8::1")

	// The outside goes on sending to the gateway, as if it had a route.
	r.Command(r.Outside, "ip", "route", "add", "fd00:1::11", "via", "2001:db8::2")
	defer r.Command(r.Outside, "ip", "route", "del", "fd00:1::11")
	r.publish("fd00:1::10")
	r.expectText("proxy entries", r.proxyEntries("qrouter-r1"), false, "fd00:1::11")
	r.broken(inbound)
	// The second attempt finds the path that the first has taken outwards.
	for range 2 {
		r.blocked("far", "2001:db8::1")
	}
	r.blocked("outside", "fd00:1::11")
	r.alive(kept)

	r.router().NDPProxy = nil
	r.Reapply()
	r.reaches("outside", "tcp", "fd00:1::11", "far", "2001:db8::1")
	r.expectText("proxy entries", r.proxyEntries("qrouter-r1"), false, "fd00")
	r.expectText("sysctl", r.inside("cat", "/proc/sys/net/ipv6/conf/"+r.desired().Gateway.Device()+"/proxy_ndp"), true, "0")
}

func (r *routerLab) distributedNDPProxy() {
	node2 := r.on("node2")
	// No port has the last of these, so the SNAT namespace answers for it.
	r.publish("fd00:1::10", "fd00:1::11", "fd00:1::99")
	node2.expectAdopted()
	r.Command(r.Outside, "ip", "-6", "neighbour", "flush", "all")
	r.expectText("node1", r.proxyEntries("fip-public"), true, "fd00:1::10")
	r.expectText("node2", node2.proxyEntries("fip-public"), true, "fd00:1::11")
	r.expectText("the SNAT namespace", r.proxyEntries("snat-r1"), true, "fd00:1::99")
	r.reaches("outside", "tcp", "fd00:1::10", "near", "2001:db8::1")
	inbound := r.reaches("outside", "tcp", "fd00:1::11", "far", "2001:db8::1")
	r.manyConnections("far", "2001:db8::1")
	r.manyConnections("outside", "fd00:1::11")
	r.publish("fd00:1::10")
	r.broken(inbound)
	r.expectText("node2", node2.proxyEntries("fip-public")+node2.in("fip-public", "ip", "-6", "route"), false, "fd00:1::11")
}

// firewallLog leaves the network green with a firewall that drops one port and rejects another.
func (r *routerLab) firewallLog() {
	allowed, denied, rejected := r.FreshPort(), r.FreshPort(), r.FreshPort()
	to := func(action model.FirewallAction, port uint16) topology.FirewallRule {
		return topology.FirewallRule{Action: action, Protocol: topology.TCP, DestinationPorts: topology.PortRange{Min: port, Max: port}}
	}
	rules := []topology.FirewallRule{to(model.FirewallDeny, denied), to(model.FirewallReject, rejected), {Action: model.FirewallAllow}}
	r.Topology.FirewallGroups = []topology.FirewallGroup{{Name: "edge", Ingress: rules, Egress: rules}}
	r.router().Interface("green").FirewallGroup = "edge"
	r.Topology.Logs = []topology.Log{{Name: "all", FirewallGroup: "edge", Project: "demo"}, {Name: "drops", FirewallGroup: "edge", Event: "drop", Project: "demo"}}
	r.Reapply()
	r.expectAdopted()
	for _, port := range []uint16{allowed, denied, rejected} {
		r.serve("outside", int(port))
	}
	conn := r.reaches("green2", "tcp", "203.0.113.1", "outside", "203.0.113.2")
	if !r.router().Distributed {
		r.accelerated(conn)
	}
	count := r.manyConnections("green2", fmt.Sprint("203.0.113.1:", allowed))
	r.blocked("green2", fmt.Sprint("203.0.113.1:", denied))
	r.blocked("green2", fmt.Sprint("203.0.113.1:", rejected))
	record := func(action, logs string, port uint16) string {
		return fmt.Sprintf(`INFO neutron_fwaas.services.logapi.agents.drivers.iptables.log \[-\] action=%s, project_id=demo, log_resource_ids=\[%s\], port=%s, `+
			`pkt=ethernet\(\S+\)ipv4\(\S+,src='10.2.0.11',\S+\)tcp\(ack=0,bits=2,csum=\d+,dst_port=%d,`, action, logs, r.desired().Interfaces[1].ID, port)
	}
	r.awaitLogged(count, record("ACCEPT", "'all'", allowed))
	for _, port := range []uint16{denied, rejected} {
		// A SYN that is sent again has another record.
		r.Await(func() error { return labtest.Equal(r.logged(record("DROP", "'all', 'drops'", port)) > 0, true) })
	}
}

// publishedBehindFirewall needs the firewall of firewallLog, which has no rule for IPv6.
func (r *routerLab) publishedBehindFirewall() {
	group := r.Topology.FirewallGroup("edge")
	closed := group.Ingress
	group.Ingress = append(group.Ingress, topology.FirewallRule{Action: model.FirewallAllow, Family: topology.IPv6})
	r.Command(r.Outside, "ip", "route", "add", "fd00:2::10", "via", "2001:db8::2")
	defer r.Command(r.Outside, "ip", "route", "del", "fd00:2::10")
	r.publish("fd00:2::10", "fd00:2::11")
	r.reaches("outside", "tcp", "fd00:2::10", "green1", "2001:db8::1")
	r.publish("fd00:2::11")
	r.reaches("outside", "tcp", "fd00:2::11", "green2", "2001:db8::1")
	r.blocked("outside", "fd00:2::10")
	r.Topology.FirewallGroup("edge").Ingress = closed
	r.Reapply()
	r.blocked("outside", "fd00:2::11")
}
