//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// In kindsTopology three networks have one id and the same addresses, and differ only by their type of tunnel.
const kindsTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: vxlan, type: vxlan, vni: 100}
  - {name: geneve, type: geneve, vni: 100}
  - {name: gre, type: gre, gre_key: 100}
  - {name: vlan, type: vlan, physical_network: external, vlan: 100}
security_groups:
  - {name: clients, rules: [{direction: egress}, {direction: egress, family: ipv6}]}
  - name: servers
    rules:
      - {direction: ingress, protocol: tcp, ports: 5000-5999}
      - {direction: ingress, protocol: udp, ports: 5000-5999}
      - {direction: ingress, protocol: icmp}
      - {direction: ingress, protocol: icmpv6, family: ipv6}
ports:
  - &client {name: client, network: vxlan, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1, "fd00::1"], security_groups: [clients]}
  - &far {name: far, network: vxlan, node: node2, mac: "fa:16:3e:00:00:03", addresses: [10.0.0.3, "fd00::3"], security_groups: [servers]}
  - {<<: *client, name: geneve1, network: geneve}
  - {<<: *far, name: geneve2, network: geneve}
  - {<<: *client, name: gre1, network: gre}
  - {<<: *far, name: gre2, network: gre}
  - {<<: *client, name: vlan1, network: vlan}
  - {<<: *far, name: vlan2, network: vlan}
`

func TestKindsOfTraffic(t *testing.T) {
	c := startCloud(t, kindsTopology, lab.Options{TunnelTypes: []model.NetworkType{model.NetworkVXLAN, model.NetworkGeneve, model.NetworkGRE}})
	c.step("Geneve and GRE", cloud.everyTypeOfTunnel)
	c.step("many addresses, and a prefix", cloud.manySources)
	for _, mode := range []string{"bond_mode=active-backup", "bond_mode=balance-tcp lacp=active other_config:lacp-time=fast"} {
		c.step("a bond with "+strings.Fields(mode)[0], func(c cloud) { c.acrossABond(mode) })
	}
	c.step("ping", cloud.pings)
}

// between connects two VMs, and waits until they have found each other.
func (c cloud) between(network, client, server string, port uint16) *flow {
	c.Helper()
	c.Await(func() error {
		_, err := c.VM(client).Run(c.Deadline(), "ping", "-c1", "-W2", c.VM(server).IPv4().String())
		return err
	})
	return c.connect(network, c.endpoint(client, port), c.endpoint(server, port))
}

// wantOpening checks that new UDP flows open on so many nodes, where the datapath lets any.
func (c cloud) wantOpening(nodes uint64, connect func(port uint16) *flow) {
	c.Helper()
	if c.Datapath != model.KernelDatapath {
		return
	}
	c.Await(func() error {
		c.Must(connect(c.FreshPort()).exchange(1))
		f, before := connect(c.FreshPort()), c.opened()
		c.Must(f.exchange(1))
		if opened := c.opened() - before; opened != nodes {
			return fmt.Errorf("%s has opened on %d nodes; node1 has %+v", f.name, opened, c.lastStatus())
		}
		return nil
	})
}

// Each transfer uses a connection that has just passed OVS. Otherwise its first renewal may be an upcall, which hits
// overtake.
func (c cloud) everyTypeOfTunnel() {
	udp, tcp := c.FreshPort(), c.FreshPort()
	others := []*flow{c.between("udp", "client", "far", udp), c.between("tcp", "client", "far", tcp)}
	for _, kind := range []string{"geneve", "gre"} {
		c.ignoreStalls(c.VM(kind + "1"))
		stream, datagrams := c.between("tcp", kind+"1", kind+"2", tcp), c.between("udp", kind+"1", kind+"2", udp)
		// Each exchange checks what it gets, so a packet in the wrong network would show.
		c.during(others, func() { c.wantFast(datagrams, stream) })
		others = append(others, datagrams)
		c.bulkTransfer(stream, kind+"1")
		c.wantOpening(2, func(port uint16) *flow {
			return c.connect("udp", c.endpoint(kind+"1", port), c.endpoint(kind+"2", port))
		})
	}
}

func (c cloud) manySources() {
	c.Edit(func(f *topology.File) {
		port := f.Port("client")
		for i := range byte(40) {
			port.AddressPairs = append(port.AddressPairs, topology.AddressPair{Address: topology.Prefix{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, 50 + i}), 32)}})
		}
		port.AddressPairs = append(port.AddressPairs, topology.AddressPair{Address: topology.Prefix{Prefix: netip.MustParsePrefix("10.0.0.128/26")}})
	})
	for _, address := range []string{"10.0.0.89", "10.0.0.150"} {
		source := netip.MustParseAddr(address)
		c.Must(c.VM("client").AddAddress(lab.GuestNIC, netip.PrefixFrom(source, 32)))
		connect := func(port uint16) *flow {
			return c.connect("udp", endpoint{c.VM("client"), netip.AddrPortFrom(source, port)}, c.endpoint("far", port))
		}
		c.wantFast(connect(c.FreshPort()))
		c.wantOpening(2, connect)
	}
}

// bondScript puts a switch between node1's external NIC and its physical bridge, and joins the two by a bond.
const bondScript = `
ovs-vsctl --if-exists del-port ext -- --if-exists del-port bond
ovs-vsctl --if-exists del-br br-top
for leg in leg1 leg2; do
	ip link del $leg || true
	ip link add $leg type veth peer name top-$leg
	sysctl -w net.ipv6.conf.$leg.disable_ipv6=1 net.ipv6.conf.top-$leg.disable_ipv6=1
	ip link set $leg up
	ip link set top-$leg up
