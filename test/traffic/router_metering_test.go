//go:build e2e

package traffic_test

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// The labels count only what has one of these addresses of the outside, which no other step uses.
const meteredUDP, meteredTCP = "198.18.1.1", "198.18.1.2"

const meteredPort = 7100

func meteringLabels() []topology.MeteringLabel {
	prefix := func(text string) (p topology.Prefix) {
		_ = p.UnmarshalText([]byte(text)) // Empty text leaves it matching all.
		return p
	}
	rule := func(direction model.Direction, source, destination string) topology.MeteringRule {
		return topology.MeteringRule{Direction: direction, Source: prefix(source), Destination: prefix(destination)}
	}
	notFar := rule(model.Egress, "10.1.0.11", "")
	notFar.Excluded = true
	return []topology.MeteringLabel{
		{Name: "both", Rules: []topology.MeteringRule{rule(model.Ingress, meteredUDP, ""), rule(model.Egress, "", meteredUDP)}},
		{Name: "to-near", Routers: []string{"r1"}, Rules: []topology.MeteringRule{rule(model.Ingress, meteredUDP, "10.1.0.10")}},
		// Where two rules overlap, a packet counts twice.
		{Name: "not-far", Rules: []topology.MeteringRule{rule(model.Egress, "", meteredUDP), rule(model.Egress, "10.2.0.0/24", meteredUDP), notFar}},
		{Name: "tcp", Rules: []topology.MeteringRule{rule(model.Ingress, meteredTCP, ""), rule(model.Egress, "", meteredTCP)}},
		// Traffic between subnets does not cross the gateway.
		{Name: "inside", Rules: []topology.MeteringRule{rule(model.Ingress, "10.0.0.0/8", "10.0.0.0/8"), rule(model.Egress, "10.0.0.0/8", "10.0.0.0/8")}},
	}
}

// meteredLab sends traffic, and knows what each label should make of it.
type meteredLab struct {
	*routerLab
	flows map[string]net.Conn
	tcp   *labtest.Probe
	want  map[string]model.Traffic
	// reported has what the agents that have ended had logged.
	reported string
}

func (r *routerLab) startMetering() *meteredLab {
	r.Pace = 300 * time.Millisecond // Each check reads all logs.
	m := &meteredLab{routerLab: r, flows: map[string]net.Conn{}, want: map[string]model.Traffic{"inside": {}}}
	// The kernel datapath is tested under emulation, where each measurement takes long.
	interval := map[bool]float64{false: 0.3, true: 2}[r.Datapath == model.KernelDatapath]
	for _, member := range r.Members {
		r.on(member.Name).configure(fmt.Sprintf("[DEFAULT]\nmeasure_interval = %g\nreport_interval = 1\ngranular_traffic_data = true", interval))
	}
	r.Must(r.Outside.AddAddress("lo", netip.MustParsePrefix(meteredUDP+"/32"), netip.MustParsePrefix(meteredTCP+"/32")))
	r.Topology.MeteringLabels = meteringLabels()
	r.Reapply()
	r.Shell(r.Outside, `iptables -A INPUT -d "$1"; iptables -A OUTPUT -s "$1"`, meteredTCP)

	echo := labtest.Value(r.Outside.ListenPacket("udp4", fmt.Sprint(meteredUDP, ":", meteredPort)))(r)
	r.Cleanup(func() { echo.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, from, err := echo.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = echo.WriteTo(buffer[:n], from) // The sender notices a lost answer.
		}
	}()
	for _, name := range []string{"near", "far", "green2"} {
		// This shows that the way is open, by an address that is not counted.
		r.Await(func() error { _, err := r.dial(name, "tcp", "198.18.0.1", 2*time.Second); return err })
		m.flows[name] = m.open(name)
	}
	m.tcp = r.reaches("far", "tcp", meteredTCP, "outside", "203.0.113.11")
	return m
}

func (m *meteredLab) open(from string) net.Conn {
	conn := labtest.Value(m.At(from).Dial(m.Deadline(), "udp4", fmt.Sprint(meteredUDP, ":", meteredPort)))(m)
	m.Cleanup(func() { conn.Close() })
	return conn
}

// exchange sends a datagram from a VM, and waits for its echo.
func (m *meteredLab) exchange(from string, conn net.Conn, size int) error {
	const headers = 28
	times := map[string]uint64{"both": 2, "to-near": map[string]uint64{"near": 1}[from], "not-far": map[string]uint64{"near": 1, "green2": 2}[from]}
	for label, n := range times {
		m.want[label] = m.want[label].Plus(model.Traffic{Packets: n, Bytes: n * uint64(headers+size)})
	}
	err := conn.SetDeadline(time.Now().Add(labtest.Patience))
	if err == nil {
		_, err = conn.Write(make([]byte, size))
	}
	if err == nil {
		_, err = conn.Read(make([]byte, size))
	}
	return err
}

