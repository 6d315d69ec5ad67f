//go:build e2e

package traffic_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/mdlayher/packet"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// switchTopology has a tunnel network and two provider networks. Their groups allow everything, but a port's packets
// must be matched by a conjunction to arrive.
const switchTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: tunnel, type: vxlan, vni: 5001}
  - {name: flat, type: flat, physical_network: external}
  - {name: vlan, type: vlan, physical_network: external, vlan: 300}
security_groups:
  - name: open
    rules:
      - {direction: egress}
      - {direction: ingress, remote_group: open}
ports:
  - {name: a, network: tunnel, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.1.0.1], security_groups: [open]}
  - {name: b, network: tunnel, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.1.0.2], security_groups: [open]}
  - {name: c, network: tunnel, node: node2, mac: "fa:16:3e:00:00:03", addresses: [10.1.0.3], security_groups: [open]}
  - {name: plain, network: tunnel, node: node1, mac: "fa:16:3e:00:00:04", addresses: [10.1.0.4], port_security: false}
  - {name: flat1, network: flat, node: node1, mac: "fa:16:3e:00:01:01", addresses: [203.0.113.11], security_groups: [open]}
  - {name: flat2, network: flat, node: node2, mac: "fa:16:3e:00:01:02", addresses: [203.0.113.12], security_groups: [open]}
  - {name: vlan1, network: vlan, node: node1, mac: "fa:16:3e:00:02:01", addresses: [203.0.113.21], security_groups: [open]}
  - {name: vlan2, network: vlan, node: node2, mac: "fa:16:3e:00:02:02", addresses: [203.0.113.22], security_groups: [open]}
