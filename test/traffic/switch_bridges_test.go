//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

func TestSwitchBridges(t *testing.T) {
	for _, l2Population := range []bool{false, true} {
		t.Run(fmt.Sprint("l2population=", l2Population), func(t *testing.T) {
			s := newSwitchLab(t, lab.Options{Accelerate: true, L2Population: l2Population})
			s.step("known unicast is not flooded", (*switchLab).knownUnicast)
			if l2Population {
				s.step("ARP responder", (*switchLab).arpResponder)
				s.step("a peer's tunnel goes with its last port", (*switchLab).tunnelRemoval)
				return
			}
			s.step("provider networks", (*switchLab).providerNetworks)
			s.step("tagged frames", (*switchLab).taggedFrames)
			s.step("unbound port", (*switchLab).unboundPort)
			s.step("port without a device", (*switchLab).missingDevice)
			s.step("connections of a reused address or zone", (*switchLab).connectionsFlushed)
		})
	}
}

func (s *switchLab) providerNetworks() {
	s.reaches("flat1", "flat2")
	s.reaches("vlan1", "vlan2")
	s.connect(s.VM("flat1"), s.Outside, lab.OutsideAddress.Addr())

	learned := s.Exec("ovs-appctl", "fdb/show", lab.ExternalBridge)
	for port, vlan := range map[string]int{"flat2": 0, "vlan2": 300} {
		if !regexp.MustCompile(fmt.Sprintf(` %d +%s`, vlan, s.VM(port).MAC)).MatchString(learned) {
			s.Errorf("%s was not on VLAN %d of the wire:\n%s", port, vlan, learned)
		}
	}
	for _, c := range []struct {
		from      string
		listeners []string
	}{
		{"flat1", []string{"flat2", "vlan1", "vlan2", "a"}},
		{"vlan1", []string{"vlan2", "flat1", "flat2", "a"}},
		{"a", []string{"c", "flat1", "flat2", "vlan2"}},
	} {
		var listeners []*lab.Namespace
		for _, port := range c.listeners {
			listeners = append(listeners, s.VM(port).Namespace)
		}
		from := s.VM(c.from)
		got := s.arrivals(from, s.broadcast(from.MAC, from.IPv4(), "a broadcast by "+c.from), from, listeners...)
		if !slices.Equal(got, []int64{1, 0, 0, 0}) {
			s.Errorf("a broadcast by %s reached %v %v times, want only the first once", c.from, c.listeners, got)
		}
	}
}

func (s *switchLab) taggedFrames() {
	foreign, err := strconv.Atoi(s.tag(s.VM("vlan1")))
	s.Must(err)
	for _, port := range []string{"a", "plain"} {
		for vlan, want := range map[int][]int64{0: {1, 0}, foreign: {0, 0}} {
			from := s.VM(port)
			frame := s.broadcast(from.MAC, from.IPv4(), fmt.Sprintf("a frame of %s with tag %d", port, vlan), 0x81, 0, 0x20|byte(vlan>>8), byte(vlan))
			if got := s.arrivals(from, frame, from, s.VM("b").Namespace, s.VM("vlan1").Namespace); !slices.Equal(got, want) {
				s.Errorf("%s sent tag %d: its own and the other network got %v copies, want %v", port, vlan, got, want)
			}
		}
	}
}

