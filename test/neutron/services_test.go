//go:build e2e

package neutron

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/provider"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/admin"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// services is a node with Shunt's L2, DHCP and metadata agents, and a network that it serves.
type services struct {
	site
	node    *node
	dhcp    program
	network *network
}

func (c services) step(name string, run func(services)) {
	c.run(name, func(s site) { run(services{s, c.node, c.dhcp, c.network}) })
}

const killScripts = lab.StateDir + "/kill-scripts"

func TestVMBootsWithShuntAlone(t *testing.T) {
	c := services{site: newSite(t), dhcp: shuntDHCP.with(withDomain + "enable_isolated_metadata = true\n" +
		"[agent]\ncheck_child_processes_interval = 1\nkill_scripts_path = " + killScripts + "\n")}
	c.node = c.addNode(true, shuntL2, c.dhcp, shuntMetadata)
	c.addNova(c.node)
	c.network = c.addNetwork(true, "10.1.0.0/24")
	c.scheduleDHCP(c.network, c.node)
	first := c.bootInstance(c.node, c.network, "first", nil)
	c.Must(first.UseDHCP(c.Deadline()))
	c.Must(labtest.Equal(first.IPv4(), first.ip))

	c.step("the proxy's guest cannot pose as another", func(c services) { c.throughTheProxy(first) })
	c.step("names", func(c services) { c.names(first) })
	c.step("a tenant's text stays text", func(c services) { c.hostileText(first) })
	c.step("a dead daemon and a lost device come back", func(c services) { c.repair(first) })
	c.step("a port is not ACTIVE before it is served", services.readiness)
	c.step("nor before its server's port is wired", services.unwired)
	c.step("the broker is out of reach", func(c services) { c.outage(first) })
	c.step("an address passes to another instance", services.reuse)
	c.step("a router's guests", func(c services) { c.behindARouter(first) })
	c.step("subnets come and go", services.subnets)
	c.step("a network moves and has two agents", func(c services) { c.scheduling(first) })
	c.step("a routed network", services.segments)
	c.step("check, status, metrics and bundle", services.tools)
	c.step("an IPv6 address passes on while the agent is away", services.reuseIPv6)
}

func (c services) throughTheProxy(v *vm) {
	other := c.createInstancePort(c.node, c.network, "other", nil)
	ns := labtest.Value(c.node.OpenNamespace("qdhcp-" + c.network.id))(c)
	defer ns.Close()
	c.Must(labtest.Contains(c.Command(ns, "ss", "-Hltn"), " 169.254.169.254:80 "))
	own := c.awaitServed(c.node, c.network, 1).Addresses[0]
	c.Must(labtest.Contains(c.askDHCP(v, lab.Udhcpc)["staticroutes"], "169.254.169.254/32 "+own.String()))

	// Nothing may be sent to the address that the proxy has. A twin has its configuration, and the server's address.
	config := string(labtest.Value(os.ReadFile(c.node.Path(lab.StateDir + "/ns-metadata-proxy/" + c.network.id + ".conf")))(c))
	config = regexp.MustCompile(`(?m)^ *(pidfile .*|daemon)\n`).ReplaceAllString(strings.Replace(config, "169.254.169.254", own.String(), 1), "")
	c.Must(c.node.WriteFile(lab.StateDir+"/twin.conf", config))
	twin := labtest.Value(ns.Start("haproxy", "haproxy", "-f", lab.StateDir+"/twin.conf"))(c)
	defer twin.Kill()
	ask := func(headers ...string) error {
		conn, err := v.Dial(c.Deadline(), "tcp", netip.AddrPortFrom(own, 80).String())
		if err != nil {
			return err
		}
		return isInstance(askMetadata(conn, headers...))("first")
	}
	c.Await(func() error { return ask() })
	victim := other.FixedIPs[0].IPAddress
	c.Must(isInstance(c.node.askAgent(c.Context(), "Network", c.network.id, netip.MustParseAddr(victim)))("other"))
	for _, forged := range [][]string{
		{"X-Forwarded-For: " + victim}, {"x-forwarded-for: 10.9.9.9, " + victim, "X-Forwarded-For: " + victim + ","},
		{"X-Forwarded-For: " + victim, "Connection: X-Forwarded-For"}, {"X-Instance-ID: other", "X-Tenant-ID: theirs"},
		{"X-Neutron-Network-ID: " + c.externalNetwork().id}, {"X-Neutron-Router-ID: " + c.network.id},
	} {
		if err := ask(forged...); err != nil {
			c.Errorf("with %q: %v", forged, err)
		}
	}
}

