//go:build e2e && stock

package neutron

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/extensions/agents"

	"shunt/agent/dhcp/plan"
	"shunt/lab"
	"shunt/lab/labtest"
	"shunt/lab/labtest/controller"
)

// dhcpTwins is a node on which the stock DHCP agent and Shunt's take turns, with the same options.
type dhcpTwins struct {
	site
	node         *node
	stock, shunt program
	// addresses has how many the server of each network is to have.
	addresses map[*network]int
	clients   map[*vm][]lab.DHCPClient
}

func newDHCPTwins(t *testing.T, options string) *dhcpTwins {
	d := &dhcpTwins{
		site: newSite(t), stock: stockDHCP.with(withDomain + options), shunt: shuntDHCP.with(withDomain + options),
		addresses: map[*network]int{}, clients: map[*vm][]lab.DHCPClient{},
	}
	d.node = d.addNode(true, shuntL2, d.stock)
	return d
}

func (d *dhcpTwins) serve(network *network) {
	// The stock agent would probe for a duplicate of the IPv6 metadata address.
	d.Shell(d.node.Namespace, `ip netns add "$1"; ip -n "$1" link set lo up
		ip netns exec "$1" sysctl -w net.ipv6.conf.default.accept_dad=0 net.ipv4.conf.all.promote_secondaries=1`, "qdhcp-"+network.id)
	d.scheduleDHCP(network, d.node)
	d.addresses[network] = len(network.subnets)
}

func (d *dhcpTwins) addGuest(network *network, port fields, clients ...lab.DHCPClient) *vm {
	v := d.bootInstance(d.node, network, "vm", port)
	d.clients[v] = clients
	return v
}

func (d *dhcpTwins) answers() map[string]lab.Lease {
	all := map[string]lab.Lease{}
	for v, clients := range d.clients {
		for _, client := range clients {
			if client == lab.Udhcpc6 {
				d.release(v.ipv6)
			}
			lease := d.askDHCP(v, client)
			// These tell the time, or when the client or the server was first started.
			for _, name := range []string{"expiry", "starts", "life_starts", "dhcp6_server_id", "dhcp6_client_id"} {
				delete(lease, name)
			}
			all[fmt.Sprint(v.ip, " ", client)] = lease
		}
	}
	return all
}

// release ends any lease of an IPv6 address, which BusyBox's client cannot do.
func (d *dhcpTwins) release(address netip.Addr) {
	for network := range d.addresses {
		leases := plan.ParseLeases(d.node.dhcpFile(network, "leases"))
		if i := slices.IndexFunc(leases.All, func(l plan.Lease) bool { return l.Address == address }); i >= 0 {
			d.Command(d.node.Namespace, "ip", "netns", "exec", "qdhcp-"+network.id, "dhcp_release6", "--iface", d.node.dhcpFile(network, "interface"),
				"--ip", address.String(), "--client-id", leases.All[i].ClientID, "--server-id", leases.ServerID, "--iaid", leases.All[i].Holder)
		}
	}
}

// servers returns each dnsmasq's arguments, tag, addresses and routes, and its files with their lines in order.
func (d *dhcpTwins) servers() map[string]string {
	all := map[string]string{}
	for network := range d.addresses {
		all[network.id] = d.Shell(d.node.Namespace, `tr '\0' '\n' </proc/$1/cmdline; tr '\0' '\n' </proc/$1/environ | grep PROCESS_TAG
			ip -n "$2" -br address | tr -s ' ' '\n' | sort; ip -n "$2" route; ip -n "$2" -6 route show default`,
			strings.TrimSpace(d.node.dhcpFile(network, "pid")), "qdhcp-"+network.id)
		for _, name := range []string{"host", "addn_hosts", "opts", "interface"} {
			all[network.id+"/"+name] = strings.Join(slices.Sorted(slices.Values(strings.Split(d.node.dhcpFile(network, name), "\n"))), "\n")
		}
	}
	return all
}

// leases returns each address that is leased, after its client's MAC or IAID.
func (d *dhcpTwins) leases() (held []string) {
	for network := range d.addresses {
		for line := range strings.Lines(d.node.dhcpFile(network, "leases")) {
			if words := strings.Fields(line); len(words) == 5 {
				held = append(held, words[1]+" "+words[2])
			}
		}
	}
	slices.Sort(held)
	return held
}

func (d *dhcpTwins) processes(name string) []string {
	return strings.Fields(d.Shell(d.node.Namespace, `pgrep -x -r R,S,D "$1" || true`, name))
}

