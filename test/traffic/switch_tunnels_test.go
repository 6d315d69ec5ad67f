//go:build e2e

package traffic_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// tunnelsTopology gives three tunnel types the same segmentation id and the same subnet.
const tunnelsTopology = `
nodes:
  - {name: node1, tunnel_address: "%s1"}
  - {name: node2, tunnel_address: "%[1]s2"}
networks:
  - {name: vxlan, type: vxlan, vni: 77}
  - {name: gre, type: gre, gre_key: 77}
  - {name: geneve, type: geneve, vni: 77}
security_groups:
  - name: open
    rules: [{direction: egress}, {direction: ingress, protocol: udp}]
ports:
  - {name: vxlan1, network: vxlan, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.1.0.1], security_groups: [open]}
  - {name: vxlan2, network: vxlan, node: node2, mac: "fa:16:3e:00:00:02", addresses: [10.1.0.2], security_groups: [open]}
  - {name: bystander, network: vxlan, node: node2, mac: "fa:16:3e:00:00:07", addresses: [10.1.0.7], security_groups: [open]}
  - {name: gre1, network: gre, node: node1, mac: "fa:16:3e:00:00:03", addresses: [10.1.0.3], security_groups: [open]}
  - {name: gre2, network: gre, node: node2, mac: "fa:16:3e:00:00:04", addresses: [10.1.0.4], security_groups: [open]}
  - {name: geneve1, network: geneve, node: node1, mac: "fa:16:3e:00:00:05", addresses: [10.1.0.5], security_groups: [open]}
  - {name: geneve2, network: geneve, node: node2, mac: "fa:16:3e:00:00:06", addresses: [10.1.0.6], security_groups: [open]}
`

var tunnelTypes = []model.NetworkType{model.NetworkVXLAN, model.NetworkGRE, model.NetworkGeneve}

func newTunnelsLab(t *testing.T, underlay string, options lab.Options) *switchLab {
	t.Helper()
	options.TunnelTypes = tunnelTypes
	return &switchLab{labtest.NewCluster(t, fmt.Sprintf(tunnelsTopology, underlay), options)}
}

func TestSwitchTunnelsOverIPv4(t *testing.T) {
	s := newTunnelsLab(t, "10.91.0.", lab.Options{Config: `
[agent]
vxlan_udp_port = 8472
dont_fragment = false
tunnel_csum = true
dscp = 10
[ovs]
igmp_snooping_enable = true
`})
	s.step("each type is a network of its own", func(s *switchLab) { s.tunnelsApart("geneve-0a5b0002", "gre-0a5b0002", "vxlan-0a5b0002") })
	s.step("outer headers", func(s *switchLab) {
		s.outerHeaders(map[model.NetworkType]outerHeader{
			model.NetworkVXLAN:  {protocol: layers.IPProtocolUDP, port: 8472, checksum: true, dscp: 10},
			model.NetworkGeneve: {protocol: layers.IPProtocolUDP, port: 6081, checksum: true, dscp: 10},
			model.NetworkGRE:    {protocol: layers.IPProtocolGRE, checksum: s.Datapath == model.UserspaceDatapath, dscp: 10},
		})
	})
	s.step("IGMP snooping", (*switchLab).igmpSnooping)
	s.step("a rule for any IP protocol", (*switchLab).otherProtocol)
}

func TestSwitchTunnelsOverIPv6(t *testing.T) {
	s := newTunnelsLab(t, "2001:db8::", lab.Options{L2Population: true})
	s.tunnelsApart("geneve-pehtjzks", "gre-pehtjzksiqr", "vxlan-pehtjzksi")
	renamed := []string{"geneve-qtfsbtde", "gre-qtfsbtdewtq", "vxlan-qtfsbtdew"}
	s.step("a later release renames the ports under traffic", func(s *switchLab) {
		c := cloud{s.Cluster}
		// As a stock agent leaves it after its own upgrade.
		s.Must(s.Here.L2.Stop(s.Deadline()))
		s.Exec("ovs-vsctl", "add-port", "br-tun", renamed[2], "--", "set", "Interface", renamed[2], "type=vxlan",
			`options={local_ip="2001:db8::1",remote_ip="2001:db8::2",in_key=flow,out_key=flow}`)
		s.Must(labtest.Equal(s.Exec("ovs-vsctl", "get", "Interface", renamed[2], "ofport"), "-1"))
		c.during([]*flow{c.connect("udp", c.endpoint("vxlan1", c.FreshPort()), c.endpoint("vxlan2", c.FreshPort()))}, func() {
			s.Topology.Release = model.Release2024_2
			s.Announce(s.Topology)
			s.Must(s.Here.L2.Start(s.Deadline()))
			s.Reapply()
			for _, member := range s.Members {
				s.Await(func() error {
					return labtest.Equal(len(strings.Fields(s.Command(member.Namespace, "ovs-vsctl", "list-ports", "br-tun"))), 1+len(renamed))
				})
			}
		})
		s.tunnelsApart(renamed...)
	})
}

