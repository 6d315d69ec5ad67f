package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

var addr, prefix = netip.MustParseAddr, netip.MustParsePrefix

// site is a network and a node, which a test changes before it compiles them.
type site struct {
	model.DHCPNetwork
	settings model.DHCPSettings
	facts    Facts
}

func subnet(id, cidr string) model.DHCPSubnet {
	s := model.DHCPSubnet{ID: id}
	s.Prefix, s.Gateway = prefix(cidr), prefix(cidr).Addr().Next()
	return s
}

// newSite has the subnet "four", the server's port "own" and a guest's port "vm".
func newSite() *site {
	s := &site{facts: Facts{IPv6: true}}
	s.ID, s.MTU, s.Servers = "net", 1450, []model.DHCPServer{{Port: "own", Subnets: []model.DHCPSubnet{subnet("four", "10.0.0.0/24")}}}
	s.settings = model.DHCPSettings{ConfigDir: "/dhcp", LeaseSeconds: 600, MaxLeases: 1000, Domain: "local"}
	s.addPort("own", model.OwnerDHCP, "10.0.0.2")
	s.addPort("vm", "compute:nova", "10.0.0.5")
	return s
}

// addPort numbers the MACs from 1.
func (s *site) addPort(id model.PortID, owner string, addresses ...string) *model.DHCPPort {
	s.Ports = append(s.Ports, model.DHCPPort{ID: id, Owner: owner, MAC: model.MAC{2, 0, 0, 0, 0, byte(len(s.Ports) + 1)}})
	s.assign(id, addresses...)
	return s.port(id)
}

func (s *site) port(id model.PortID) *model.DHCPPort {
	return &s.Ports[slices.IndexFunc(s.Ports, func(p model.DHCPPort) bool { return p.ID == id })]
}

func (s *site) assign(id model.PortID, addresses ...string) {
	subnets := (&compiler{DHCPNetwork: &s.DHCPNetwork}).subnets()
	for _, text := range addresses {
		in := subnets[slices.IndexFunc(subnets, func(s model.DHCPSubnet) bool { return s.Prefix.Contains(addr(text)) })]
		s.port(id).Addresses = append(s.port(id).Addresses, model.DHCPAddress{Address: addr(text), Subnet: in.ID})
	}
}

func (s *site) four() *model.DHCPSubnet { return &s.Servers[0].Subnets[0] }

func (s *site) addIPv6(mode model.RAMode) {
	six := subnet("six", "fd00::/64")
	six.AddressMode = mode
	s.Servers[0].Subnets = append(s.Servers[0].Subnets, six)
	s.assign("own", "fd00::2")
	s.assign("vm", "fd00::5")
}

func (s *site) option(family model.Family, name, value string) {
	s.port("vm").Options = append(s.port("vm").Options, model.DHCPOption{Family: family, Name: name, Value: value})
}

func (s *site) serveMetadata(force bool) {
	s.settings.IsolatedMetadata, s.settings.ForceMetadata = !force, force
	s.settings.Metadata = model.MetadataSettings{Enabled: true, ConfigDir: "/proxy", Socket: "/socket", User: "neutron", Group: "neutron"}
}