func (s site) expectAsStock(what string, got, stock any) {
	s.Helper()
	if diff := cmp.Diff(stock, got); diff != "" {
		s.Errorf("%s, -stock +Shunt:\n%s", what, diff)
	}
}

func (d *dhcpTwins) startShunt() {
	d.start(d.node, d.shunt)
	for network, addresses := range d.addresses {
		d.awaitServed(d.node, network, addresses)
	}
}

// keepResolving has a VM ask its DHCP server for its own name, again and again, and allows no second try.
func (d *dhcpTwins) keepResolving(v *vm) *traffic {
	d.Must(v.UseDHCP(d.Deadline()))
	resolver := v.resolver(netip.MustParseAddr(d.askDHCP(v, lab.Udhcpc)["serverid"]))
	var dials atomic.Int64
	dial := resolver.Dial
	resolver.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		dials.Add(1)
		return dial(ctx, network, address)
	}
	queries := &traffic{site: d.site}
	queries.repeat(func() error {
		_, err := resolver.LookupAddr(d.Context(), v.ip.String())
		return errors.Join(err, labtest.Equal(dials.Swap(0), 1))
	})
	return queries
}

// compare has the guests lease from the stock agent, from Shunt after a takeover, from servers that Shunt has built by
// itself, and from the stock agent again. It returns the answers. One more VM boots on late to show the rollback,
// and the guest busy keeps the node at work.
func (d *dhcpTwins) compare(late *network, busy *vm) map[string]lab.Lease {
	d.answers() // A first answer may say more than a renewal does.
	want := d.answers()
	dnsmasqs, proxies, leases, heartbeat := d.processes("dnsmasq"), d.processes("haproxy"), d.leases(), d.heartbeat(d.node, d.stock)
	d.Must(labtest.Equal(len(dnsmasqs), len(d.addresses)))
	// Zed's agent tags no daemon, and has the IPv6 metadata address on every network.
	current := controller.Release() != controller.Zed
	var servers map[string]string
	if current {
		servers = d.servers()
	}

	queries := d.keepResolving(busy)
	d.stop(d.node, d.stock)
	if changes := d.check(d.node, d.shunt, "--diff"); current {
		d.Must(labtest.Contains(changes, "\n0 to add, 0 to remove, 0 to alter"))
	}
	d.startShunt()
	queries.end("DNS queries during the takeover")
	d.expectAsStock("dnsmasq's processes", d.processes("dnsmasq"), dnsmasqs)
	d.expectAsStock("the leases", d.leases(), leases)
	d.expectAsStock("the answers after the takeover", d.answers(), want)
	d.expectAsStock("the heartbeat", d.heartbeat(d.node, d.shunt), heartbeat)
	if current {
		d.expectAsStock("haproxy's processes", d.processes("haproxy"), proxies)
	}

	// As a reboot does, this leaves the leases.
	d.stop(d.node, d.shunt)
	d.Shell(d.node.Namespace, `kill "$@"; ip -all netns delete; cd `+lab.StateDir+`/dhcp; rm */host */opts */addn_hosts`,
		append(d.processes("dnsmasq"), d.processes("haproxy")...)...)
	d.startShunt()
	d.expectAsStock("the answers of Shunt's own servers", d.answers(), want)
	if current {
		d.expectAsStock("the servers", d.servers(), servers)
	}

	dnsmasqs, leases = d.processes("dnsmasq"), d.leases()
	d.stop(d.node, d.shunt)
	d.expectAsStock("dnsmasq's processes without an agent", d.processes("dnsmasq"), dnsmasqs)
	d.start(d.node, d.stock)
	d.awaitSync(d.node, d.stock)
	// The stock agent restarts every dnsmasq whenever it starts. It must have known Shunt's for its own.
	d.Must(labtest.Equal(len(d.processes("dnsmasq")), len(d.addresses)))
	d.expectAsStock("the leases after the rollback", d.leases(), leases)
	v := d.bootInstance(d.node, late, "vm", nil)
	d.Must(labtest.Equal(d.askDHCP(v, lab.Udhcpc)["ip"], v.ip.String()))
	d.expectAsStock("the answers after the rollback", d.answers(), want)
	for network := range d.addresses {
		d.Must(labtest.Equal(len(d.dhcpPorts(network)), 1))
	}
	return want
}

// heartbeat returns what the server has of an agent's, but for the counts, which are as old as the last one,
// and for what tells Shunt from the stock agent.
func (s site) heartbeat(n *node, p program) fields {
	agent := s.listAgents(s.Context(), agents.ListOpts{Host: n.Name, Binary: p.binary})[0]
	told := fields{"type": agent.AgentType, "topic": agent.Topic, "zone": agent.AvailabilityZone}
	maps.Copy(told, agent.Configurations)
	delete(told, "shunt")
	for _, count := range []string{"networks", "subnets", "ports"} {
		_, told[count] = told[count]
	}
	return told
}

