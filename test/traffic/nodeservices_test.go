//go:build e2e

package traffic_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"golang.org/x/net/dns/dnsmessage"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// In servedTopology, "far" has the addresses of the gateway and of the DNS forwarder. "mute" may send nothing.
const servedTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - name: blue
    type: vxlan
    vni: 100
    subnets: [10.0.0.0/24, "fd00::/64"]
    dhcp:
      - {subnet: 10.0.0.0/24, gateway: 10.0.0.53, nameservers: [10.0.0.53], routes: [{destination: 192.0.2.0/24, next_hop: 10.0.0.9}]}
  - {name: red, type: vxlan, vni: 200, subnets: [10.0.0.0/25], dhcp: [{subnet: 10.0.0.0/25, gateway: 10.0.0.126}]}
security_groups:
  - {name: clients, rules: [{direction: egress}, {direction: egress, family: ipv6}]}
  - {name: members, rules: [{direction: egress, remote_group: servers}, {direction: egress, family: ipv6, remote_group: servers}]}
  - {name: servers, rules: [{direction: ingress}, {direction: ingress, family: ipv6}]}
ports:
  - {name: client, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1, "fd00::1"], security_groups: [clients]}
  - {name: bare, network: blue, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.0.0.2, "fd00::2"], port_security: false}
  - {name: mute, network: blue, node: node1, mac: "fa:16:3e:00:00:04", addresses: [10.0.0.4, "fd00::4"]}
  - {name: member, network: blue, node: node1, mac: "fa:16:3e:00:00:05", addresses: [10.0.0.5, "fd00::5"], security_groups: [members]}
  - {name: twin, network: red, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.7]}
  - {name: far, network: blue, node: node2, mac: "fa:16:3e:00:00:03", addresses: [10.0.0.3, "fd00::3", 10.0.0.53, "fd00::53"],
     security_groups: [servers]}
`

// Nothing listens on the first resolver's port. The default addresses are replaced, since one is the metadata address.
const (
	resolverAddress = "127.0.0.1:5302"
	servedConfig    = `[agent]