`

// switchLab is a cluster with switchTopology, and ways to look into its bridges.
type switchLab struct {
	*lab.Cluster
	t     *testing.T
	ctx   context.Context
	node1 *lab.Member
}

func newSwitchLab(t *testing.T, options lab.Options) *switchLab {
	t.Helper()
	cluster := labtest.Deploy(t, switchTopology, options)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	t.Cleanup(cancel)
	s := &switchLab{cluster, t, ctx, cluster.Member("node1")}
	if options.Accelerate {
		s.must(s.AwaitFastPath(ctx, true))
	}
	return s
}

// step runs a part of a test. The parts share the cluster, so a failure ends them all.
func (s *switchLab) step(name string, run func(*switchLab)) {
	s.t.Helper()
	if !s.t.Run(name, func(t *testing.T) { run(&switchLab{s.Cluster, t, s.ctx, s.node1}) }) {
		s.t.FailNow()
	}
}

func (s *switchLab) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *switchLab) await(check func() error) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.ctx, 90*time.Second)
	defer cancel()
	s.must(lab.Await(ctx, check))
}

func (s *switchLab) apply() {
	s.t.Helper()
	s.must(s.Apply(s.ctx, s.Topology))
}

// reload gives node1 another topology, without plugging anything or waiting.
func (s *switchLab) reload(file *topology.File) {
	s.t.Helper()
	text, err := file.Marshal()
	s.must(err)
	s.must(s.node1.WriteFile(lab.TopologyPath, string(text)))
	s.must(s.node1.L2.Process.Signal(syscall.SIGHUP))
}

// run runs a command on node1.
func (s *switchLab) run(argv ...string) string {
	s.t.Helper()
	output, err := s.node1.Run(s.ctx, argv...)
	s.must(err)
	return strings.TrimSpace(output)
}

func (s *switchLab) tag(vm *lab.VM) string {
	s.t.Helper()
	return s.run("ovs-vsctl", "get", "Port", vm.Device, "tag")
}

// awaitPort waits until node1 reports a port in a state.
func (s *switchLab) awaitPort(id model.PortID, state admin.PortState) (port admin.Port) {
	s.t.Helper()
	s.await(func() error {
		status, err := s.node1.SwitchStatus(s.ctx)
		for _, port = range status.Ports {
			if port.ID == id && port.State == state {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("port %s is not %s in %+v", id, state, status.Ports))
	})
	return port
}

var switchCookie = regexp.MustCompile(`^ *(cookie=\w+, )?`)

// flows returns node1's flows without their cookies, leaving out the learned ones.
func (s *switchLab) flows() (all []string) {
	s.t.Helper()
	for _, bridge := range []string{lab.IntegrationBridge, "br-tun", lab.ExternalBridge} {
		for line := range strings.SplitSeq(s.run("ovs-ofctl", "-O", "OpenFlow14", "--no-stats", "dump-flows", bridge), "\n") {
			if !strings.Contains(line, " hard_timeout=") {
				all = append(all, bridge+" "+switchCookie.ReplaceAllString(line, ""))
			}
		}
	}
	slices.Sort(all)
	return all
}

// echo answers UDP in a namespace until the test ends, and returns its port.
func (s *switchLab) echo(at *lab.Namespace) uint16 {
	s.t.Helper()
	server, err := at.ListenPacket("udp4", ":0")
	s.must(err)
	s.t.Cleanup(func() { server.Close() })
	go func() {
		buffer := make([]byte, 1500)
		for {
			n, client, err := server.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(buffer[:n], client)
		}
	}()
	return uint16(server.LocalAddr().(*net.UDPAddr).Port)
}

// switchPath is a UDP socket that is connected to an echo server.
type switchPath struct{ net.Conn }

func (p switchPath) exchange(payload string, limit time.Duration) error {
	if err := p.SetDeadline(time.Now().Add(limit)); err != nil {
		return err
	}
	if _, err := p.Write([]byte(payload)); err != nil {
		return err
	}
	for reply := make([]byte, 1500); ; {
		if n, err := p.Read(reply); err != nil || string(reply[:n]) == payload {
			return err
		}
	}
}

// connect waits until a VM gets an answer from an address in a namespace.
func (s *switchLab) connect(from *lab.VM, at *lab.Namespace, addr netip.Addr) switchPath {
	s.t.Helper()
	conn, err := from.Dial(s.ctx, "udp4", netip.AddrPortFrom(addr, s.echo(at)).String())
	s.must(err)
	s.t.Cleanup(func() { conn.Close() })
	path := switchPath{conn}
	s.await(func() error { return path.exchange("hello", time.Second) })
	return path
}

func (s *switchLab) reaches(from, to string) switchPath {
	s.t.Helper()
	return s.connect(s.VM(from), s.VM(to).Namespace, s.VM(to).IPv4())
}

// watch counts the frames that arrive in a namespace and contain marker.
func (s *switchLab) watch(at *lab.Namespace, marker []byte) *atomic.Int64 {
	s.t.Helper()
	conn, err := at.ListenFrames(lab.GuestNIC)
	s.must(err)
	s.t.Cleanup(func() { conn.Close() })
	count := new(atomic.Int64)
	go func() {
		frame := make([]byte, 2048)
		for {
			n, _, err := conn.ReadFrom(frame)
			if err != nil {
				return
			}
			if bytes.Contains(frame[:n], marker) {
				count.Add(1)
			}
		}
	}()
	return count
}

// broadcast returns a UDP datagram to everyone, which a firewall that allows egress lets out.
func (s *switchLab) broadcast(mac model.MAC, ip netip.Addr, payload string, tag ...byte) []byte {
	size := byte(len(payload))
	header := slices.Concat([]byte{0x45, 0, 0, 28 + size, 0, 0, 0, 0, 64, 17, 0, 0}, ip.AsSlice(), []byte{255, 255, 255, 255})
	var sum uint32
	for pair := range slices.Chunk(header, 2) {
		sum += uint32(pair[0])<<8 | uint32(pair[1])
	}
	sum = sum&0xffff + sum>>16
	sum = ^(sum + sum>>16)
	header[10], header[11] = byte(sum>>8), byte(sum)
	return slices.Concat(bytes.Repeat([]byte{0xff}, 6), mac[:], tag, []byte{0x08, 0}, header, []byte{0, 9, 0, 9, 0, 8 + size, 0, 0}, []byte(payload))
}

// arrivals sends a frame from a VM, and counts its copies in each listener. To know that there will be no more, it then
// lets witness broadcast until the first listener has heard that several times.
func (s *switchLab) arrivals(from *lab.VM, frame []byte, witness *lab.VM, listeners ...*lab.Namespace) (counts []int64) {
	s.t.Helper()
	var watches []*atomic.Int64
	for _, listener := range listeners {
		watches = append(watches, s.watch(listener, frame[len(frame)-16:]))
	}
	s.send(from, frame)
	s.drain(witness, listeners[0])
	for _, watch := range watches {
		counts = append(counts, watch.Load())
	}
	return counts
}

func (s *switchLab) drain(witness *lab.VM, listener *lab.Namespace) {
	s.t.Helper()
	heard := s.watch(listener, []byte("the witness"))
	s.await(func() error {
		s.send(witness, s.broadcast(witness.MAC, witness.IPv4(), "the witness"))
		if heard.Load() < 3 {
			return fmt.Errorf("%s does not hear %s", listener.Name, witness.Port)
		}
		return nil
	})
}

func (s *switchLab) send(from *lab.VM, frame []byte) {
	s.t.Helper()
	conn, err := from.ListenFrames(lab.GuestNIC)
	s.must(err)
	defer conn.Close()
	_, err = conn.WriteTo(frame, &packet.Addr{HardwareAddr: frame[:6]})
	s.must(err)
}