func (s *switchLab) unboundPort() {
	spec := lab.VMSpec{Port: "late", MAC: model.MAC{0xfa, 0x16, 0x3e, 0, 0, 9}, Addresses: []netip.Prefix{netip.MustParsePrefix("10.1.0.9/24")}}
	late, err := s.Here.Plug(s.Deadline(), spec)
	s.Must(err)
	a, b := s.VM("a"), s.VM("b")
	expect := func(state admin.PortState, copies int64, tag string) {
		s.Helper()
		s.AwaitPort(spec.Port, state)
		if got := s.tag(late); got != tag {
			s.Errorf("%s port has tag %s, want %s", state, got, tag)
		}
		sent := s.arrivals(late, s.broadcast(late.MAC, late.IPv4(), "sent by the late port"), a, b.Namespace)[0]
		received := s.arrivals(a, s.broadcast(a.MAC, a.IPv4(), "sent to the late port"), a, b.Namespace, late.Namespace)[1]
		if sent != copies || received != copies {
			s.Errorf("%s port sent %d frames and received %d, want %d", state, sent, received, copies)
		}
	}
	// Apply would plug a second VM into the port.
	reload := func(ports ...topology.Port) {
		file := *s.Topology
		file.Ports = slices.Concat(file.Ports, ports)
		s.Announce(&file)
	}
	port := topology.Port{Name: "late", Network: "tunnel", Node: "node1", MAC: spec.MAC, Addresses: []netip.Addr{late.IPv4()}, PortSecurity: new(false)}
	down := port
	down.AdminUp = new(false)

	expect(admin.PortUnbound, 0, "4095")
	reload(port)
	expect(admin.PortUp, 1, s.tag(a))
	reload(down)
	expect(admin.PortDown, 0, "4095")
	reload(port)
	expect(admin.PortUp, 1, s.tag(a))
	reload()
	expect(admin.PortUnbound, 0, "4095")
	s.Must(late.Unplug(s.Deadline()))
}

func (s *switchLab) missingDevice() {
	s.Must(s.Unplug(s.Deadline(), "b"))
	s.Exec("ovs-vsctl", "add-port", lab.IntegrationBridge, "absent", "--", "set", "Interface", "absent", "external_ids:iface-id=b")
	s.Await(func() error {
		if port := s.AwaitPort("b", admin.PortWaiting); !strings.Contains(port.Error, "absent") {
			return fmt.Errorf("status does not give OVS's error: %+v", port)
		}
		return nil
	})
	s.reaches("a", "c")

	// The stale interface stays while the port is plugged again, as it does after a crash of the hypervisor.
	vm, err := s.Here.Plug(s.Deadline(), lab.VMSpec{
		Port: "b", MAC: s.Topology.Port("b").MAC, Addresses: []netip.Prefix{netip.MustParsePrefix("10.1.0.2/24")},
	})
	s.Must(err)
	s.AwaitPort("b", admin.PortUp)
	s.connect(s.VM("a"), vm.Namespace, vm.IPv4())
	s.Must(vm.Unplug(s.Deadline()))
	s.Exec("ovs-vsctl", "del-port", "absent")
	s.Reapply()
}

func (s *switchLab) connectionsFlushed() {
	s.reaches("a", "b")
	s.reaches("a", "c")
	s.reaches("vlan1", "vlan2")
	zones := map[string]string{"a": "zone=" + s.tag(s.VM("a")), "vlan1": "zone=" + s.tag(s.VM("vlan1"))}
	tracked := func(port, text string) bool {
		return strings.Contains(s.Exec("ovs-appctl", "dpctl/dump-conntrack", zones[port]), text)
	}
	if !tracked("a", "dst=10.1.0.2,") || !tracked("vlan1", "udp") {
		s.Fatal("the connections are not in their networks' zones")
	}
	s.Must(s.Unplug(s.Deadline(), "b"))
	s.Must(s.Sync(s.Deadline()))
	if !tracked("a", "dst=10.1.0.2,") {
		s.Error("a lost its connection to a port that may only have migrated")
	}
	s.Topology.Port("b").Name = "heir"
	s.Reapply()
	s.Must(s.Unplug(s.Deadline(), "vlan1"))
	s.Await(func() error {
		if tracked("a", "dst=10.1.0.2,") || tracked("vlan1", "udp") {
			return fmt.Errorf("still tracked:\n%s", s.Exec("ovs-appctl", "dpctl/dump-conntrack"))
		}
		return nil
	})
	if !tracked("a", "dst=10.1.0.3,") {
		s.Error("a connection between two other ports was flushed too")
	}
}