func (c services) names(v *vm) {
	resolver := v.resolver(c.awaitServed(c.node, c.network, 1).Addresses[0])
	port := c.createInstancePort(c.node, c.network, "named", fields{"dns_name": "web"})
	address := port.FixedIPs[0].IPAddress
	resolves := func(name string) {
		name += "." + controller.Domain + "."
		c.Await(func() error {
			addresses, err := resolver.LookupNetIP(c.Context(), "ip4", name)
			names, errNames := resolver.LookupAddr(c.Context(), address)
			return errors.Join(err, errNames, labtest.Equal(fmt.Sprint(addresses, names), "["+address+"] ["+name+"]"))
		})
	}
	resolves("web")
	c.request(http.MethodPut, "ports/"+port.ID, fields{"port": fields{"dns_name": "mail"}}, nil)
	resolves("mail")
}

func (c services) hostileText(victim *vm) {
	before := c.askDHCP(victim, lab.Udhcpc)
	subnet := "tag:subnet-" + c.network.subnets[0]
	v := c.bootInstance(c.node, c.network, "hostile", fields{"extra_dhcp_opts": []fields{
		dhcpOption(4, "client-id", `x",`+victim.MAC.String()+`,10.1.0.99,ignore`), dhcpOption(4, "tag:a,66,b,67", "c"), dhcpOption(4, "67", "own,"+subnet),
	}})
	lease := c.askDHCP(v, lab.Udhcpc)
	c.Must(errors.Join(labtest.Equal(lease["ip"], v.ip.String()), labtest.Contains(fmt.Sprint(lease), "own")))
	c.Must(labtest.Equal(fmt.Sprint(c.askDHCP(victim, lab.Udhcpc)), fmt.Sprint(before)))
	c.Must(labtest.Contains(fmt.Sprint(c.awaitServed(c.node, c.network, 1).Warnings), `"tag:a,66,b,67" of port `+v.id))
	c.Must(ports.Delete(c.Context(), c.api, v.id).ExtractErr())
	c.Await(func() error { return labtest.Equal(len(c.awaitServed(c.node, c.network, 1).Warnings), 0) })
	// Zed's dnsmasq would crash if it were told to reload now.
	c.Must(labtest.Equal(regexp.MustCompile("has died|cannot release").FindString(c.node.running[c.dhcp].Log()), ""))
}

func (c services) repair(v *vm) {
	pid := func() string { return strings.TrimSpace(c.node.dhcpFile(c.network, "pid")) }
	for _, fault := range [][]string{{"kill", "-KILL", pid()}, {"ovs-vsctl", "del-port", c.awaitServed(c.node, c.network, 1).Devices[0]}} {
		old := pid()
		c.Command(c.node.Namespace, fault...)
		c.AwaitThat("dnsmasq has been started again", func() error { return labtest.Equal(pid() != old && pid() != "", true) })
		c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	}
	c.Shell(c.node.Namespace, `mkdir "$1"; printf '#!/bin/sh\nrm "$0"; kill -KILL "$2"\n' >"$1/dnsmasq-kill"; chmod +x "$1/dnsmasq-kill"`, killScripts)
	fatal := c.bootInstance(c.node, c.network, "fatal", nil)
	c.Must(labtest.Contains(c.node.running[c.dhcp].Log(), "dnsmasq has died while reading its files"))
	c.Must(labtest.Equal(c.askDHCP(fatal, lab.Udhcpc)["ip"], fatal.ip.String()))
	// Wrappers name the daemon's container by this, and the stock agent's kill scripts look for it.
	c.Must(labtest.Contains(c.Command(c.node.Namespace, "cat", "/proc/"+pid()+"/environ"), "PROCESS_TAG=dnsmasq-"+c.network.id+"\x00"))
}

