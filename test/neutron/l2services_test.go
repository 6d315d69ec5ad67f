//go:build e2e

package neutron

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	withNodeDHCP     = "[agent]\nextensions = dhcp\n"
	withMetadataPath = "[agent]\nextensions = metadata_path\n[metadata]\nhost_proxy_listen_port = 8080\nnova_metadata_port = 8776\n" +
		"metadata_proxy_shared_secret = " + sharedSecret + "\n"

	hostProxy     = "240.0.0.1:8080"
	hostProxyFile = lab.StateDir + "/host_metadata_proxy.haproxy.conf"
)

func TestNodeAnswersDHCP(t *testing.T) {
	s := newSite(t)
	n := s.addNodeWith(withNodeDHCP, shuntL2)
	network := s.addNetwork(true, "10.1.0.0/24")
	s.addSubnet(network, "fd00:1::/64", fields{"ipv6_address_mode": "dhcpv6-stateful", "dns_nameservers": []string{"fd00:1::53"}})
	v := s.bootInstance(n, network, "vm", nil)
	s.Must(labtest.Equal(s.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))

	s.request(http.MethodPut, "subnets/"+network.subnets[0], fields{"subnet": fields{"dns_nameservers": []string{"10.1.0.54", "10.1.0.53"}}}, nil)
	s.request(http.MethodPut, "networks/"+network.id, fields{"network": fields{"mtu": 1400}}, nil)
	s.AwaitThat("the changes are told", func() error {
		lease := s.askDHCP(v, lab.Udhcpc)
		return labtest.Equal(lease["dns"]+" "+lease["mtu"], "10.1.0.54 10.1.0.53 1400")
	})

	// The node has no way to the server or the broker, and the cloud has no network node.
	defer s.partition(n, shuntL2)()
	ipv4, stateful, stateless := dhcpClients()
	expect := func(clients []lab.DHCPClient, want netip.Addr) {
		isWanted := func(value string) bool {
			address, _ := netip.ParseAddr(value) // Most options are something else.
			return address == want
		}
		// The second time, dhclient asks for the lease that it has.
		for _, client := range slices.Concat(clients, clients) {
			if lease := s.askDHCP(v, client); !slices.ContainsFunc(slices.Collect(maps.Values(lease)), isWanted) {
				t.Errorf("%s is not told %s, but %v", client, want, lease)
			}
		}
	}
	expect(ipv4, v.ip)
	expect(stateful, v.ipv6)
	expect(stateless, netip.MustParseAddr("fd00:1::53"))
}

// metadataPath is a node with that extension, and a stand-in for Nova.
type metadataPath struct {
	site
	node *node
}

func newMetadataPath(t *testing.T, agent program) metadataPath {
	s := newSite(t)
	m := metadataPath{s, s.addNodeWith(withMetadataPath)}
	s.vsctl(m.node, "add-br", "br-meta", "--", "set", "Bridge", "br-meta", "datapath_type="+string(m.node.Datapath))
	m.addStrictNova()
	s.start(m.node, agent)
	s.awaitAlive(m.node, agent)
	return m
}

// addStrictNova stands before that of addNova, and refuses any header but the proxy's three.
func (m metadataPath) addStrictNova() {
	m.addNova(m.node)
	nova := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "127.0.0.1:8775"})
	nova.Transport = &http.Transport{DialContext: m.node.Dial}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Connection")
		if values := slices.Concat(slices.Collect(maps.Values(r.Header))...); len(values) != 3 {
			fmt.Fprint(w, "the headers are ", r.Header)
			return
		}
		nova.ServeHTTP(w, r)
	})}
	listener := labtest.Value(m.node.Listen("tcp", "127.0.0.1:8776"))(m)
	go func() { _ = server.Serve(listener) }()
	m.Cleanup(func() { _ = server.Close() })
}

func (m metadataPath) alias(v *vm, key string) string {
	m.Helper()
	return strings.Trim(m.vsctl(m.node, "get", "Port", v.Device, "other_config:provider_"+key), `"`)
}

// dial calls the proxy on its own address, from a VM's alias. The node keeps that address for good: otherwise the
// proxy's packets would reach the VM, which would answer to the metadata address.
func (m metadataPath) dial(alias string) (net.Conn, error) {
	m.Command(m.node.Namespace, "ip", "address", "replace", alias+"/32", "dev", "lo")
	return m.node.DialWith(m.Deadline(), &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(alias)}}, "tcp", hostProxy)
}