// The agents serve no metadata here. dnsmasq could answer from the IPv6 metadata address, and a guest then to that.
func TestDHCPAgentEqualsStock(t *testing.T) {
	d := newDHCPTwins(t, "dhcp_lease_duration = 7200\ndhcp_renewal_time = 1000\ndhcp_rebinding_time = 2000\ndnsmasq_enable_addr6_list = true\n")
	isolated := d.addNetwork(true, "10.1.0.0/24")
	d.addSubnet(isolated, "10.2.0.0/25", fields{"gateway_ip": nil, "dns_nameservers": []string{"0.0.0.0"},
		"host_routes": []fields{{"destination": "0.0.0.0/0", "nexthop": "10.2.0.9"}}})
	stateful := d.addSubnet(isolated, "fd00:1::/64", fields{"ipv6_address_mode": "dhcpv6-stateful", "dns_nameservers": []string{"fd00:1::53"}})
	routed := d.addNetwork(true, "10.3.0.0/24")
	d.request(http.MethodPut, "subnets/"+routed.subnets[0], fields{"subnet": fields{"dns_nameservers": []string{"10.3.0.53", "10.3.0.54"},
		"host_routes": []fields{{"destination": "192.0.2.0/24", "nexthop": "10.3.0.9"}}}}, nil)
	d.attachRouter(routed)
	d.addSubnet(routed, "fd00:3::/64", fields{"ipv6_address_mode": "dhcpv6-stateless"})
	d.serve(isolated)
	d.serve(routed)

	ironic := []fields{
		dhcpOption(4, "tag:!ipxe,67", "undionly.kpxe"), dhcpOption(4, "tag:ipxe,67", "http://10.1.0.5/boot.ipxe"), dhcpOption(4, "66", "10.1.0.5"),
		dhcpOption(4, "server-ip-address", "10.1.0.5"), dhcpOption(4, "ntp-server", "10.1.0.7,10.1.0.8"), dhcpOption(6, "tag:!ipxe6,59", "tftp://[fd00:1::5]/snp.efi"),
	}
	ipv4, statefulClients, statelessClients := dhcpClients()
	var bareMetal *vm
	// An IPv6 address is leased to a client, not to a MAC.
	for i, client := range statefulClients {
		dual := []fields{{"subnet_id": isolated.subnets[0]}, {"subnet_id": stateful}}
		bareMetal = d.addGuest(isolated, fields{"extra_dhcp_opts": ironic, "fixed_ips": dual, "dns_name": fmt.Sprint("metal", i)}, append(slices.Clone(ipv4), client)...)
	}
	plain := d.addGuest(isolated, at(netip.MustParseAddr("10.2.0.100")), ipv4...)
	d.addGuest(routed, fields{"extra_dhcp_opts": []fields{dhcpOption(4, "router", ""), ironic[5]}}, slices.Concat(ipv4, statelessClients)...)
	d.create("port", fields{"network_id": isolated.id, "extra_dhcp_opts": []fields{dhcpOption(4, "client-id", "ff:00:01:02")},
		"fixed_ips": []fields{{"subnet_id": isolated.subnets[0]}, {"subnet_id": stateful}, {"subnet_id": stateful}}})
	d.Await(func() error { return labtest.Contains(d.node.dhcpFile(isolated, "host"), "id:ff:00:01:02") })

	answers := d.compare(routed, plain)
	d.Must(labtest.Contains(fmt.Sprint(answers[fmt.Sprint(bareMetal.ip, " ", lab.Udhcpc)]), "undionly.kpxe", "hostname:metal", "mtu:1450", "lease:7200"))
	client := statefulClients[len(statefulClients)-1]
	leased := func(lease lab.Lease) netip.Addr {
		return labtest.Value(netip.ParseAddr(lease["ipv6"] + lease["ip6_address"]))(d)
	}
	lease := answers[fmt.Sprint(bareMetal.ip, " ", client)]
	d.Must(errors.Join(labtest.Contains(fmt.Sprint(lease), "snp.efi"), labtest.Equal(leased(lease), bareMetal.ipv6)))

	// Shunt releases an IPv6 lease too, without a restart, for the next port that gets the address.
	d.stop(d.node, d.stock)
	d.startShunt()
	dnsmasqs := d.processes("dnsmasq")
	d.request(http.MethodDelete, "ports/"+bareMetal.id, nil, nil)
	heir := d.addGuest(isolated, at(bareMetal.ipv6))
	d.Must(labtest.Equal(leased(d.askDHCP(heir, client)), bareMetal.ipv6))
	// Zed's Debian has a dnsmasq that cannot reload ports with options.
	d.Must(labtest.Equal(slices.Equal(d.processes("dnsmasq"), dnsmasqs), controller.Release() != controller.Zed))
}