func (c services) unwired() {
	c.stop(c.node, shuntL2)
	network := c.addNetwork(true, "10.8.0.0/24")
	c.scheduleDHCP(network, c.node)
	port := c.createInstancePort(c.node, network, "early", nil)
	c.Await(func() error {
		return labtest.Matches(fmt.Sprintf("%+v", labtest.Value(c.node.DHCPStatus(c.Context()))(c)), `ID:`+network.id+` Name: State:unwired [^}]* Ports:1 `)
	})
	// A later port on a wired network is reported meanwhile.
	later := c.createInstancePort(c.node, c.network, "later", nil)
	c.Await(func() error { return labtest.Equal(c.blocks(later.ID), "L2\n") })
	c.Must(labtest.Contains(c.blocks(port.ID), "DHCP"))
	c.start(c.node, shuntL2)
	v := c.plugWhenServed(c.node, network, port)
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	c.Must(ports.Delete(c.Context(), c.api, v.id).ExtractErr())
	c.request(http.MethodDelete, "networks/"+network.id, nil, nil)
	c.expectGone(c.node, network)
}

func (c services) outage(v *vm) {
	ask := func() (string, error) { return c.node.askAgent(c.Context(), "Network", c.network.id, v.ip) }
	c.Must(isInstance(ask())("first"))
	heal := c.partition(c.node, shuntL2, c.dhcp, shuntMetadata)
	port := c.createInstancePort(c.node, c.network, "missed", nil)
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	c.Must(labtest.Equal(labtest.Value(ask())(c), "503 Service Unavailable"))
	heal()
	missed := c.plugWhenServed(c.node, c.network, port)
	c.Must(labtest.Equal(c.askDHCP(missed, lab.Udhcpc)["ip"], missed.ip.String()))
	c.Await(func() error { return isInstance(ask())("first") })
}

func (c services) readiness() {
	pid := c.node.dhcpFile(c.network, "pid")
	c.node.running[c.dhcp].Kill()
	v := c.plug(c.node, c.network, c.createInstancePort(c.node, c.network, "late", nil))
	c.AwaitThat("only DHCP is lacking", func() error { return labtest.Equal(c.blocks(v.id), "DHCP\n") })
	c.start(c.node, c.dhcp)
	c.awaitPortStatus(v, "ACTIVE")
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	c.Must(labtest.Equal(c.node.dhcpFile(c.network, "pid"), pid))
}

func (c services) reuse() {
	address, pid := netip.MustParseAddr("10.1.0.250"), c.node.dhcpFile(c.network, "pid")
	ask := func() (string, error) { return c.node.askAgent(c.Context(), "Network", c.network.id, address) }
	for _, instance := range []string{"earlier", "later"} {
		v := c.bootInstance(c.node, c.network, instance, at(address))
		c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], address.String()))
		c.Must(errors.Join(isInstance(ask())(instance), isInstance(c.node.askAgent(c.Context(), "Network", c.network.id, v.MAC.LinkLocal()))(instance)))
		c.Must(ports.Delete(c.Context(), c.api, v.id).ExtractErr())
	}
	c.Await(func() error { return labtest.Equal(labtest.Value(ask())(c), "404 Not Found") })
	c.Must(labtest.Equal(c.node.dhcpFile(c.network, "pid"), pid))
}

// A lease does not say whose it is, and the agent never sees the address without a port.
func (c services) reuseIPv6() {
	address, network := netip.MustParseAddr("fd00:9::250"), c.addNetwork(true, "10.9.0.0/24")
	c.addSubnet(network, "fd00:9::/64", fields{"ipv6_address_mode": "dhcpv6-stateful"})
	c.scheduleDHCP(network, c.node)
	c.awaitServed(c.node, network, 2)
	_, clients, _ := dhcpClients()
	addresses := fields{"fixed_ips": []fields{{"subnet_id": network.subnets[0]}, {"ip_address": address}}}
	wantLease := func(v *vm) {
		lease := c.askDHCP(v, clients[0])
		c.Must(labtest.Equal(labtest.Value(netip.ParseAddr(lease["ipv6"]+lease["ip6_address"]))(c), address))
	}
	earlier := c.bootInstance(c.node, network, "earlier", addresses)
	wantLease(earlier)

	c.node.running[c.dhcp].Kill()
	c.Must(ports.Delete(c.Context(), c.api, earlier.id).ExtractErr())
	later := c.createInstancePort(c.node, network, "later", addresses)
	c.start(c.node, c.dhcp)
	wantLease(c.plugWhenServed(c.node, network, later))
}