func (s *switchLab) tunnelsApart(ports ...string) {
	if got := slices.DeleteFunc(strings.Fields(s.Exec("ovs-vsctl", "list-ports", "br-tun")), func(name string) bool {
		return name == "patch-int"
	}); !slices.Equal(got, ports) {
		s.Errorf("the tunnel ports are %v, want %v", got, ports)
	}
	for _, kind := range tunnelTypes {
		from, to := string(kind)+"1", string(kind)+"2"
		s.reaches(from, to)
		listeners := []*lab.Namespace{s.VM(to).Namespace}
		for _, other := range tunnelTypes {
			if other != kind {
				listeners = append(listeners, s.VM(string(other)+"2").Namespace)
			}
		}
		vm := s.VM(from)
		if got := s.arrivals(vm, s.broadcast(vm.MAC, vm.IPv4(), "a broadcast by "+from), vm, listeners...); !slices.Equal(got, []int64{1, 0, 0}) {
			s.Errorf("a broadcast by %s reached its own network and the two others %v times", from, got)
		}
	}
}

// outerHeader is what the options say about a tunnel's packets.
type outerHeader struct {
	protocol               layers.IPProtocol
	port                   uint16
	checksum, dontFragment bool
	dscp                   uint8
}

func (s *switchLab) outerHeaders(want map[model.NetworkType]outerHeader) {
	for kind, header := range want {
		path := s.reaches(string(kind)+"1", string(kind)+"2")
		wire, err := s.Member("node2").ListenFrames(lab.UnderlayNIC)
		s.Must(err)
		s.Must(path.RoundTrip("on the wire\n", 30*time.Second))
		s.Must(wire.SetReadDeadline(time.Now().Add(30 * time.Second)))
		frame := make([]byte, 2048)
		for !bytes.Contains(frame, []byte("on the wire")) {
			_, _, err = wire.ReadFrom(frame)
			s.Must(err)
		}
		s.Must(wire.Close())

		var ip layers.IPv4
		s.Must(ip.DecodeFromBytes(frame[14:], gopacket.NilDecodeFeedback))
		got := outerHeader{protocol: ip.Protocol, dontFragment: ip.Flags&layers.IPv4DontFragment != 0, dscp: ip.TOS >> 2}
		if ip.Protocol == layers.IPProtocolUDP {
			got.port, got.checksum = binary.BigEndian.Uint16(ip.Payload[2:]), binary.BigEndian.Uint16(ip.Payload[6:]) != 0
		} else {
			got.checksum = ip.Payload[0]&0x80 != 0
		}
		if got != header {
			s.Errorf("%s: the outer header is %+v, want %+v", kind, got, header)
		}
	}
}

func (s *switchLab) igmpSnooping() {
	sender, member, bystander := s.VM("vxlan1"), s.VM("vxlan2"), s.VM("bystander")
	group := &net.UDPAddr{IP: net.IPv4(239, 1, 2, 3), Port: 5000}
	s.Must(sender.AddRoute(netip.MustParsePrefix("239.0.0.0/8"), sender.IPv4()))
	conn, err := sender.Dial(s.Deadline(), "udp4", group.String())
	s.Must(err)
	defer conn.Close()
	round := 0
	expect := func(want ...int64) {
		s.Helper()
		s.Await(func() error {
			round++
			marker := fmt.Appendf(nil, "to the group, round %d.", round)
			first, second := s.watch(member.Namespace, marker), s.watch(bystander.Namespace, marker)
			_, err := conn.Write(marker)
			s.Must(err)
			s.drain(sender, bystander.Namespace)
			if got := []int64{first.Load(), second.Load()}; !slices.Equal(got, want) {
				return fmt.Errorf("the member and the bystander got %v copies, want %v", got, want)
			}
			return nil
		})
	}
	expect(1, 1)
	s.Must(member.Do(func() error {
		nic, err := net.InterfaceByName(lab.GuestNIC)
		if err != nil {
			return err
		}
		joined, err := net.ListenMulticastUDP("udp4", nic, group)
		if err == nil {
			s.Cleanup(func() { joined.Close() })
		}
		return err
	}))
	expect(1, 0)
}

func (s *switchLab) otherProtocol() {
	const experimental = 253
	from, to := s.VM("gre1"), s.VM("gre2")
	conn, err := from.Dial(s.Deadline(), fmt.Sprint("ip4:", experimental), to.IPv4().String())
	s.Must(err)
	defer conn.Close()
	// Without a listener the receiver's error would make the sender's next write fail.
	listener, err := to.ListenPacket(fmt.Sprint("ip4:", experimental), "0.0.0.0")
	s.Must(err)
	defer listener.Close()
	group := s.Topology.SecurityGroup("open")
	rules := group.Rules
	for _, c := range []struct {
		allowed topology.Protocol
		want    int64
	}{{experimental, 1}, {experimental + 1, 0}} {
		group.Rules = append(slices.Clip(rules), topology.Rule{Direction: model.Ingress, Protocol: c.allowed})
		s.Reapply()
		marker := fmt.Append(nil, "while the rule is for ", c.allowed)
		arrived := s.watch(to.Namespace, marker)
		s.reaches("gre1", "gre2")
		_, err := conn.Write(marker)
		s.Must(err)
		s.drain(from, to.Namespace)
		if got := arrived.Load(); got != c.want {
			s.Errorf("%s: %d packets of protocol %d arrived, want %d", marker, got, experimental, c.want)
		}
	}
}
