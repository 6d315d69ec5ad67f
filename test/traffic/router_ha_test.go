//go:build e2e && !guest

// Under emulation a node misses advertisements for lack of processor time, so these tests run only natively.

package traffic_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	advertInterval = time.Second
	haConfig       = "[DEFAULT]\nha_vrrp_advert_int = 1\nha_vrrp_auth_password = secret\nha_conntrackd_enabled = true\n" +
		distributedRouting + "check_child_processes_interval = 1\n"
	haFiles = lab.StateDir + "/ha_confs/"
)

func electedOnTwoNodes(vrid uint8) *topology.HA {
	return &topology.HA{Nodes: []string{"node1", "node2"}, Network: "election", VRID: vrid}
}

// newHALab has the router on node1 and node2. The VMs "remote" and "exposed" are on node3, which no failover touches.
func newHALab(t *testing.T, accelerate bool) *routerLab {
	t.Helper()
	// These tests mostly wait for elections.
	t.Parallel()
	options := lab.Options{Accelerate: accelerate, NIC: lab.Tap, L2Population: true, Config: haConfig}
	return newRouterLabWith(t, options, func(file *topology.File) {
		file.Nodes = append(file.Nodes, topology.Node{Name: "node3", TunnelAddress: netip.MustParseAddr("10.91.0.3")})
		addFloatingGateways(file)
		file.Networks = append(file.Networks, topology.Network{Name: "election", Type: model.NetworkVXLAN, VNI: 9})
		for i, name := range []string{"remote", "exposed"} {
			port := *file.Port("green1")
			port.Name, port.Node, port.MAC[5] = name, "node3", byte(0x20+i)
			port.Addresses = []netip.Addr{netip.MustParseAddr(fmt.Sprint("10.2.0.2", i)), netip.MustParseAddr(fmt.Sprint("fd00:2::2", i))}
			file.Ports = append(file.Ports, port)
		}
		router := file.Router("r1")
		router.Node, router.HA = "", electedOnTwoNodes(1)
		router.FloatingIPs = append(router.FloatingIPs,
			topology.FloatingIP{Address: netip.MustParseAddr("203.0.113.12"), FixedIP: netip.MustParseAddr("10.2.0.21")})
	})
}

func TestRouterHA(t *testing.T) {
	r := newHALab(t, true)
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	r.step("the primary carries every path, and the backup is silent", (*routerLab).primaryAndBackup)
	r.step("keepalived waits for its port to be wired", (*routerLab).unwiredHAPort)
	r.step("restarts cause no failover", (*routerLab).haRestarts)
	r.step("a storm of changes causes no failover", (*routerLab).haStorm)
	r.step("the primary is cut off", (*routerLab).failover)
	r.step("only the primary is accelerated", (*routerLab).acceleratedPrimary)
	r.step("a failover while the agents are down", (*routerLab).unattendedFailover)
}

func TestRouterHAFaults(t *testing.T) {
	r := newHALab(t, false)
	r.step("a new primary answers for published addresses", (*routerLab).publishedAcrossFailover)
	r.step("a killed keepalived leaves no second primary", (*routerLab).killedKeepalived)
	r.step("routes that keepalived leaves behind are removed", (*routerLab).leftRoutes)
	r.step("a primary without its next hop gives way", (*routerLab).healthCheck)
	r.step("a lost port is plugged again, and gets its addresses", (*routerLab).lostHADevice)
	r.haMemory()
}

func TestRouterConversions(t *testing.T) {
	r := newHALab(t, false)
	r.elected()
	for _, kind := range []struct {
		name            string
		ha, distributed bool
	}{{"distributed and HA", true, true}, {"distributed", false, true}, {"legacy", false, false}, {"HA", true, false}} {
		t.Log("converting to", kind.name)
		router := r.router()
		router.Node, router.HA, router.Distributed = "node1", nil, kind.distributed
		if kind.ha {
			router.Node, router.HA = "", electedOnTwoNodes(1)
		}
		r.Reapply()
		if kind.ha {
			r.elected()
		} else if pid := r.keepalived("r1"); pid != "" || r.Exec("ls", haFiles) != "" {
			t.Errorf("%s: left are keepalived %q and the files %q", kind.name, pid, r.Exec("ls", haFiles))
		}
		r.haPaths()
		if !kind.distributed {
			r.expectNamespaces("qrouter-r1")
			r.expectText("the router", r.inside("sh", "-c", "ip rule; ip -6 rule; ip neighbour; ip link"), false, "from 10.", "from fd00", "PERMANENT", "rfp-")
		} else if kind.ha {
			if _, backup := r.elected(); backup.pid("haproxy") == "" || backup.pid("radvd") == "" {
				t.Error("the backup's local part does not serve its guests")
			}
			r.failover()
		}
	}
}