extensions = dhcp,dns_forwarder,qos
[dns_forwarder]
client_dns_server_ports = 10.0.0.53:53,[fd00::53]:53
upstream_dns_server_ports = 127.0.0.1:5301,` + resolverAddress + `
upstream_dns_query_timeout = 30
`
)

var forwarders = []string{"10.0.0.53:53", "[fd00::53]:53"}

func newServedCloud(t *testing.T, options lab.Options) cloud {
	options.Config = servedConfig
	c := cloud{labtest.NewCluster(t, servedTopology, options)}
	c.addResolver()
	return c
}

func TestNodeServices(t *testing.T) {
	c := newServedCloud(t, lab.Options{Accelerate: true})
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	c.step("each port gets its own lease", cloud.leases)
	c.step("a lease is renewed, or refused", cloud.renewals)
	c.step("queries are forwarded", cloud.forwardedQueries)
	c.step("other traffic with the forwarder's address is fast", func(c cloud) {
		c.wantFast(c.connect("udp", c.endpoint("client", c.FreshPort()), endpoint{c.VM("far"), netip.MustParseAddrPort("10.0.0.53:5053")}))
		c.Must(c.resolve("client", forwarders[0], 100))
	})
	c.step("malformed packets are counted", cloud.malformedRequests)
	c.step("a flood takes nothing from other ports", cloud.floodedServices)
	c.step("operators see them", func(c cloud) {
		c.Must(labtest.Matches(labtest.Value(c.Here.Shunt(c.Deadline(), "status"))(c), `Service +dhcp, for 5 of the ports, \d+ answered`))
		c.Must(labtest.Contains(c.Exec("busybox", "wget", "-qO-", "http://"+model.DefaultL2MetricsAddress+"/metrics"),
			`shunt_service_up{agent="l2",extension="dns_forwarder"} 1`, `shunt_service_packets_total{agent="l2",extension="dhcp",outcome="malformed"}`))
		c.Must(labtest.Contains(c.Exec(labtest.Binary(c), "trace", "--from", "mute", "--to", "10.0.0.53", "--proto", "udp", "--port", "53"),
			"taken by the extension dns_forwarder"))
		c.Must(labtest.Contains(c.Exec(labtest.Binary(c), "check", "--diff", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath),
			"would answer 5 of the ports", "0 to add, 0 to remove, 0 to alter"))
	})
	c.step("they outlast a restart of OVS, and go with a port", func(c cloud) {
		c.Must(c.Here.RestartVSwitchd(c.Deadline()))
		c.Must(labtest.Equal(labtest.Value(c.VM("client").AskDHCP(c.Deadline(), lab.Udhcpc))(c)["ip"], "10.0.0.1"))
		c.Must(c.Unplug(c.Deadline(), "twin"))
		c.Await(func() error {
			return labtest.Equal(strings.Count(c.Exec("ovs-ofctl", "-O", "OpenFlow13", "dump-meters", lab.IntegrationBridge), "meter="), 2*4)
		})
	})
}

func TestNodeServicesBehindTheHybridFirewall(t *testing.T) {
	c := newServedCloud(t, lab.Options{Firewall: model.HybridFirewall})
	c.leases()
	for _, forwarder := range forwarders {
		c.Must(c.resolve("client", forwarder, 100))
	}
}

func (c cloud) service(name string) admin.Service {
	c.Helper()
	for _, service := range c.Status(c.Here).Services {
		if service.Name == name {
			return service
		}
	}
	c.Fatalf("status lacks %s", name)
	return admin.Service{}
}

func (c cloud) leases() {
	overheard := labtest.Value(c.VM("bare").ListenPacket("udp4", ":67"))(c)
	defer overheard.Close()
	for vm, want := range map[string]string{
		"mute": "10.0.0.4/24 10.0.0.53 10.0.0.53 1450 86400 0.0.0.0/0 10.0.0.53 169.254.169.254/32 10.0.0.53 192.0.2.0/24 10.0.0.9",
		"twin": "10.0.0.7/25 10.0.0.126  1450 86400 0.0.0.0/0 10.0.0.126 169.254.169.254/32 10.0.0.126",
	} {
		l := labtest.Value(c.VM(vm).AskDHCP(c.Deadline(), lab.Udhcpc))(c)
		c.Must(labtest.Equal(strings.Join([]string{l["ip"] + "/" + l["mask"], l["router"], l["dns"], l["mtu"], l["lease"], l["staticroutes"]}, " "), want))
	}
	c.Must(overheard.SetDeadline(time.Now().Add(100 * time.Millisecond)))
	if _, _, err := overheard.ReadFrom(make([]byte, 1)); err == nil {
		c.Error("a neighbour has got a request")
	}
}

// renew sends the request of a client that has an address, and returns the kind of the answer.
func (c cloud) renew(vm *lab.VM) dhcpv4.MessageType {
	c.Helper()
	conn := labtest.Value(vm.ListenPacket("udp4", ":68"))(c)
	defer conn.Close()
	request := labtest.Value(dhcpv4.New(
		dhcpv4.WithMessageType(dhcpv4.MessageTypeRequest), dhcpv4.WithHwAddr(vm.MAC[:]), dhcpv4.WithClientIP(vm.IPv4().AsSlice())))(c)
	answer := make([]byte, 1500)
	c.Await(func() error {
		labtest.Value(conn.WriteTo(request.ToBytes(), &net.UDPAddr{IP: net.IPv4(10, 0, 0, 53), Port: 67}))(c)
		c.Must(conn.SetDeadline(time.Now().Add(time.Second)))
		_, _, err := conn.ReadFrom(answer)
		return err
	})
	return labtest.Value(dhcpv4.FromBytes(answer))(c).MessageType()
}

func (c cloud) renewals() {
	c.Must(labtest.Equal(c.renew(c.VM("client")), dhcpv4.MessageTypeAck))
	defer c.Edit(func(f *topology.File) { f.Port("bare").Addresses[0] = netip.MustParseAddr("10.0.0.22") })()
	c.Must(labtest.Equal(c.renew(c.VM("bare")), dhcpv4.MessageTypeNak))
	c.Must(labtest.Equal(labtest.Value(c.VM("bare").AskDHCP(c.Deadline(), lab.Udhcpc))(c)["ip"], "10.0.0.22"))
}

// dnsQuery asks the resolver of addResolver for an answer of a size. It sends none for size zero.
func (c cloud) dnsQuery(size uint16) []byte {
	question := dnsmessage.Question{Name: dnsmessage.MustNewName("host.example."), Type: dnsmessage.TypeTXT, Class: dnsmessage.ClassINET}
	return labtest.Value((&dnsmessage.Message{Header: dnsmessage.Header{ID: size}, Questions: []dnsmessage.Question{question}}).Pack())(c)
}

func dnsAnswer(query []byte) []byte {
	const isResponse = 0x80
	answer := append(bytes.Clone(query), bytes.Repeat([]byte("text"), 1024)...)
	answer[2] |= isResponse
	return answer[:int(query[0])<<8|int(query[1])]
}

func (c cloud) addResolver() {
	conn := labtest.Value(c.Here.ListenPacket("udp", resolverAddress))(c)
	c.Cleanup(func() { conn.Close() })
	go func() {
		for query := make([]byte, 512); ; {
			length, client, err := conn.ReadFrom(query)
			if err != nil {
				return
			}
			if answer := dnsAnswer(query[:length]); len(answer) > 0 {
				_, _ = conn.WriteTo(answer, client) // The client misses the answer.
			}
		}
	}()
}

// resolve asks once, from a new socket.
func (c cloud) resolve(vm, forwarder string, size uint16) error {
	conn := labtest.Value(c.VM(vm).Dial(c.Deadline(), "udp", forwarder))(c)
	defer conn.Close()
	query, answer := c.dnsQuery(size), make([]byte, 1<<16)
	_, errWrite := conn.Write(query)
	errDeadline := conn.SetDeadline(time.Now().Add(arrivalLimit))
	length, errRead := conn.Read(answer)
	if err := errors.Join(errWrite, errDeadline, errRead); err != nil {
		return fmt.Errorf("%s asks %s: %w", vm, forwarder, err)
	}
	return labtest.Equal(string(answer[:length]), string(dnsAnswer(query)))
}

func (c cloud) forwardedQueries() {
	c.Serve(c.At("far"), "far", 53, "tcp", "udp")
	for _, forwarder := range forwarders {
		for _, vm := range []string{"client", "bare", "mute"} {
			for _, size := range []uint16{100, 1232, 1233, 4096} {
				c.Must(c.resolve(vm, forwarder, size))
			}
		}
		c.Must(labtest.Equal(labtest.Value(c.Probe(c.At("client"), "tcp", forwarder, labtest.Patience))(c).Server, "far:53"))
	}
}

// sendTo sends a payload some times, at most 4,000 a second.
func (c cloud) sendTo(vm string, sourcePort int, to string, payload []byte, times int) {
	c.Helper()
	conn := labtest.Value(c.VM(vm).DialWith(c.Deadline(), &net.Dialer{LocalAddr: &net.UDPAddr{Port: sourcePort}}, "udp", to))(c)
	defer conn.Close()
	for i := range times {
		labtest.Value(conn.Write(payload))(c)
		if i%4 == 3 {
			time.Sleep(time.Millisecond)
		}
	}
}

func (c cloud) malformedRequests() {
	c.sendTo("client", 68, "10.0.0.53:67", []byte("no request"), 3)
	c.sendTo("client", 0, forwarders[1], c.dnsQuery(100)[:20], 3)
	for _, name := range []string{"dhcp", "dns_forwarder"} {
		c.Await(func() error { return labtest.Equal(c.service(name).Packets[admin.PacketMalformed], 3) })
	}
}

func (c cloud) floodedServices() {
	const flood, burst, rate = 2000, 20, 10
	before, start := c.service("dhcp").Packets[admin.PacketMalformed], time.Now()
	c.sendTo("bare", 68, "10.0.0.53:67", []byte("no request"), flood)
	c.Must(labtest.Equal(c.renew(c.VM("client")), dhcpv4.MessageTypeAck))
	arrived := c.service("dhcp").Packets[admin.PacketMalformed] - before
	if limit := uint64(burst + rate*(time.Since(start).Seconds()+1)); arrived == 0 || arrived > limit {
		c.Errorf("%d packets have reached the agent, and %d may", arrived, limit)
	}

	// The resolver leaves these unanswered.
	c.sendTo("bare", 0, forwarders[0], c.dnsQuery(0), 100)
	c.Await(func() error {
		return labtest.Equal(c.service("dns_forwarder").Packets[admin.PacketThrottled] > 0, true)
	})
	c.Must(c.resolve("client", forwarders[0], 100))
}
