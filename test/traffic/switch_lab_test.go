//go:build e2e

package traffic_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mdlayher/packet"

	"shunt/agent/model"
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
type switchLab struct{ labtest.Cluster }

func newSwitchLab(t *testing.T, options lab.Options) *switchLab {
	t.Helper()
	s := &switchLab{labtest.NewCluster(t, switchTopology, options)}
	if options.Accelerate {
		s.Must(s.AwaitFastPath(s.Deadline(), true))
	}
	return s
}

// step runs a part of a test. The parts share the cluster, so a failure ends them all.
func (s *switchLab) step(name string, run func(*switchLab)) {
	s.Helper()
	s.Stage(name, func(sub labtest.Cluster) { run(&switchLab{sub}) })
}

func (s *switchLab) tag(vm *lab.VM) string {
	s.Helper()
	return s.Exec("ovs-vsctl", "get", "Port", vm.Device, "tag")
}

var switchCookie = regexp.MustCompile(`^ *(cookie=\w+, )?`)

// flows returns node1's flows without their cookies, leaving out the learned ones.
func (s *switchLab) flows() (all []string) {
	s.Helper()
	for _, bridge := range []string{lab.IntegrationBridge, "br-tun", lab.ExternalBridge} {
		for line := range strings.SplitSeq(s.Exec("ovs-ofctl", "-O", "OpenFlow14", "--no-stats", "dump-flows", bridge), "\n") {
			if !strings.Contains(line, " hard_timeout=") {
				all = append(all, bridge+" "+switchCookie.ReplaceAllString(line, ""))
			}
		}
	}
	slices.Sort(all)
	return all
}

// connect waits until a VM gets an answer over UDP from an address in a namespace.
func (s *switchLab) connect(from *lab.VM, at *lab.Namespace, addr netip.Addr) (path *labtest.Probe) {
	s.Helper()
	to := netip.AddrPortFrom(addr, s.FreshPort())
	s.Serve(at, "echo", int(to.Port()), "udp")
	s.Await(func() (err error) {
		path, err = s.Probe(from.Namespace, "udp4", to.String(), time.Second)
		return err
	})
	return path
}

func (s *switchLab) reaches(from, to string) *labtest.Probe {
	s.Helper()
	return s.connect(s.VM(from), s.VM(to).Namespace, s.VM(to).IPv4())
}

// watch counts the frames that arrive in a namespace and contain marker.
func (s *switchLab) watch(at *lab.Namespace, marker []byte) *atomic.Int64 {
	s.Helper()
	conn, err := at.ListenFrames(lab.GuestNIC)
	s.Must(err)
	s.Cleanup(func() { conn.Close() })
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
	s.Helper()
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
	s.Helper()
	heard := s.watch(listener, []byte("the witness"))
	s.Await(func() error {
		s.send(witness, s.broadcast(witness.MAC, witness.IPv4(), "the witness"))
		if heard.Load() < 3 {
			return fmt.Errorf("%s does not hear %s", listener.Name, witness.Port)
		}
		return nil
	})
}

func (s *switchLab) send(from *lab.VM, frame []byte) {
	s.Helper()
	conn, err := from.ListenFrames(lab.GuestNIC)
	s.Must(err)
	defer conn.Close()
	_, err = conn.WriteTo(frame, &packet.Addr{HardwareAddr: frame[:6]})
	s.Must(err)
}