func (m metadataPath) ask(alias string, headers ...string) (string, error) {
	conn, err := m.dial(alias)
	if err != nil {
		return "", err
	}
	return askMetadata(conn, headers...)
}

func (m metadataPath) awaitInstance(v *vm, instance string) {
	m.Helper()
	m.AwaitThat("Nova sees "+instance, func() error { return isInstance(m.ask(m.alias(v, "ip")))(instance) })
}

// trace returns what the datapath would do with a packet, with ports by their names. It sends nothing.
func (m metadataPath) trace(bridge, flow string) string {
	m.Helper()
	text := m.Command(m.node.Namespace, "ovs-appctl", "ofproto/trace", "--names", bridge, flow)
	return regexp.MustCompile(`(?s).*Datapath actions: (\S+)`).FindStringSubmatch(text)[1]
}

func (m metadataPath) traceRequest(v *vm, mac model.MAC, from netip.Addr, port int) string {
	return m.trace(lab.IntegrationBridge, fmt.Sprintf("in_port=%s,tcp,dl_src=%s,dl_dst=fa:16:3e:00:00:99,nw_src=%s,nw_dst=%s,nw_ttl=64,tp_src=40000,tp_dst=%d",
		v.Device, mac, from, model.MetadataIPv4, port))
}

// ways traces a VM's request, the answer, and the ARP that either needs.
func (m metadataPath) ways(v *vm) []string {
	m.Helper()
	const proxyMAC, question = "fa:16:ee:00:00:01", "in_port=%s,arp,dl_src=%[2]s,dl_dst=ff:ff:ff:ff:ff:ff,arp_op=1,arp_sha=%[2]s,arp_spa=%s,arp_tpa=%s"
	alias := m.alias(v, "ip")
	return []string{
		m.traceRequest(v, v.MAC, v.ip, 80),
		m.trace("br-meta", fmt.Sprintf("in_port=tap-meta,tcp,dl_src=%s,dl_dst=%s,nw_src=240.0.0.1,nw_dst=%s,nw_ttl=64,tp_src=8080,tp_dst=40000",
			proxyMAC, m.alias(v, "mac"), alias)),
		m.trace(lab.IntegrationBridge, fmt.Sprintf(question, v.Device, v.MAC, v.ip, model.MetadataIPv4)),
		m.trace("br-meta", fmt.Sprintf(question, "tap-meta", proxyMAC, "240.0.0.1", alias)),
	}
}

func (m metadataPath) expectWays(v *vm) {
	m.Helper()
	ways, alias := m.ways(v), m.alias(v, "ip")
	quote := regexp.QuoteMeta
	m.Must(labtest.Matches(ways[0], `dst=fa:16:ee:00:00:01.*src=`+quote(alias)+`,dst=240\.0\.0\.1\b.*dst=8080\)\),tap-meta$`))
	m.Must(labtest.Matches(ways[1], `dst=`+v.MAC.String()+`.*src=169\.254\.169\.254,dst=`+quote(v.ip.String())+`\b.*src=80\b.*,`+v.Device+`$`))
	m.Must(labtest.Matches(ways[2], `src=fa:16:ee:ff:ff:ff.*,`+v.Device+`$`))
	m.Must(labtest.Matches(ways[3], `src=`+m.alias(v, "mac")+`.*,tap-meta$`))
}

func (m metadataPath) proxyPID() string {
	return strings.TrimSpace(m.Shell(m.node.Namespace, `cat "$1"/external/pids/host_metadata_proxy.pid.haproxy`, lab.StateDir))
}

