//go:build e2e

package l2_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/linux/child"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const faultTopology = `
nodes:
  - {name: node, tunnel_address: 10.91.0.1}
networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
security_groups:
  - {name: open, rules: [{direction: egress}, {direction: ingress}]}
  - {name: changing, rules: []}
ports:
  - {name: peer, node: node, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [open, changing]}
  - {name: holder0, node: node, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [open]}
`

// faultyOfctl stands in front of ovs-ofctl. A call whose arguments match the pattern in the file "fail" fails with the
// words in "error". One that matches "hold" waits until that file is gone, for a minute at most.
const faultyOfctl = `#!/bin/sh
cd %q
case "$*" in $(cat fail 2>/dev/null)) cat error >&2; exit 1;; esac
case "$*" in $(cat hold 2>/dev/null))
	mv hold holding
	for i in $(seq 1200); do [ -e holding ] || break; sleep 0.05; done;;
esac
exec %q "$@"
`

// faults is a node whose agent is a process of its own, and whose ovs-ofctl can be made to fail.
type faults struct {
	*node
	cluster *lab.Cluster
	member  *lab.Member
	// folder has the files that faultyOfctl reads.
	folder string
}

func TestFaultsOfOpenVSwitch(t *testing.T) {
	folder := t.TempDir()
	ofctl, err := exec.LookPath("ovs-ofctl")
	if err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(folder, "ovs-ofctl"), fmt.Appendf(nil, faultyOfctl, folder, ofctl), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
	cluster := labtest.Deploy(t, faultTopology, lab.Options{Config: "[DEFAULT]\nenable_metadata_proxy = false"})
	member := cluster.Member("node")
	for _, step := range []struct {
		name string
		run  func(faults)
	}{
		{"a physical bridge fails", faults.physicalBridgeFails},
		{"a killed agent's bundle", faults.killedAgentsBundle},
		{"an older agent's orphan", faults.olderAgentsOrphan},
		{"a bundle inside ovs-vswitchd", faults.bundleInsideTheDaemon},
		{"a flush fails", faults.flushFails},
		{"OVS cannot flush an address", faults.oldOVS},
		{"a restart between two holders", faults.restartBetweenHolders},
		{"the daemons hang", faults.daemonsHang},
	} {
		t.Run(step.name, func(t *testing.T) {
			f := faults{&node{labtest.T{TB: t, Patience: 50 * time.Second}, member.Node}, cluster, member, folder}
			defer f.mend()
			f.Must(cluster.Sync(f.Deadline()))
			step.run(f)
		})
	}
}

func (f faults) write(name, text string) {
	f.Must(os.WriteFile(filepath.Join(f.folder, name), []byte(text), 0o644))
}

func (f faults) fail(pattern, words string) {
	f.write("error", words)
	f.write("fail", pattern)
}

func (f faults) mend() {
	for _, name := range []string{"fail", "hold", "holding"} {
		_ = os.Remove(filepath.Join(f.folder, name))
	}
}

// announce gives the agent the topology, and waits for nothing.
func (f faults) announce() {
	text, err := f.cluster.Topology.Marshal()
	f.Must(err)
	f.Must(f.WriteFile(lab.TopologyPath, string(text)))
	if process := f.member.L2.Process; process != nil {
		f.Must(process.Signal(syscall.SIGHUP))
	}
}

// allow makes a rule for a port the only one of its group.
func (f faults) allow(port uint16) {
	f.cluster.Topology.SecurityGroup("changing").Rules = []topology.Rule{
		{Direction: model.Ingress, Protocol: topology.UDP, Ports: topology.PortRange{Min: port, Max: port}},
	}
	f.announce()
}

func (f faults) allows(port uint16) bool {
	return strings.Contains(f.flows(lab.IntegrationBridge), fmt.Sprintf("tp_dst=%d ", port))
}

func (f faults) awaitOnly(port, not uint16) {
	f.Helper()
	f.Await(func() error {
		dump, err := f.Run(f.Deadline(), "ovs-ofctl", "-O", "OpenFlow14", "dump-flows", lab.IntegrationBridge)
		if !strings.Contains(dump, fmt.Sprintf("tp_dst=%d ", port)) || strings.Contains(dump, fmt.Sprintf("tp_dst=%d ", not)) {
			return errors.Join(fmt.Errorf("the rule for port %d has not replaced that for %d", port, not), err)
		}
		return nil
	})
}

func (f faults) awaitError(words string) (status admin.SwitchStatus) {
	f.Helper()
	f.Await(func() (err error) {
		if status, err = f.SwitchStatus(f.Deadline()); err == nil && (status.Sync.InSync || !strings.Contains(status.Sync.Error, words)) {
			return fmt.Errorf("status does not say %q: %+v", words, status.Sync)
		}
		return err
	})
	return status
}

func (f faults) restart() {
	f.member.L2.Kill()
	f.Must(f.member.L2.Start(f.Deadline()))
}

func (f faults) physicalBridgeFails() {
	f.allow(1001)
	f.awaitOnly(1001, 1002)
	f.fail("*"+lab.ExternalBridge+".mgmt*", "the socket is broken")
	f.Must(f.RestartOVSDB(f.Deadline())) // It makes the agent read every bridge.
	f.awaitError("the socket is broken")
	f.allow(1002)
	f.awaitOnly(1002, 1001)

	f.member.L2.Kill()
	f.allow(1003)
	f.restart()
	f.awaitOnly(1003, 1002)
	f.awaitError("the socket is broken")
	f.mend()
	f.Must(f.member.Sync(f.Deadline()))
}

// hold returns once a bundle for the integration bridge that begin has caused is waiting.
func (f faults) hold(begin func()) {
	f.write("hold", "*add-flows*"+lab.IntegrationBridge+".mgmt*")
	begin()
	f.Await(func() error {
		_, err := os.Stat(filepath.Join(f.folder, "holding"))
		return err
	})
}

// writers returns the command lines of the processes that are being held, or were.
func (f faults) writers() (found []string) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), f.folder) {
			found = append(found, string(line))
		}
	}
	return found
}

func (f faults) killedAgentsBundle() {
	f.hold(func() { f.allow(2001) })
	if len(f.writers()) == 0 {
		f.Fatal("the ovs-ofctl that is held cannot be seen")
	}
	f.member.L2.Kill()
	f.allow(2002)
	defer f.restart()
	ctx, cancel := context.WithTimeout(f.Deadline(), 20*time.Second)
	defer cancel()
	f.Must(lab.Await(ctx, func() error {
		if writers := f.writers(); len(writers) > 0 {
			return fmt.Errorf("these have outlived the agent: %q", writers)
		}
		return nil
	}))
}

func (f faults) olderAgentsOrphan() {
	input, err := child.Input("flows", []byte("add table=99,udp,tp_dst=3001,actions=drop\n"))
	f.Must(err)
	defer input.Close()
	orphan := exec.CommandContext(f.Deadline(), filepath.Join(f.folder, "ovs-ofctl"),
		"--protocols=OpenFlow14", "--no-names", "--bundle", "add-flows", "unix:/run/openvswitch/br-int.mgmt", "-")
	orphan.Stdin = input
	f.hold(func() { f.Must(f.Enter(orphan.Start)) })
	f.restart()
	f.Must(f.member.Sync(f.Deadline()))
	f.mend()
	if err := orphan.Wait(); err == nil || f.allows(3001) {
		f.Errorf("the orphan has committed after the new agent; it ended with %v", err)
	}
}

// bundleInsideTheDaemon stands for a commit that waits in a socket while the next agent starts.
func (f faults) bundleInsideTheDaemon() {
	const hello, flowMod, barrier, barrierReply, control, add, open, commit, table = 0, 14, 20, 21, 33, 34, 0, 4, 200
	message := func(kind byte, body ...byte) []byte {
		return slices.Concat(binary.BigEndian.AppendUint16([]byte{5, kind}, uint16(8+len(body))), make([]byte, 4), body)
	}
	// It adds a flow that matches everything, and names no buffer, port or group.
	flow := message(flowMod, slices.Concat(make([]byte, 16), []byte{table}, make([]byte, 7), slices.Repeat([]byte{0xff}, 12),
		make([]byte, 4), []byte{0, 1, 0, 4, 0, 0, 0, 0})...)
	// exchange returns when the daemon has dealt with the messages, or has closed the connection.
	exchange := func(conn net.Conn, messages ...[]byte) {
		_, err := conn.Write(append(slices.Concat(messages...), message(barrier)...))
		for header := make([]byte, 8); err == nil && header[1] != barrierReply; {
			if _, err = io.ReadFull(conn, header); err == nil {
				_, err = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint16(header[2:])-8))
			}
		}
	}
	commits := func(meanwhile func()) bool {
		conn, err := net.Dial("unix", f.Path("/run/openvswitch/br-int.mgmt"))
		f.Must(err)
		defer conn.Close()
		f.Must(conn.SetDeadline(time.Now().Add(time.Minute)))
		exchange(conn, message(hello), message(control, 0, 0, 0, 1, 0, open, 0, 0), message(add, append([]byte{0, 0, 0, 1, 0, 0, 0, 0}, flow...)...))
		meanwhile()
		exchange(conn, message(control, 0, 0, 0, 1, 0, commit, 0, 0))
		return f.flows(lab.IntegrationBridge, fmt.Sprint("table=", table)) != ""
	}
	if !commits(func() {}) {
		f.Fatal("the bundle does not commit even if nothing happens")
	}
	if commits(func() {
		f.restart()
		f.Must(f.member.Sync(f.Deadline()))
	}) {
		f.Error("a bundle that was begun before the agent started has committed after its own")
	}
}

var heldAddress = netip.MustParseAddr("10.1.0.12")

func (f faults) connections() int {
	return strings.Count(f.run("ovs-appctl", "dpctl/dump-conntrack"), fmt.Sprintf("=%s,", heldAddress)) / 2
}

// leave has the holder of the address open a connection and receive one, and takes it off the node.
func (f faults) leave() {
	name := f.cluster.Topology.Ports[1].Name
	holder, peer := f.cluster.VM(name), f.cluster.VM("peer")
	f.Await(func() error {
		for from, to := range map[*lab.VM]*lab.VM{holder: peer, peer: holder} {
			conn, err := from.DialWith(f.Deadline(), &net.Dialer{LocalAddr: &net.UDPAddr{Port: 4000}}, "udp", fmt.Sprint(to.IPv4(), ":4001"))
			f.Must(err)
			_, err = conn.Write([]byte("hello"))
			f.Must(errors.Join(err, conn.Close()))
		}
		if count := f.connections(); count < 2 {
			return fmt.Errorf("the address has %d connections", count)
		}
		return nil
	})
	f.Must(f.cluster.Unplug(f.Deadline(), name))
	f.Await(func() error {
		status, err := f.SwitchStatus(f.Deadline())
		if len(status.Ports) != 1 {
			return errors.Join(errors.New("the port is still there"), err)
		}
		return nil
	})
	if f.connections() < 2 {
		f.Fatal("the connections went with the port, whose VM may have migrated")
	}
}

// succeed gives the address to another port, with the same MAC so that the peer need not ask for it.
func (f faults) succeed() error {
	f.cluster.Topology.Ports[1].Name += "x"
	return f.cluster.Apply(f.Deadline(), f.cluster.Topology)
}

func (f faults) expectFlushed() {
	f.Helper()
	if count := f.connections(); count > 0 {
		f.Errorf("the new holder has %d connections of the old one", count)
	}
}

func (f faults) flushFails() {
	f.leave()
	f.fail("*ct-flush *", "no memory")
	applied := make(chan error, 1)
	go func() { applied <- f.succeed() }()
	for _, port := range f.awaitError("no memory").Ports {
		if up := port.State == admin.PortUp; up != (port.ID == "peer") {
			f.Errorf("while the flush fails, %s is %s", port.ID, port.State)
		}
	}
	f.mend()
	f.Must(<-applied)
	f.expectFlushed()
}

func (f faults) oldOVS() {
	f.leave()
	f.fail("*ct-flush *", "ovs-ofctl: unknown command 'ct-flush'; use --help for help")
	f.Must(f.succeed())
	f.expectFlushed()
}

func (f faults) restartBetweenHolders() {
	f.leave()
	f.restart()
	f.Must(f.cluster.Apply(f.Deadline(), f.cluster.Topology))
	if f.connections() < 2 {
		f.Error("a port that came back has lost its own connections")
	}
	f.leave()
	f.restart()
	f.Must(f.succeed())
	f.expectFlushed()
}

func (f faults) awaitPage(path, words string) {
	f.Helper()
	client := http.Client{Transport: &http.Transport{DialContext: f.Dial, DisableKeepAlives: true}}
	f.Await(func() error {
		response, err := client.Get("http://" + model.DefaultL2MetricsAddress + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		page, err := io.ReadAll(response.Body)
		if !strings.Contains(string(page), words) {
			return errors.Join(fmt.Errorf("%s lacks %q", path, words), err)
		}
		return nil
	})
}

func (f faults) daemonsHang() {
	routed, err := topology.Parse("routed", []byte(faultTopology+
		"routers: [{name: router, node: node, interfaces: [{network: blue, addresses: [10.1.0.1]}]}]"))
	f.Must(err)
	f.cluster.Topology.Routers = routed.Routers
	f.Must(f.cluster.Apply(f.Deadline(), f.cluster.Topology))
	f.allow(5001)
	f.awaitOnly(5001, 5002)
	f.Must(f.member.Sync(f.Deadline()))
	signal := func(signal syscall.Signal) { f.Must(errors.Join(f.VSwitchd.Signal(signal), f.OVSDB.Signal(signal))) }
	signal(syscall.SIGSTOP)
	defer signal(syscall.SIGCONT)
	f.allow(5002)

	const limit = 30 * time.Second
	start, soon := time.Now(), faults{node: &node{labtest.T{TB: f.TB, Patience: limit}, f.Node}}
	// Only a pass that has ended can say this.
	soon.awaitError("br-int: ovs-vswitchd does not answer")
	soon.awaitPage("/readyz", "does not answer")
	soon.awaitPage("/metrics", `shunt_ovs_connected{agent="l2",daemon="ovs-vswitchd"} 0`)
	soon.awaitPage("/metrics", `shunt_ovs_connected{agent="l2",daemon="ovsdb-server"} 0`)
	soon.awaitPage("/metrics", `shunt_in_sync{agent="l2"} 0`)
	soon.awaitPage("/healthz", "ok")
	soon.Await(func() error {
		status, err := f.RoutingStatus(soon.Deadline())
		if status.Sync.InSync || !strings.Contains(status.Sync.Error, "ovsdb-server does not answer") {
			return errors.Join(fmt.Errorf("the L3 agent says %+v", status.Sync), err)
		}
		return nil
	})
	if took := time.Since(start); took > limit {
		f.Errorf("the hang has shown only after %v", took)
	}

	signal(syscall.SIGCONT)
	f.awaitOnly(5002, 5001)
	f.Must(f.member.Sync(f.Deadline()))
	f.awaitPage("/readyz", "ok")
}