func TestDHCPAgentServesMetadataAsStock(t *testing.T) {
	for _, option := range []string{"enable_isolated_metadata", "force_metadata"} {
		t.Run(option, func(t *testing.T) {
			d := newDHCPTwins(t, option+" = true\n")
			isolated, routed, withoutGuests := d.addNetwork(true, "10.1.0.0/24"), d.addNetwork(true, "10.2.0.0/24"), d.addNetwork(true, "10.3.0.0/24")
			d.attachRouter(routed)
			d.addSubnet(withoutGuests, "fd00:3::/64", fields{"ipv6_address_mode": "dhcpv6-stateful"})
			for _, network := range []*network{withoutGuests, isolated, routed} {
				d.serve(network)
			}
			d.addGuest(isolated, nil, lab.Udhcpc)
			v := d.addGuest(routed, nil, lab.Udhcpc)
			proxies, nextHop := 2, "10.2.0.1"
			if option == "force_metadata" {
				proxies, nextHop = 3, d.dhcpPorts(routed)[0].FixedIPs[0].IPAddress
			}
			d.Await(func() error { return labtest.Equal(len(d.processes("haproxy")), proxies) })
			d.Must(labtest.Contains(d.compare(isolated, v)[fmt.Sprint(v.ip, " ", lab.Udhcpc)]["staticroutes"], "169.254.169.254/32 "+nextHop+" "))
			d.Await(func() error { return labtest.Equal(len(d.processes("haproxy")), proxies) })
		})
	}
}

func TestMetadataAgentEqualsStock(t *testing.T) {
	s := newSite(t)
	n := s.addNode(true, shuntL2)
	s.addNova(n)
	network, other := s.addNetwork(false, "10.1.0.0/24"), s.addNetwork(false, "10.1.0.0/24")
	router := s.attachRouter(network)
	address := netip.MustParseAddr("10.1.0.50")
	s.createInstancePort(n, other, "namesake", at(address))
	s.createInstancePort(n, network, "vm", fields{"fixed_ips": []fields{{"ip_address": address}}, "mac_address": "fa:16:3e:00:00:50"})

	// post returns what Nova has been asked.
	post := func() string {
		conn := labtest.Value(net.Dial("unix", n.Path(metadataSocket)))(s)
		defer conn.Close()
		labtest.Value(fmt.Fprintf(conn, "POST /openstack/latest/password?a=b%%20c HTTP/1.1\r\nHost: metadata\r\nConnection: close\r\nContent-Length: 6\r\n"+
			"X-Instance-ID: namesake\r\nX-Neutron-Network-ID: %s\r\nX-Forwarded-For: %s\r\n\r\nsecret", network.id, address))(s)
		_, body, _ := strings.Cut(string(labtest.Value(io.ReadAll(conn))(s)), "\r\n\r\n")
		return body
	}
	var want []any
	for _, agent := range []program{stockMetadata, shuntMetadata, stockMetadata} {
		s.start(n, agent)
		s.awaitAlive(n, agent)
		s.Await(func() error { return isInstance(n.askAgent(s.Context(), "Network", network.id, address))("vm") })
		ask := func(kind, id, guest string) string {
			return labtest.Value(n.askAgent(s.Context(), kind, id, netip.MustParseAddr(guest)))(s)
		}
		got := []any{
			post(), ask("Router", router, "10.1.0.50"), ask("Network", other.id, "10.1.0.50"), ask("Network", network.id, "fe80::f816:3eff:fe00:50"),
			ask("Network", network.id, "::ffff:10.1.0.50"), ask("Network", network.id, "10.1.0.51"), ask("Network", other.id, "fe80::f816:3eff:fe00:50"),
			s.heartbeat(n, agent),
		}
		if want == nil {
			want = got
			s.Must(labtest.Matches(fmt.Sprint(want), `^\[vm of .* POST /openstack/latest/password\?a=b%20c 10.1.0.50 secret vm of .* namesake of .* 404 Not Found 404 Not Found `))
		}
		s.expectAsStock("the answers", got, want)
		s.stop(n, agent)
		// The next agent is to show by its own heartbeat.
		s.Must(agents.Delete(s.Context(), s.api, labtest.Value(s.agentID(n, agent))(s)).ExtractErr())
	}
}