func (s *site) compile(t *testing.T) *Plan {
	t.Helper()
	p, err := Compile(&s.DHCPNetwork, &s.settings, s.facts)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// describe returns a plan's lines, each after a word for its place.
func describe(p *Plan) (lines []string) {
	add := func(place, text string) {
		for line := range strings.Lines(text) {
			lines = append(lines, place+" "+strings.TrimSpace(line))
		}
	}
	for _, s := range p.Servers {
		add("server", fmt.Sprint(s.Path, " ", s.Device, " ", s.Dnsmasq.Owner))
		for _, address := range s.Addresses {
			add("address", address.String())
		}
		add("arg", strings.Join(s.Dnsmasq.Args, "\n"))
		for _, name := range []string{HostsFile, NamesFile, OptionsFile} {
			add(name, s.Files[name])
		}
	}
	for _, route := range p.Routes {
		add("route", fmt.Sprint(route.Destination, " ", route.Via))
	}
	add("proxy", p.Proxy.Config)
	for _, port := range p.Ready {
		add("ready", string(port.ID))
	}
	add("warning", strings.Join(p.Warnings, "\n"))
	return lines
}

func TestAPlainNetwork(t *testing.T) {
	want := strings.Split(`server /dhcp/net tapown net
address 10.0.0.2/24
arg --no-hosts
arg --no-resolv
arg --pid-file=/dhcp/net/pid
arg --dhcp-hostsfile=/dhcp/net/host
arg --addn-hosts=/dhcp/net/addn_hosts
arg --dhcp-optsfile=/dhcp/net/opts
arg --dhcp-leasefile=/dhcp/net/leases
arg --dhcp-match=set:ipxe,175
arg --dhcp-userclass=set:ipxe6,iPXE
arg --local-service
arg --bind-dynamic
arg --dhcp-range=set:subnet-four,10.0.0.0,static,255.255.255.0,600s
arg --dhcp-option-force=option:mtu,1450
arg --dhcp-lease-max=256
arg --conf-file=/dev/null
arg --domain=local
host 02:00:00:00:00:02,host-10-0-0-5.local,10.0.0.5
addn_hosts 10.0.0.5	host-10-0-0-5.local host-10-0-0-5
opts tag:subnet-four,option:router,10.0.0.1
route 0.0.0.0/0 10.0.0.1
ready vm`, "\n")
	if diff := cmp.Diff(want, describe(newSite().compile(t))); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

// Each case has the lines that the plan must have, and after "!" the starts of those that it must not.
func TestFeatures(t *testing.T) {
	const routes = "opts tag:subnet-four,option:classless-static-route,"
	for name, c := range map[string]struct {
		change func(*site)
		want   string
	}{
		"name servers": {func(s *site) { s.four().Nameservers = []netip.Addr{addr("10.0.0.9"), addr("10.0.0.8")} }, `
			opts tag:subnet-four,option:dns-server,10.0.0.9,10.0.0.8`},
		"no name server": {func(s *site) { s.four().Nameservers = []netip.Addr{addr("0.0.0.0")} }, `
			opts tag:subnet-four,option:dns-server`},
		"several agents": {func(s *site) { s.addPort("peer", model.OwnerDHCP, "10.0.0.3") }, `
			opts tag:subnet-four,option:dns-server,10.0.0.2,10.0.0.3
			!host 02:00:00:00:00:03`},
		"host routes": {func(s *site) {
			s.four().Routes = []model.Route{{Destination: prefix("192.0.2.0/24"), NextHop: addr("10.0.0.9")}}
		},
			routes + `192.0.2.0/24,10.0.0.9,0.0.0.0/0,10.0.0.1
			opts tag:subnet-four,249,192.0.2.0/24,10.0.0.9,0.0.0.0/0,10.0.0.1`},
		"no gateway": {func(s *site) { s.four().Gateway = netip.Addr{} }, `
			opts tag:subnet-four,option:router
			!route`},
		"a gateway outside the subnet": {func(s *site) { s.four().Gateway = addr("192.0.2.1") }, `
			route 192.0.2.1/32 invalid IP
			route 0.0.0.0/0 192.0.2.1`},
		"stateful DHCPv6": {func(s *site) { s.addIPv6(model.RAStateful) }, `
			arg --dhcp-range=set:subnet-six,fd00::,static,64,600s
			arg --dhcp-lease-max=1000
			host 02:00:00:00:00:02,tag:dhcpv6,host-fd00--5.local,[fd00::5]
			opts tag:subnet-six,option6:domain-search,local
			route ::/0 fd00::1`},
		"a list of addresses": {func(s *site) { s.addIPv6(model.RAStateful); s.assign("vm", "fd00::6"); s.settings.AddressLists = true }, `
			host 02:00:00:00:00:02,tag:dhcpv6,host-fd00--5.local,[fd00::5],[fd00::6]`},
		"stateless DHCPv6": {func(s *site) { s.addIPv6(model.RAStateless); s.option(model.IPv6, "59", "tftp://a") }, `
			host 02:00:00:00:00:02,tag:dhcpv6,set:port-vm
			opts tag:port-vm,option6:59,tftp://a
			!host 02:00:00:00:00:02,tag:dhcpv6,host`},
		"SLAAC": {func(s *site) { s.addIPv6(model.RASLAAC) }, `
			address fd00::2/64
			!arg --dhcp-range=set:subnet-six
			!opts tag:subnet-six`},
		"a node without IPv6": {func(s *site) { s.addIPv6(model.RAStateful); s.facts.IPv6 = false }, `
			warning subnet fd00::/64 is not served, because the node has no IPv6
			!address fd00
			!arg --dhcp-range=set:subnet-six`},
		"Ironic's options": {func(s *site) {
			s.option(model.IPv4, "tag:!ipxe,67", "undionly.kpxe")
			s.option(model.IPv4, "tftp-server", "10.0.0.9")
			s.option(model.IPv6, "59", "for a family that the port lacks")
		}, `
			host 02:00:00:00:00:02,host-10-0-0-5.local,10.0.0.5,set:port-vm
			opts tag:port-vm,tag:!ipxe,67,undionly.kpxe
			opts tag:port-vm,option:tftp-server,10.0.0.9
			!opts tag:port-vm,option6`},
		"a client identifier": {func(s *site) { s.option(model.IPv4, "client-id", "ff:00:01") }, `
			host 02:00:00:00:00:02,id:ff:00:01,host-10-0-0-5.local,10.0.0.5`},
		"another port's client identifier": {func(s *site) {
			s.addPort("victim", "", "10.0.0.6")
			s.option(model.IPv4, "61", "01:02:00:00:00:00:03")
		}, `
			host 02:00:00:00:00:02,host-10-0-0-5.local,10.0.0.5
			warning the client-id of port vm is left out, because it would answer for port victim`},
		"a DNS name": {func(s *site) { a := &s.port("vm").Addresses[0]; a.Hostname, a.FQDN = "web", "web.example." }, `
			host 02:00:00:00:00:02,web.example.,10.0.0.5
			addn_hosts 10.0.0.5	web.example. web`},
		"the operator's options": {func(s *site) {
			s.settings.LeaseSeconds, s.settings.LocalResolver, s.settings.LogDir, s.settings.BroadcastReplies = -1, true, "/log", true
			s.settings.UseVeth, s.settings.TXTRecord, s.settings.ConfigFile = true, "a,b", "/own.conf"
		}, `
			server /dhcp/net ns-own net
			arg --dhcp-range=set:subnet-four,10.0.0.0,static,255.255.255.0,infinite
			arg --log-facility=/log/net/dhcp_dns_log
			arg --dhcp-broadcast
			arg --txt-record=a,b
			arg --conf-file=/own.conf
			!arg --no-resolv`},
		"forwarders": {func(s *site) { s.settings.LocalResolver, s.settings.Forwarders = true, []string{"192.0.2.53"} }, `
			arg --no-resolv
			arg --server=192.0.2.53`},
		"segments": {func(s *site) {
			s.Servers[0].Segment, s.four().Segment, s.Remote = "171", "near", []model.DHCPSubnet{subnet("far", "10.9.0.0/24")}
			s.addPort("relayed", "", "10.9.0.5")
		}, `
			server /dhcp/171/net tapown 171/net
			arg --dhcp-range=set:subnet-far,10.9.0.0,static,255.255.255.0,600s
			ready relayed
			!` + routes},
		"a server stays in its folder": {func(s *site) {
			s.Servers[0].Segment, s.facts.Folders = "171", []Folder{{Path: "/dhcp/net", Device: "tapown"}}
		}, `
			server /dhcp/net tapown net`},
		"a subnet in which the server has no address": {func(s *site) {
			s.Servers[0].Subnets = append(s.Servers[0].Subnets, subnet("full", "10.1.0.0/24"))
			s.addPort("unheard", "", "10.1.0.5")
		}, `
			ready vm
			!ready unheard`},
		"no port": {func(s *site) { s.Servers[0].Port = "" }, "!server\n!ready"},
		"isolated metadata": {func(s *site) { s.serveMetadata(false) }, routes + `169.254.169.254/32,10.0.0.2,0.0.0.0/0,10.0.0.1
			address 169.254.169.254/32
			proxy bind 169.254.169.254:80
			proxy http-request set-header X-Neutron-Network-ID net
			proxy http-request del-header X-Neutron-Router-ID`},
		"a router's metadata": {func(s *site) { s.serveMetadata(false); s.addPort("gw", model.OwnerRouterInterface, "10.0.0.1") },
			routes + "169.254.169.254/32,10.0.0.1,0.0.0.0/0,10.0.0.1\n!proxy"},
		"forced metadata": {func(s *site) { s.serveMetadata(true); s.addPort("gw", model.OwnerRouterInterface, "10.0.0.1") },
			routes + "169.254.169.254/32,10.0.0.2,0.0.0.0/0,10.0.0.1\nproxy bind 169.254.169.254:80"},
		"metadata over IPv6": {func(s *site) { s.serveMetadata(false); s.addIPv6(model.RASLAAC) }, `
			address fe80::a9fe:a9fe/128
			proxy bind [fe80::a9fe:a9fe]:80 interface tapown`},
		"an older server has the IPv6 metadata address": {func(s *site) {
			s.serveMetadata(false)
			s.addIPv6(model.RASLAAC)
			s.addPort("peer", model.OwnerDHCP, "fd00::3")
			s.port("own").Created = time.Unix(1, 0)
		}, "!address fe80\n!proxy bind [\nproxy bind 169.254.169.254:80"},
		"a metadata network": {func(s *site) { s.makeMetadataNetwork("router") }, `
			proxy http-request set-header X-Neutron-Router-ID router
			proxy http-request del-header X-Neutron-Network-ID`},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite()
			c.change(s)
			got := describe(s.compile(t))
			for line := range strings.Lines(strings.TrimSpace(c.want)) {
				line, absent := strings.CutPrefix(strings.TrimSpace(line), "!")
				if absent && slices.ContainsFunc(got, func(l string) bool { return strings.HasPrefix(l, line) }) {
					t.Errorf("a line begins with %q", line)
				} else if !absent && !slices.Contains(got, line) {
					t.Errorf("%q is missing", line)
				}
			}
			if t.Failed() {
				t.Log(strings.Join(got, "\n"))
			}
		})
	}
}