// knownUnicast empties the table of NORMAL, as ageing does for ports whose packets are delivered directly.
func (s *switchLab) knownUnicast() {
	s.Topology.SecurityGroup("open").Rules = append(s.Topology.SecurityGroup("open").Rules, topology.Rule{Direction: model.Ingress})
	s.Reapply()
	for _, pair := range [][2]string{{"a", "c"}, {"c", "a"}, {"a", "plain"}, {"plain", "a"}} {
		path := s.reaches(pair[0], pair[1])
		s.Exec("ovs-appctl", "fdb/flush", lab.IntegrationBridge)
		s.Exec("ovs-appctl", "revalidator/wait")
		s.Exec("ovs-appctl", "revalidator/wait")
		flooded := s.watch(s.VM("b").Namespace, []byte("private"))
		for i := range 10 {
			s.Must(path.RoundTrip(fmt.Sprintln("private ", i), 10*time.Second))
		}
		s.drain(s.VM("a"), s.VM("b").Namespace)
		if n := flooded.Load(); n != 0 {
			s.Errorf("a bystander saw %d packets between %s and %s", n, pair[0], pair[1])
		}
	}
}

func (s *switchLab) arpResponder() {
	a, c := s.VM("a"), s.VM("c")
	ask := func(target netip.Addr) (crossed int64) {
		return s.arrivals(a, s.arpRequest(a.MAC, a.IPv4(), target), a, c.Namespace)[0]
	}
	if n := ask(netip.MustParseAddr("10.1.0.77")); n != 1 {
		s.Errorf("a request for an unknown address crossed the tunnel %d times, want once", n)
	}
	answers := s.watch(a.Namespace, slices.Concat([]byte{0, 2}, c.MAC[:], c.IPv4().AsSlice(), a.MAC[:], a.IPv4().AsSlice()))
	if n := ask(c.IPv4()); n != 0 || answers.Load() == 0 {
		s.Errorf("a request for a known address crossed the tunnel %d times and got %d answers", n, answers.Load())
	}
}

func (s *switchLab) arpRequest(mac model.MAC, sender, target netip.Addr) []byte {
	return slices.Concat([]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, mac[:], []byte{0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1},
		mac[:], sender.AsSlice(), []byte{1, 2, 3, 4, 5, 6}, target.AsSlice())
}

func (s *switchLab) tunnelRemoval() {
	remote := "dl_dst=" + s.VM("c").MAC.String()
	left := func() (port, flows bool) {
		return strings.Contains(s.Exec("ovs-vsctl", "list-ports", "br-tun"), "vxlan-0a5b0002"),
			strings.Contains(strings.Join(s.flows(), "\n"), remote)
	}
	s.reaches("a", "c")
	if port, flows := left(); !port || !flows {
		s.Fatalf("while the peer is in use: tunnel port %t, flows %t", port, flows)
	}
	s.Must(s.Unplug(s.Deadline(), "c"))
	s.Topology.Ports = slices.DeleteFunc(s.Topology.Ports, func(p topology.Port) bool { return p.Name == "c" })
	s.Reapply()
	if port, flows := left(); port || flows {
		s.Errorf("after the peer has gone: tunnel port %t, flows %t", port, flows)
	}
}

func TestSwitchWithoutFirewall(t *testing.T) {
	s := newSwitchLab(t, lab.Options{Firewall: model.NoFirewall})
	s.Topology.SecurityGroup("open").Rules = nil
	s.Reapply()
	s.reaches("a", "b")
	s.reaches("a", "c")
	s.reaches("vlan1", "vlan2")

	a, plain := s.VM("a"), s.VM("plain")
	otherMAC, otherIP := model.MAC{0xfa, 5: 0x77}, netip.MustParseAddr("10.1.0.77")
	for _, c := range []struct {
		name  string
		from  *lab.VM
		frame []byte
		want  int64
	}{
		{"own MAC", a, s.broadcast(a.MAC, a.IPv4(), "from its own MAC"), 1},
		{"other MAC", a, s.broadcast(otherMAC, a.IPv4(), "from another MAC"), 0},
		{"ARP for its own address", a, s.arpRequest(a.MAC, a.IPv4(), otherIP.Next()), 1},
		{"ARP for another address", a, s.arpRequest(a.MAC, otherIP, otherIP.Next()), 0},
		{"anything without port security", plain, s.arpRequest(otherMAC, otherIP, otherIP.Next()), 1},
	} {
		if got := s.arrivals(c.from, c.frame, c.from, s.VM("b").Namespace)[0]; got != c.want {
			t.Errorf("%s: %d frames arrived, want %d", c.name, got, c.want)
		}
	}
}