func (r *routerLab) haPaths() {
	r.Helper()
	r.everyPathWorks()
	r.reaches("remote", "tcp", "10.1.0.11", "far", "10.2.0.20")
	r.reaches("remote", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.reaches("remote", "tcp", "2001:db8:ffff::1", "outside", "fd00:2::20")
	r.reaches("outside", "tcp", "203.0.113.12", "exposed", "203.0.113.1")
}

// is returns nil if the node is in the election, and status and the state file agree that it has that state.
func (r *routerLab) is(want model.HAState) error {
	recorded, err := os.ReadFile(r.Here.Path(haFiles + "r1/state"))
	if status := r.RouterStatus("r1"); status.HAState != want || string(recorded) != string(want) || len(status.Warnings) > 0 {
		return errors.Join(err, fmt.Errorf("%s is not %s: its state file has %q, and status %+v", r.Here.Name, want, recorded, status))
	}
	if len(strings.Fields(r.keepalived("r1"))) != 2 {
		return fmt.Errorf("keepalived does not run on %s", r.Here.Name)
	}
	return nil
}

// elected waits until the router has one primary and one backup.
func (r *routerLab) elected() (primary, backup *routerLab) {
	r.Helper()
	primary, backup = r.on("node1"), r.on("node2")
	r.Await(func() error {
		if primary.is(model.HAPrimary) != nil {
			primary, backup = backup, primary
		}
		return errors.Join(primary.is(model.HAPrimary), backup.is(model.HABackup))
	})
	r.Must(r.Sync(r.Deadline()))
	return primary, backup
}

// keepalived returns the processes in keepalived's pidfiles.
func (r *routerLab) keepalived(router string) string {
	var pids []string
	for _, file := range []string{".pid.keepalived", ".pid.keepalived-vrrp"} {
		text, _ := os.ReadFile(r.Here.Path(haFiles + router + file))
		pids = append(pids, strings.Fields(string(text))...)
	}
	return strings.Join(pids, " ")
}

func (r *routerLab) expectSilence() {
	r.Helper()
	r.expectText("a backup's addresses", r.inside("ip", "-o", "address"), false, "qr-", "qg-")
	if haproxy, radvd := r.pid("haproxy"), r.pid("radvd"); haproxy+radvd != "" {
		r.Errorf("the backup runs haproxy %q and radvd %q", haproxy, radvd)
	}
}

func (r *routerLab) expectService() {
	r.Helper()
	if haproxy, radvd := r.pid("haproxy"), r.pid("radvd"); haproxy == "" || radvd == "" {
		r.Errorf("the primary runs haproxy %q and radvd %q", haproxy, radvd)
	}
}

func (r *routerLab) primaryAndBackup() {
	primary, backup := r.elected()
	r.haPaths()
	primary.expectService()
	backup.expectSilence()
}

// withoutFailover checks that no node gains or loses the primary's address while disturb runs.
func (r *routerLab) withoutFailover(disturb func()) {
	r.Helper()
	primary, backup := r.elected()
	identity := func() (text string) {
		for _, node := range []*routerLab{primary, backup} {
			text += node.keepalived("r1") + "\n"
		}
		return text
	}
	var monitors []*lab.Process
	for _, node := range []*routerLab{primary, backup} {
		monitor, err := node.Here.Start("monitor", "ip", "-n", "qrouter-r1", "-4", "monitor", "address")
		r.Must(err)
		defer monitor.Kill()
		// The monitor listens once it has shown this address.
		r.Await(func() error {
			node.inside("sh", "-c", "ip address add 127.0.0.2/8 dev lo; ip address del 127.0.0.2/8 dev lo")
			if monitor.Log() == "" {
				return errors.New("the monitor shows nothing")
			}
			return nil
		})
		monitors = append(monitors, monitor)
	}
	before := identity()
	r.withoutLoss(disturb)
	for _, monitor := range monitors {
		r.expectText("address events", monitor.Log(), false, "169.254.0.1/")
	}
	if after := identity(); after != before {
		r.Errorf("keepalived was %q, and is %q", before, after)
	}
}

func (r *routerLab) haRestarts() {
	r.withoutFailover(func() {
		for _, name := range []string{"node1", "node2"} {
			node := r.on(name)
			written := node.Exec("stat", "-c", "%y", haFiles+"r1/keepalived.conf")
			node.expectNoChange()
			node.Here.L3.Kill()
			node.restart(func() {})
			if now := node.Exec("stat", "-c", "%y", haFiles+"r1/keepalived.conf"); now != written {
				r.Errorf("%s has rewritten keepalived's configuration", name)
			}
		}
	})
}

// applyWithoutWaiting returns once the agents have read the topology, and before they have caught up with it.
func (r *routerLab) applyWithoutWaiting() {
	r.Helper()
	reloads := func() (count int) {
		for _, member := range r.Members {
			count += strings.Count(member.L2.Process.Log()+member.L3.Process.Log(), "topology reloaded")
		}
		return count
	}
	want := reloads() + 2*len(r.Members)
	ctx, cancel := context.WithCancel(r.Deadline())
	var apply sync.WaitGroup
	defer apply.Wait()
	defer cancel()
	apply.Go(func() { _ = r.Apply(ctx, r.Topology) })
	r.Await(func() error {
		if got := reloads(); got < want {
			return fmt.Errorf("%d agents have not read the topology", want-got)
		}
		return nil
	})
}

func (r *routerLab) haStorm() {
	primary, _ := r.elected()
	r.withoutFailover(func() {
		router := r.router()
		router.Interfaces = router.Interfaces[:1]
		router.FloatingIPs = router.FloatingIPs[:2]
		r.addRoute("172.16.0.0/24", "10.1.0.11")
		r.addRoute("172.16.0.0/24", "10.1.0.12")
		r.addRoute("172.17.0.0/24", "198.51.100.1")
		router.FloatingIPs = append(router.FloatingIPs, topology.FloatingIP{FixedIP: r.VM("spare").IPv4()})
		for i := range byte(20) {
			router.FloatingIPs[2].Address = netip.AddrFrom4([4]byte{203, 0, 113, 40 + i})
			r.applyWithoutWaiting()
		}
		r.Reapply()
		r.reaches("outside", "tcp", "203.0.113.59", "spare", "203.0.113.1")
	})
	r.expectText("addresses", primary.inside("ip", "address"), false, "203.0.113.4", "203.0.113.58", "10.2.0.1/")
	r.expectText("routes", primary.inside("ip", "route"), true, "nexthop via 10.1.0.11", "nexthop via 10.1.0.12", "172.17.0.0/24 via 198.51.100.1")
}

// cutOff cuts the primary off, and waits until the backup carries traffic.
func (r *routerLab) cutOff(primary *routerLab) {
	r.Helper()
	flow := r.reaches("remote", "udp", "203.0.113.1", "outside", "203.0.113.2")
	r.Must(primary.Here.CutOff())
	start := time.Now()
	r.Await(func() error { return flow.ExchangeWithin(200 * time.Millisecond) })
	outage := time.Since(start)
	r.Logf("traffic was back after %v", outage)
	if limit := 3*advertInterval + 2*time.Second; outage < advertInterval || outage > limit {
		r.Errorf("traffic was back after %v, want an outage of at most %v", outage, limit)
	}
}

// snatConnection opens a connection, and waits until the backup knows of it.
func (r *routerLab) snatConnection(backup *routerLab) *labtest.Probe {
	r.Helper()
	conn := r.reaches("remote", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	namespace := "qrouter-r1"
	if r.router().Distributed {
		namespace = "snat-r1"
	}
	r.Await(func() error {
		entries := backup.in(namespace, "cat", "/proc/net/nf_conntrack")
		for entry := range strings.Lines(entries) {
			if strings.Contains(entry, "ESTABLISHED") && strings.Contains(entry, fmt.Sprintf("dport=%d ", conn.Source.Port())) {
				return nil
			}
		}
		return fmt.Errorf("the backup does not know the connection from %s:\n%s", conn.Source, entries)
	})
	return conn
}

func (r *routerLab) failover() {
	primary, backup := r.elected()
	conn := r.snatConnection(backup)
	r.cutOff(primary)
	r.alive(conn)
	r.reaches("outside", "tcp", "203.0.113.12", "exposed", "203.0.113.1")
	r.Await(func() error { return backup.is(model.HAPrimary) })
	r.reaches("remote", "tcp", "2001:db8:ffff::1", "outside", "fd00:2::20")

	r.Must(primary.Here.Reconnect())
	primary, backup = r.elected()
	r.haPaths()
	r.alive(conn)
	if primary.expectService(); !r.router().Distributed {
		backup.expectSilence()
	}
}

func (r *routerLab) acceleratedPrimary() {
	expect := func(primary, backup *routerLab) {
		r.Helper()
		primary.accelerated(r.reaches("outside", "tcp", "203.0.113.12", "exposed", "203.0.113.1"))
		if fast, slow := primary.RouterStatus("r1"), backup.RouterStatus("r1"); !fast.Accelerated || slow.Accelerated {
			r.Errorf("the primary is %+v, and the backup %+v", fast, slow)
		}
	}
	primary, backup := r.elected()
	expect(primary, backup)
	// keepalived hands over at once when it is stopped, and the agent starts it again as a backup.
	stopped := strings.Fields(primary.keepalived("r1"))[0]
	// A new primary repeats the reports of its addresses, at most a second apart.
	said := ""
	for now := primary.multicastReports(); now != said; now = primary.multicastReports() {
		said = now
		time.Sleep(1500 * time.Millisecond)
	}
	primary.Exec("sh", "-c", "kill $0", stopped)
	r.Await(func() error {
		if slices.Contains(strings.Fields(primary.keepalived("r1")), stopped) {
			return errors.New("keepalived is still ending")
		}
		return errors.Join(primary.is(model.HABackup), backup.is(model.HAPrimary))
	})
	expect(backup, primary)
	if now := primary.multicastReports(); now != said {
		r.Errorf("multicast reports would draw traffic to the backup: it had sent %q, and now %q", said, now)
	}
}

// multicastReports returns how many the router has sent.
func (r *routerLab) multicastReports() string {
	return r.inside("grep", "Icmp6OutMLDv2Reports", "/proc/net/snmp6")
}

func (r *routerLab) unattendedFailover() {
	primary, backup := r.elected()
	conn := r.snatConnection(backup)
	backup.restart(func() {
		r.cutOff(primary)
		r.alive(conn)
		r.reaches("outside", "tcp", "203.0.113.12", "exposed", "203.0.113.1")
	})
	r.Await(func() error { return backup.is(model.HAPrimary) })
	r.expectText("the agent's log", backup.Here.L3.Process.Log(), true, "HA state is primary")
	r.reaches("remote", "tcp", "2001:db8:ffff::1", "outside", "fd00:2::20")
	r.Must(primary.Here.Reconnect())
}

func (r *routerLab) unwiredHAPort() {
	r.Must(r.Here.L2.Stop(r.Deadline()))
	r.Topology.Routers = append(r.Topology.Routers, topology.Router{Name: "r2", HA: electedOnTwoNodes(2)})
	r.Reapply()
	// By the time that node2 has won the election, node1 would have won its own.
	holds := func(node *routerLab) bool {
		return strings.Contains(node.in("qrouter-r2", "ip", "address"), "169.254.0.2/")
	}
	r.Await(func() error {
		if !holds(r.on("node2")) {
			return errors.New("node2 is not primary")
		}
		return nil
	})
	if pid := r.keepalived("r2"); pid != "" || holds(r) {
		r.Fatalf("node1 has joined the election, with keepalived %q", pid)
	}
	r.Must(r.Here.L2.Start(r.Deadline()))
	r.Await(func() error {
		if r.keepalived("r2") == "" {
			return errors.New("node1 has not joined the election")
		}
		return nil
	})
}

func (r *routerLab) killedKeepalived() {
	primary, _ := r.elected()
	pids := primary.keepalived("r1")
	// Stopped first, neither process can clean up after the other.
	primary.Exec("sh", "-c", "kill -STOP $0; kill -KILL $0", pids)
	r.Await(func() error { return primary.is(model.HABackup) })
	_, backup := r.elected()
	if now := primary.keepalived("r1"); now == "" || now == pids {
		r.Errorf("keepalived was %q, and is %q", pids, now)
	}
	backup.expectSilence()
	r.haPaths()
}

// leftRoutes adds by hand what keepalived leaves from version 2.3.2 on, so that it holds for older ones too.
func (r *routerLab) leftRoutes() {
	primary, _ := r.elected()
	routes := func() string {
		return primary.inside("sh", "-c", "ip route show root 172.16.0.0/12; ip -6 route show root fd00:90::/28")
	}
	r.withoutFailover(func() {
		r.addRoute("172.16.0.0/24", "10.1.0.11")
		r.addRoute("172.17.0.0/24", "10.1.0.11")
		r.addRoute("fd00:99::/64", "fd00:1::11")
		r.Reapply()
		r.Await(func() error {
			return labtest.Matches(routes(), `(?s)172.16.0.0/24 via 10.1.0.11.*172.17.0.0/24.*fd00:99::/64`)
		})
		primary.inside("sh", "-ec", `ip route add 172.18.0.0/24 via 10.1.0.11 proto static
			ip route prepend 172.16.0.0/24 via 10.1.0.13 proto static
			ip -6 route append fd00:99::/64 via fd00:1::13 proto static`)
		r.router().Routes = nil
		r.addRoute("172.16.0.0/24", "10.1.0.12")
		r.addRoute("fd00:99::/64", "fd00:1::12")
		r.Reapply()
		r.Await(func() error {
			return labtest.Matches(routes(), `^172.16.0.0/24 via 10.1.0.12 .*\nfd00:99::/64 via fd00:1::12 .*$`)
		})
	})
	r.haPaths()
	primary.expectNoChange()
}

func (r *routerLab) lostHADevice() {
	primary, _ := r.elected()
	primary.Exec("ovs-vsctl", "del-port", r.desired().Gateway.Device())
	r.haPaths()
	r.elected()
}

// awaitPings waits until the router has had three more answers, on whichever node. Two failures end a primary's turn.
func (r *routerLab) awaitPings() {
	r.Helper()
	answers := func() (sum int) {
		for _, name := range []string{"node1", "node2"} {
			var count int
			_, err := fmt.Sscanf(r.on(name).inside("grep", "Icmp6InEchoReplies", "/proc/net/snmp6"), "Icmp6InEchoReplies %d", &count)
			r.Must(err)
			sum += count
		}
		return sum
	}
	want := answers() + 3
	r.Await(func() error {
		if got := answers(); got < want {
			return fmt.Errorf("the health check has had %d answers, want %d; is ping installed?", got, want)
		}
		return nil
	})
}

func (r *routerLab) healthCheck() {
	for _, name := range []string{"node1", "node2"} {
		node := r.on(name)
		node.configure("[DEFAULT]\nha_vrrp_health_check_interval = 1")
		node.restart(func() {})
	}
	// The IPv6 next hop is pinged last, so each of its answers ends a check that has passed.
	r.awaitPings()
	r.withoutFailover(r.awaitPings)

	primary, backup := r.elected()
	r.Must(primary.Here.CutOff(lab.ExternalNIC))
	r.Await(func() error { return errors.Join(primary.is(model.HABackup), backup.is(model.HAPrimary)) })
	r.reaches("remote", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.Must(primary.Here.Reconnect(lab.ExternalNIC))
}

// agentMemory returns the KiB that the L3 agent has resident.
func (r *routerLab) agentMemory() (kib int) {
	r.Helper()
	processes, err := filepath.Glob(r.Here.Path("/proc") + "/[0-9]*")
	r.Must(err)
	for _, process := range processes {
		if commandLine, _ := os.ReadFile(process + "/cmdline"); strings.Contains(string(commandLine), "\x00l3-agent\x00") {
			status, err := os.ReadFile(process + "/status")
			r.Must(err)
			_, rest, _ := strings.Cut(string(status), "VmRSS:")
			_, err = fmt.Sscan(rest, &kib)
			r.Must(err)
			return kib
		}
	}
	r.Fatal("no L3 agent runs")
	return 0
}

// addPrimaries gives the node more HA routers, which it shares with no other, and waits until it has elected itself.
func (r *routerLab) addPrimaries(count int) {
	r.Helper()
	for range count {
		number := len(r.Topology.Routers)
		ha := &topology.HA{Nodes: []string{r.Here.Name}, Network: "election", VRID: uint8(10 + number)}
		r.Topology.Routers = append(r.Topology.Routers, topology.Router{Name: fmt.Sprint("extra", number), HA: ha})
	}
	r.Reapply()
	r.Await(func() error {
		status, err := r.Here.RoutingStatus(r.Deadline())
		for _, router := range status.Routers {
			if router.HAState != model.HAPrimary {
				err = fmt.Errorf("not primary: %+v", router)
			}
		}
		return err
	})
	r.Must(r.Sync(r.Deadline()))
}

// haMemory leaves its routers in the topology.
func (r *routerLab) haMemory() {
	// The first routers also pay for what the agent needs once: its code, its threads and a working heap.
	const first, measured = 6, 24
	node := r.on("node3")
	node.addPrimaries(first)
	before := node.agentMemory()
	node.addPrimaries(measured)
	each := (node.agentMemory() - before) / measured
	r.Logf("an HA router adds %d KiB", each)
	if each >= 1024 {
		r.Errorf("an HA router adds %d KiB to the agent", each)
	}
}