// round sends on each lasting flow and connection.
func (m *meteredLab) round(size int) error {
	for from, conn := range m.flows {
		if err := m.exchange(from, conn, size); err != nil {
			return fmt.Errorf("%s: %w", from, err)
		}
	}
	return m.tcp.Exchange()
}

// send adds flows and connections that end at once, and traffic that no label counts.
func (m *meteredLab) send() {
	m.Helper()
	for i := range 30 {
		m.Must(m.round(1 + 40*i))
		if i%3 == 0 {
			m.Must(m.exchange("near", m.open("near"), 50))
			m.Must(m.reaches("near", "tcp", meteredTCP, "outside", "203.0.113.10").Close())
			m.reaches("near", "udp", "10.2.0.10", "green1", "10.1.0.10")
		}
	}
}

// during keeps sending while disturb runs.
func (m *meteredLab) during(disturb func()) {
	m.Helper()
	var err error
	stop := m.Background(func(ctx context.Context) {
		for i := 0; ctx.Err() == nil && err == nil && i < 20000; i++ {
			err = m.round(100)
			time.Sleep(10 * time.Millisecond)
		}
	})
	disturb()
	stop()
	m.Must(err)
}

// counted adds up the nodes' labels by name.
func (m *meteredLab) counted() map[string]admin.MeteredLabel {
	sums := map[string]admin.MeteredLabel{}
	for _, member := range m.Members {
		for _, label := range labtest.Value(member.MeteringStatus(m.Deadline()))(m).Labels {
			name := string(label.Name)
			label.Traffic, label.FastPackets = label.Plus(sums[name].Traffic), label.FastPackets+sums[name].FastPackets
			sums[name] = label
		}
	}
	return sums
}

var (
	outsideCounter = regexp.MustCompile(`\[(\d+):(\d+)\] -A \w+ -[sd] ` + meteredTCP)
	loggedReport   = regexp.MustCompile(`l3\.meter\.label .*message_id\W+([\w-]+).*bytes:(\d+) .*label_name:(\S+) .*pkts:(\d+) `)
)

func trafficOf(packets, bytes string) (t model.Traffic) {
	t.Packets, _ = strconv.ParseUint(packets, 10, 64) // The patterns match only digits.
	t.Bytes, _ = strconv.ParseUint(bytes, 10, 64)
	return t
}

// expectTotals waits until status and the reports have exactly what was sent. The outside's own rules count the TCP.
func (m *meteredLab) expectTotals() {
	m.Helper()
	m.Await(func() error {
		m.want["tcp"] = model.Traffic{}
		for _, match := range outsideCounter.FindAllStringSubmatch(m.Command(m.Outside, "iptables-save", "-c"), -1) {
			m.want["tcp"] = m.want["tcp"].Plus(trafficOf(match[1], match[2]))
		}
		shown := map[string]model.Traffic{}
		for name, label := range m.counted() {
			shown[name] = label.Traffic
		}
		if !maps.Equal(shown, m.want) {
			return fmt.Errorf("sent %v,\nbut status has %v", m.want, shown)
		}
		return m.checkReports()
	})
}

func (m *meteredLab) checkReports() error {
	reported, logs, seen := map[string]model.Traffic{}, m.reported, map[string]bool{}
	for _, member := range m.Members {
		logs += member.Metering.Process.Log()
	}
	// An agent that is killed may repeat a report, under the same id.
	for _, match := range loggedReport.FindAllStringSubmatch(logs, -1) {
		if !seen[match[1]] {
			seen[match[1]], reported[match[3]] = true, reported[match[3]].Plus(trafficOf(match[4], match[2]))
		}
	}
	if !maps.Equal(reported, m.want) {
		return fmt.Errorf("sent %v,\nbut the reports have %v", m.want, reported)
	}
	return nil
}

// expectFast sends until the fast path has counted most of what was sent.
func (m *meteredLab) expectFast() {
	m.Helper()
	m.Await(func() error {
		before := m.counted()["both"]
		m.send()
		m.expectTotals()
		after := m.counted()["both"]
		if all, fast := after.Packets-before.Packets, after.FastPackets-before.FastPackets; fast < all*8/10 {
			return fmt.Errorf("%d of %d packets were fast; the router is %+v", fast, all, m.RouterStatus("r1"))
		}
		return nil
	})
}

// restart ends an agent of node1, and starts it again after meanwhile, or after a moment.
func (m *meteredLab) restart(agent *lab.Agent, kill bool, meanwhile func()) {
	m.Helper()
	process := agent.Process
	if kill {
		agent.Kill()
	} else {
		m.Must(agent.Stop(m.Deadline()))
	}
	if agent == m.Here.Metering {
		m.reported += process.Log()
	}
	if time.Sleep(300 * time.Millisecond); meanwhile != nil {
		meanwhile()
	}
	m.Must(agent.Start(m.Deadline()))
	m.Must(m.Sync(m.Deadline()))
}

func (r *routerLab) metering() { r.startMetering().expectFast() }

func TestRouterMetering(t *testing.T) {
	r := newRouterLab(t, lab.Options{Accelerate: true, L2Population: true, NIC: lab.Tap})
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	r.step("the stock agent's labels keep the router slow", (*routerLab).stockMetering)
	r.step("restarts and changes lose no count", (*routerLab).meteringEndures)
}