func (c services) behindARouter(v *vm) {
	overlapping := c.addNetwork(false, "10.1.0.0/24")
	c.createInstancePort(c.node, overlapping, "namesake", at(v.ip))
	router := c.create("router", fields{})
	ask := func() (string, error) { return c.node.askAgent(c.Context(), "Router", router, v.ip) }
	c.Must(labtest.Equal(labtest.Value(ask())(c), "404 Not Found"))
	hasProxy := func(want bool) {
		c.Await(func() error { return labtest.Equal(c.awaitServed(c.node, c.network, 1).Metadata, want) })
	}

	c.request(http.MethodPut, "routers/"+router+"/add_router_interface", fields{"subnet_id": c.network.subnets[0]}, nil)
	hasProxy(false)
	c.Must(labtest.Contains(c.askDHCP(v, lab.Udhcpc)["staticroutes"], "169.254.169.254/32 10.1.0.1 "))
	c.Await(func() error { return isInstance(ask())("first") })
	c.Must(isInstance(c.node.askAgent(c.Context(), "Network", overlapping.id, v.ip))("namesake"))

	c.request(http.MethodPut, "routers/"+router+"/remove_router_interface", fields{"subnet_id": c.network.subnets[0]}, nil)
	hasProxy(true)
}

func (c services) subnets() {
	network := c.addNetwork(true, "10.2.0.0/24")
	c.scheduleDHCP(network, c.node)
	c.awaitServed(c.node, network, 1)
	stateful := c.addSubnet(network, "fd00:2::/64", fields{"ipv6_address_mode": "dhcpv6-stateful"})
	c.awaitServed(c.node, network, 2)
	c.request(http.MethodDelete, "subnets/"+stateful, nil, nil)
	c.awaitServed(c.node, network, 1)

	// The server has no address left for the agent, which goes on with the subnet that it has.
	full := c.addSubnet(network, "10.3.0.0/30", fields{"enable_dhcp": false})
	holder := c.create("port", fields{"network_id": network.id, "fixed_ips": []fields{{"subnet_id": full}}})
	c.request(http.MethodPut, "subnets/"+full, fields{"subnet": fields{"enable_dhcp": true}}, nil)
	c.Await(func() error {
		return labtest.Contains(fmt.Sprint(labtest.Value(c.node.DHCPStatus(c.Context()))(c)), "IpAddressGenerationFailure")
	})
	v := c.bootInstance(c.node, network, "beside", fields{"fixed_ips": []fields{{"subnet_id": network.subnets[0]}}})
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	c.Must(ports.Delete(c.Context(), c.api, holder).ExtractErr())
	c.awaitServed(c.node, network, 2)

	old := c.dhcpPorts(network)[0].ID
	c.Must(ports.Delete(c.Context(), c.api, old).ExtractErr())
	c.Await(func() error { return labtest.Equal(len(c.dhcpPorts(network)), 1) })
	c.awaitServed(c.node, network, 2)
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))

	c.request(http.MethodPut, "networks/"+network.id, fields{"network": fields{"admin_state_up": false}}, nil)
	c.expectGone(c.node, network)
	c.Must(labtest.Equal(len(c.dhcpPorts(network)), 0))
}

// expectGone waits until the node has nothing left of a network.
func (c services) expectGone(n *node, network *network) {
	c.Helper()
	c.awaitServed(n, network, 0)
	c.Must(labtest.Equal(c.Shell(n.Namespace, `find /run/netns "$2" -name "*$1*"; pgrep -af "[/]$1" || true`, network.id, lab.StateDir), ""))
}

func (c services) scheduling(v *vm) {
	other := c.addNode(true, shuntL2, shuntDHCP.with("[DEFAULT]\novs_use_veth = true\n"))
	address := c.awaitServed(c.node, c.network, 1).Addresses[0]
	c.Must(agents.RemoveDHCPNetwork(c.Context(), c.api, c.dhcpAgentID(c.node), c.network.id).ExtractErr())
	if !announcesScheduling() {
		c.crash(c.node, c.dhcp)
	}
	c.expectGone(c.node, c.network)
	c.scheduleDHCP(c.network, other)
	c.Must(labtest.Equal(c.awaitServed(other, c.network, 1).Addresses[0], address))
	c.Must(labtest.Contains(other.dhcpFile(c.network, "leases"), v.MAC.String()+" "+v.ip.String()+" "))
	c.Must(labtest.Equal(c.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))

	c.scheduleDHCP(c.network, c.node)
	second := c.awaitServed(c.node, c.network, 1).Addresses[0]
	c.Await(func() error {
		return labtest.Contains(other.dhcpFile(c.network, "opts"), "dns-server", second.String())
	})
	servers := strings.Fields(c.askDHCP(v, lab.Udhcpc)["dns"])
	if len(servers) != 2 || !slices.Contains(servers, address.String()) || !slices.Contains(servers, second.String()) {
		c.Errorf("the name servers are %v, not %s and %s", servers, address, second)
	}
}