done
ovs-vsctl add-br br-top -- set Bridge br-top datapath_type="$1" -- add-port br-top ext -- add-bond br-ex bond leg1 leg2 $2
case $2 in
*lacp*) ovs-vsctl add-bond br-top top top-leg1 top-leg2 $2 ;;
*) ovs-vsctl add-port br-top top-leg1 -- add-port br-top top-leg2 ;;
esac`

func (c cloud) acrossABond(mode string) {
	c.Shell(c.Here.Namespace, bondScript, string(c.Datapath), mode)
	if c.Datapath != model.KernelDatapath {
		for _, device := range []string{"leg1", "leg2", "top-leg1", "top-leg2"} {
			c.Must(c.Here.DisableOffloads(device))
		}
	}
	flows := []*flow{c.between("udp", "vlan1", "vlan2", c.FreshPort()), c.between("tcp", "vlan1", "vlan2", c.FreshPort())}
	c.wantFast(flows...)
	if !strings.Contains(mode, "lacp") {
		c.wantOpening(2, func(port uint16) *flow { return c.connect("udp", c.endpoint("vlan1", port), c.endpoint("vlan2", port)) })
	}
	// With the daemons' own checks done, no lease may be left on a leg that has failed.
	for _, leg := range []string{"leg1", "leg2"} {
		c.wantFast(flows...)
		c.Exec("ip", "link", "set", "top-"+leg, "down")
		c.Await(func() error { return labtest.Contains(c.Exec("ovs-appctl", "bond/show", "bond"), leg+": disabled") })
		c.between("udp", "vlan1", "vlan2", c.FreshPort())
		c.wantFast(flows...)
		if shown := c.Exec(labtest.Binary(c), "flows"); strings.Contains(shown, " "+leg+" ") {
			c.Errorf("a flow still uses %s:\n%s", leg, shown)
		}
		c.Exec("ip", "link", "set", "top-"+leg, "up")
		c.Await(func() error { return labtest.Contains(c.Exec("ovs-appctl", "bond/show", "bond"), leg+": enabled") })
		c.between("udp", "vlan1", "vlan2", c.FreshPort())
	}
}

func (c cloud) pings() {
	const count = 200
	for _, to := range []netip.Addr{c.VM("far").IPv4(), c.VM("far").IPv6()} {
		c.Await(func() error {
			before := c.hits()
			if _, err := c.VM("client").Run(c.Deadline(), "ping", "-f", "-w20", "-c", fmt.Sprint(count), to.String()); err != nil {
				return err
			}
			if hits := c.hits() - before; hits < 4*count*9/10 {
				return fmt.Errorf("%d hits for %d pings to %s", hits, count, to)
			}
			return nil
		})
	}

	ping := labtest.Value(c.VM("client").Start("ping", "ping", "-i0.02", "-w300", c.VM("far").IPv4().String()))(c)
	defer ping.Kill()
	answers := func() int { return strings.Count(ping.Log(), "bytes from") }
	c.Await(func() error { return labtest.Equal(answers() > 10, true) })
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = f.SecurityGroup("servers").Rules[:2] })
	// What was on its way arrives meanwhile.
	c.Must(c.connect("udp", c.endpoint("client", c.FreshPort()), c.endpoint("far", c.FreshPort())).exchange(10))
	time.Sleep(100 * time.Millisecond)
	before := answers()
	time.Sleep(time.Second)
	if more := answers() - before; more > 0 {
		c.Errorf("%d pings were answered after their rule had gone", more)
	}
}