func (r *routerLab) meteringEndures() {
	m := r.startMetering()
	m.expectFast()

	m.Log("restarts and the kill switch lose and repeat nothing")
	m.during(func() {
		m.restart(m.Here.Metering, true, nil)
		m.restart(m.Here.Metering, false, nil)
		m.restart(m.Here.L3, true, nil)
		m.restart(m.Here.L2, false, nil)
		m.FastPath("off")
	})
	m.send()
	m.during(func() { m.FastPath("on") })
	m.expectTotals()
	m.expectFast()

	m.Log("what was counted outlasts the programs, as in an upgrade")
	m.restart(m.Here.Metering, true, func() {
		m.send()
		m.configure("[fastpath]\nmax_flows = 4096")
		m.restart(m.Here.L2, false, nil)
		m.send()
	})
	m.expectTotals()
	m.expectFast()

	m.Log("a changed rule keeps its label's count, and a lost one is repaired")
	m.Topology.MeteringLabels[1].Rules[0].Destination.Prefix = netip.MustParsePrefix("10.1.0.10/31")
	m.Topology.MeteringLabels[1].Rules = append(m.Topology.MeteringLabels[1].Rules, topology.MeteringRule{
		Direction: model.Ingress, Destination: topology.Prefix{Prefix: netip.MustParsePrefix("10.1.0.11/32")}, Excluded: true,
	})
	m.Reapply()
	m.inside("iptables", "-F", "neutron-meter-FORWARD")
	m.Await(func() error { return labtest.Contains(m.inside("iptables-save"), "-A neutron-meter-FORWARD ") })
	m.Must(m.Sync(m.Deadline()))
	m.expectFast()
	check := m.Exec(labtest.Binary(m), "check", "--agent", "metering-agent", "--diff", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath)
	m.Must(labtest.Contains(check, "1 of the node's routers would be metered", "0 to add, 0 to remove, 0 to alter"))
	m.Must(labtest.Matches(m.Exec(labtest.Binary(m), "status"), fmt.Sprintf(`to-near +r1 +%d +%d `, m.want["to-near"].Packets, m.want["to-near"].Bytes)))

	m.Log("a router that leaves is read once more")
	m.configure("[DEFAULT]\nmeasure_interval = 3600")
	m.restart(m.Here.Metering, false, nil)
	for from, conn := range m.flows {
		for range routedBatch {
			m.Must(m.exchange(from, conn, 10))
		}
	}
	m.router().AdminUp = new(false)
	m.Reapply()
	m.restart(m.Here.Metering, false, nil)
	m.Await(m.checkReports)
	m.router().AdminUp = nil
	m.Reapply()
	m.expectText("the rules", m.inside("iptables-save"), true, "-j neutron-meter-l-")

	m.Log("the last label takes the chains with it")
	m.Topology.MeteringLabels = nil
	m.Reapply()
	if rules := m.inside("iptables-save", "-t", "filter"); strings.Contains(rules, "neutron-meter") || len(m.counted()) > 0 {
		m.Fatalf("status has %v, and the router\n%s", m.counted(), rules)
	}
}

// stockMetering writes what the stock agent does for its first label, and leaves what that does after its last.
func (r *routerLab) stockMetering() {
	const (
		first = "*filter\n:neutron-meter-FORWARD - [0:0]\n:neutron-meter-local - [0:0]\n:neutron-meter-r-1 - [0:0]\n:neutron-meter-l-1 - [0:0]\n" +
			"-I FORWARD 2 -j neutron-meter-FORWARD\n-I neutron-filter-top 1 -j neutron-meter-local\n-A neutron-meter-FORWARD -j neutron-meter-r-1\n" +
			"-A neutron-meter-r-1 -d 10.1.0.10 -i qg-+ -j neutron-meter-l-1\n-A neutron-meter-l-1\nCOMMIT\n" +
			"*raw\n:neutron-meter-PREROUTING - [0:0]\n-I PREROUTING 1 -j neutron-meter-PREROUTING\nCOMMIT\n"
		last = "*filter\n-F neutron-meter-FORWARD\n-F neutron-meter-r-1\n-F neutron-meter-l-1\n-X neutron-meter-r-1\n-X neutron-meter-l-1\nCOMMIT\n"
	)
	restore := func(rules string) { r.inside("sh", "-ec", `printf %s "$0" | iptables-restore --noflush`, rules) }
	// Without repairs, only the watch can notice.
	r.configure("[DEFAULT]\nperiodic_interval = 0")
	r.restart(func() {})
	conn := r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
	restore(first)
	time.Sleep(2 * time.Second)
	for range routedBatch {
		r.alive(conn)
	}
	r.expectText("the label's counter", r.inside("iptables", "-vS", "neutron-meter-l-1"), true, fmt.Sprintf("-c %d ", routedBatch))
	restore(last)
	r.accelerated(conn)
}