func (c services) segments() {
	routed := &network{dhcp: true, id: c.create("network", fields{"segments": []provider.Segment{
		{NetworkType: "vlan", PhysicalNetwork: "external", SegmentationID: 171}, {NetworkType: "vlan", PhysicalNetwork: "elsewhere", SegmentationID: 107},
	}})}
	segment := func(physical string) fields {
		var reply struct{ Segments []struct{ ID string } }
		c.request(http.MethodGet, "segments?network_id="+routed.id+"&physical_network="+physical, nil, &reply)
		return fields{"segment_id": reply.Segments[0].ID}
	}
	c.addSubnet(routed, "10.4.0.0/24", segment("external"))
	c.addSubnet(routed, "10.5.0.0/24", segment("elsewhere"))
	c.scheduleDHCP(routed, c.node)
	first := c.awaitServed(c.node, routed, 1).Addresses[0]
	c.Must(labtest.Matches(c.dhcpPorts(routed)[0].DeviceID, "-171$"))
	c.Must(labtest.Contains(c.Command(c.node.Namespace, "pgrep", "-af", "pid-file="+lab.StateDir+"/dhcp/171/"+routed.id), ",10.4.0.0,static,", ",10.5.0.0,static,"))

	c.addSubnet(routed, "10.6.0.0/24", segment("external"))
	c.Must(labtest.Equal(slices.Contains(c.awaitServed(c.node, routed, 2).Addresses, first), true))
	v := c.bootInstance(c.node, routed, "routed", at(netip.MustParseAddr("10.6.0.200")))
	lease := c.askDHCP(v, lab.Udhcpc)
	c.Must(errors.Join(labtest.Equal(lease["ip"], "10.6.0.200"), labtest.Matches(lease["staticroutes"], "^10.4.0.0/24 0.0.0.0 10.5.0.0/24 10.6.0.1 ")))

	c.Must(ports.Delete(c.Context(), c.api, v.id).ExtractErr())
	c.request(http.MethodDelete, "networks/"+routed.id, nil, nil)
	c.expectGone(c.node, routed)
}

// check runs shunt check with the files of an agent that the node has run.
func (s site) check(n *node, p program, flags ...string) string {
	s.Helper()
	return s.Command(n.Namespace, append([]string{labtest.Binary(s), "check", "--agent", string(p.shunt), "--config-file", controller.CommonConfigPath,
		"--config-file", agentConfigPath, "--config-file", lab.StateDir + "/" + p.binary + ".ini"}, flags...)...)
}

func (c services) tools() {
	c.Must(labtest.Contains(c.check(c.node, c.dhcp, "--diff"), "1 of 1 networks would be served", "\n0 to add, 0 to remove, 0 to alter"))
	c.Must(labtest.Contains(c.check(c.node, shuntMetadata), "http://127.0.0.1:8775 answers"))
	c.Must(labtest.Matches(c.Command(c.node.Namespace, labtest.Binary(c), "status"), `(?s)DHCP agent.*`+c.network.id+` +- +up .*Metadata agent.* answered +\d`))
	for port, metrics := range map[int][]string{
		19704: {`shunt_dhcp_networks{agent="dhcp",state="up"} 1`},
		19705: {`shunt_ready{agent="metadata"} 1`, "shunt_metadata_requests_total{", "shunt_metadata_request_duration_seconds_bucket{"},
	} {
		c.Must(labtest.Contains(c.Command(c.node.Namespace, "busybox", "wget", "-qO-", fmt.Sprintf("http://127.0.0.1:%d/metrics", port)), metrics...))
	}
	c.Must(labtest.Contains(c.Shell(c.node.Namespace, `cd "$2"; "$1" bundle --output bundle.tar.gz --config-file "$2/$3.ini" >/dev/null
		tar tf bundle.tar.gz; ! tar xOf bundle.tar.gz | grep -q "$4"`, labtest.Binary(c), lab.StateDir, shuntMetadata.binary, sharedSecret),
		"dhcp-agent/status.json", "metadata-agent/heap.pprof", "namespaces/qdhcp-"+c.network.id))
	c.Must(labtest.Equal(labtest.Value(c.node.MetadataStatus(c.Context()))(c).Requests[admin.RequestNovaFailed], 0))
}