func TestMetadataPath(t *testing.T) {
	m := newMetadataPath(t, shuntL2)
	// Two tenants' VMs have one address and one MAC.
	address := netip.MustParseAddr("10.1.0.10")
	twin := fields{"fixed_ips": at(address)["fixed_ips"], "mac_address": "fa:16:3e:00:00:10"}
	network := m.addNetwork(true, "10.1.0.0/24")
	first, second := m.bootInstance(m.node, network, "first", twin), m.bootInstance(m.node, m.addNetwork(true, "10.1.0.0/24"), "second", twin)
	neighbour := m.bootInstance(m.node, network, "neighbour", fields{"port_security_enabled": false})
	run := func(name string, step func(metadataPath)) {
		m.run(name, func(s site) { step(metadataPath{s, m.node}) })
	}

	run("each port leads to its instance", func(m metadataPath) {
		for instance, v := range map[string]*vm{"first": first, "second": second, "neighbour": neighbour} {
			m.expectWays(v)
			// A port is not ACTIVE before the proxy knows it.
			m.Must(isInstance(m.ask(m.alias(v, "ip")))(instance))
		}
		m.Must(labtest.Equal(labtest.Value(m.ask("240.0.0.1"))(m), "503 Service Unavailable"))
		m.Must(labtest.Equal(m.traceRequest(neighbour, first.MAC, first.ip, 80), "drop"))
		m.Must(labtest.Equal(m.traceRequest(first, first.MAC, first.ip, 22), "drop"))
	})
	run("a DHCP server's ARP is answered", func(m metadataPath) {
		const mac = "fa:16:3e:00:00:d1"
		server := m.create("port", fields{"network_id": network.id, "device_owner": model.OwnerDHCP, "mac_address": mac})
		served := func(want bool) {
			m.Await(func() error {
				return labtest.Equal(strings.Contains(m.flows(m.node, lab.IntegrationBridge), mac+"->arp_sha"), want)
			})
		}
		served(true)
		m.crash(m.node, shuntL2)
		served(true)
		m.request(http.MethodDelete, "ports/"+server, nil, nil)
		served(false)
	})
	run("no header of a guest's reaches Nova", func(m metadataPath) {
		forged := []string{"X-Instance-ID: second", "x-tenant-id: other", "X_Instance_ID: second", "X-Metadata-Provider: edge",
			"X-Forwarded-For: 10.1.0.11", "Forwarded: for=10.1.0.11", "Connection: upgrade", "Upgrade: tunnel"}
		m.Must(isInstance(m.ask(m.alias(first, "ip"), forged...))("first"))
	})
	run("one guest cannot use the proxy up", func(m metadataPath) {
		m.awaitInstance(second, "second")
		for range 40 {
			if conn, err := m.dial(m.alias(second, "ip")); err == nil {
				defer conn.Close()
			}
		}
		if answer, err := m.ask(m.alias(second, "ip")); err == nil {
			m.Errorf("a connection beyond the limit gets %q", answer)
		}
		m.Must(isInstance(m.ask(m.alias(first, "ip")))("first"))
	})
	run("a port follows its instance, whose ID stays text", func(m metadataPath) {
		alias, underWay := m.alias(neighbour, "ip"), labtest.Value(m.dial(m.alias(first, "ip")))(m)
		m.updatePort(neighbour, ports.UpdateOpts{DeviceID: new("another")})
		m.awaitInstance(neighbour, "another")
		m.Must(isInstance(askMetadata(underWay))("first"))
		m.updatePort(neighbour, ports.UpdateOpts{DeviceID: new("x\n    http-request return status 200 string %[env(PATH)]")})
		m.Await(func() error {
			answer, _ := m.ask(alias)
			return labtest.Equal(answer, "503 Service Unavailable")
		})
		m.awaitInstance(first, "first")
	})
	run("the proxy is adopted, and started again", func(m metadataPath) {
		pid := m.proxyPID()
		m.crash(m.node, shuntL2)
		m.Must(labtest.Equal(m.proxyPID(), pid))
		// Only the running agent can tell what br-tun should have.
		m.Must(labtest.Matches(m.check(m.node, shuntL2, "--diff"), `(?s)a proxy at 240.0.0.1:8080.*agent\n\n0 to add, 0 to remove, 0 to alter`))
		m.Must(labtest.Contains(m.Command(m.node.Namespace, labtest.Binary(m), "trace", "--from", first.id, "--to", model.MetadataIPv4.String(),
			"--via", "fa:16:3e:00:00:99", "--proto", "tcp", "--port", "80"), "taken by the extension metadata_path"))
		m.Must(labtest.Equal(labtest.Value(os.Stat(m.node.Path(hostProxyFile)))(m).Mode().Perm(), syscall.S_IRUSR))
		m.Shell(m.node.Namespace, `kill -9 "$1"`, pid)
		m.awaitInstance(second, "second")
		m.Must(m.node.RestartVSwitchd(m.Deadline()))
		m.awaitSync(m.node, shuntL2)
		m.awaitInstance(first, "first")
		m.Await(func() error { return labtest.Contains(m.traceRequest(first, first.MAC, first.ip, 80), "tap-meta") })
		m.expectWays(first)
	})
}