func (s *site) makeMetadataNetwork(router string) {
	s.serveMetadata(false)
	s.settings.MetadataNetwork = true
	s.Servers[0].Subnets = append(s.Servers[0].Subnets, subnet("link", "169.254.0.0/24"))
	s.addPort("gw", model.OwnerRouterInterface, "169.254.0.1").Device = router
}

func TestAnIDThatCouldLeaveItsFolderIsRefused(t *testing.T) {
	for _, change := range []func(*site){
		func(s *site) { s.ID = "../net" }, func(s *site) { s.Servers[0].Segment = ".." }, func(s *site) { s.four().ID = "four,set:x" },
	} {
		s := newSite()
		change(s)
		if _, err := Compile(&s.DHCPNetwork, &s.settings, s.facts); err == nil {
			t.Errorf("%+v is accepted", s.DHCPNetwork)
		}
	}
}

func TestAProxyIsAdoptedHoweverItsIPv6AddressIsWritten(t *testing.T) {
	s := newSite()
	s.serveMetadata(false)
	s.addIPv6(model.RASLAAC)
	proxy := s.compile(t).Proxy
	for bind, want := range map[string]bool{"fe80::a9fe:a9fe:80": true, "[fe80::a9fe:a9fe]:81": false} {
		if got := proxy.Matches(strings.Replace(proxy.Config, "[fe80::a9fe:a9fe]:80", bind, 1)); got != want {
			t.Errorf("with %s, it is adopted: %v", bind, got)
		}
	}
}
