package plan

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"

	"shunt/agent/model"
)

// Service is the DHCP and DNS server.
const Service model.Service = "dnsmasq"

// dnsmasq compiles one server. It has the stock agent's arguments and files, so that one that runs can be adopted.
type dnsmasq struct {
	*compiler
	server *Server
	own    *model.DHCPPort
	// subnets are the server's own, and then the remote ones.
	subnets []model.DHCPSubnet
}

// Dnsmasq returns the daemon whose files are in a folder, without its arguments.
func Dnsmasq(folder string, settings *model.DHCPSettings) model.Daemon {
	pid, owner := filepath.Join(folder, pidFile), strings.TrimPrefix(folder, settings.ConfigDir+"/")
	return model.Daemon{Service: Service, Owner: owner, PIDFile: pid, Marker: "--pid-file=" + pid}
}

func (d *dnsmasq) compile() {
	s := d.server
	for _, subnet := range d.subnets {
		s.Subnets = append(s.Subnets, subnet.Prefix)
	}
	if d.settings.LogDir != "" {
		s.LogDir = filepath.Join(d.settings.LogDir, string(d.ID))
	}
	s.Dnsmasq = Dnsmasq(s.Path, d.settings)
	s.Dnsmasq.Args = d.arguments()
	hosts, names := d.hosts()
	s.Files = map[string]string{HostsFile: hosts, NamesFile: names, OptionsFile: d.options()}
}

type arguments []string

func (a *arguments) addIf(wanted bool, format string, values ...any) {
	if wanted {
		*a = append(*a, fmt.Sprintf(format, values...))
	}
}

func (d *dnsmasq) arguments() []string {
	args := arguments{"--no-hosts"}
	file := func(name string) string { return filepath.Join(d.server.Path, name) }
	args.addIf(len(d.settings.Forwarders) > 0 || !d.settings.LocalResolver, "--no-resolv")
	args = append(args, d.server.Dnsmasq.Marker,
		"--dhcp-hostsfile="+file(HostsFile), "--addn-hosts="+file(NamesFile), "--dhcp-optsfile="+file(OptionsFile), "--dhcp-leasefile="+file(LeasesFile),
		"--dhcp-match=set:ipxe,175", "--dhcp-userclass=set:ipxe6,iPXE", "--local-service", "--bind-dynamic")
	ranges, addresses := d.ranges()
	args = append(args, ranges...)
	args.addIf(d.MTU > 0, "--dhcp-option-force=option:mtu,%d", d.MTU)
	args = append(args, fmt.Sprint("--dhcp-lease-max=", min(addresses, int64(d.settings.MaxLeases))))
	args = append(args, ConfiguredArguments(d.settings)...)
	if d.server.LogDir != "" {
		args = append(args, "--log-queries", "--log-dhcp", "--log-facility="+filepath.Join(d.server.LogDir, "dhcp_dns_log"))
	}
	return args
}

// ConfiguredArguments returns those of dnsmasq's that hold what the operator has written.
func ConfiguredArguments(settings *model.DHCPSettings) []string {
	var args arguments
	args.addIf(settings.RenewalSeconds > 0, "--dhcp-option-force=option:T1,%ds", settings.RenewalSeconds)
	args.addIf(settings.RebindingSeconds > 0, "--dhcp-option-force=option:T2,%ds", settings.RebindingSeconds)
	args.addIf(settings.TXTRecord != "", "--txt-record=%s", settings.TXTRecord)
	args = append(args, "--conf-file="+cmp.Or(settings.ConfigFile, "/dev/null"))
	for _, forwarder := range settings.Forwarders {
		args = append(args, "--server="+forwarder)
	}
	args.addIf(settings.Domain != "", "--domain=%s", settings.Domain)
	args.addIf(settings.BroadcastReplies, "--dhcp-broadcast")
	return args
}

// ranges also returns how many addresses they have, counting no range for more than any limit on leases.
func (d *dnsmasq) ranges() (args []string, addresses int64) {
	lease := fmt.Sprint(d.settings.LeaseSeconds, "s")
	if d.settings.LeaseSeconds < 0 {
		lease = "infinite"
	}
	for _, subnet := range d.subnets {
		network, bits := subnet.Prefix.Addr(), subnet.Prefix.Bits()
		size := fmt.Sprint(bits)
		switch {
		case network.Is4():
			size = net.IP(net.CIDRMask(bits, 32)).String()
		case subnet.AddressMode == model.RASLAAC, subnet.AddressMode == model.RANone && subnet.RAMode != model.RANone, !d.facts.IPv6:
			continue
		case bits < 64:
			d.warn("subnet %s gets no DHCPv6, because dnsmasq serves none that is larger than a /64", subnet.Prefix)
			continue
		}
		args = append(args, fmt.Sprintf("--dhcp-range=set:%s,%s,static,%s,%s", subnetTag(subnet), network, size, lease))
		addresses += 1 << min(network.BitLen()-bits, 32)
	}
	return args, addresses
}

func subnetTag(subnet model.DHCPSubnet) string { return "subnet-" + subnet.ID }

func portTag(port *model.DHCPPort) string { return "port-" + string(port.ID) }

// maxLine is what dnsmasq reads of a line. It takes the rest of a longer one for a line of its own.
const maxLine = 1023

// SameArguments reports whether a dnsmasq that was started with running can be left alone.
func (s *Server) SameArguments(running []string) bool {
	// The stock agent passes an empty argument in place of one that it leaves out.
	return slices.Equal(slices.DeleteFunc(slices.Clone(running), func(arg string) bool { return arg == "" }), s.Dnsmasq.Args)
}

// SameLines reports whether two versions of a file differ at most in their order, which the stock agent leaves to chance.
func SameLines(a, b string) bool {
	lines := func(text string) []string {
		return slices.Sorted(strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' }))
	}
	return a == b || slices.Equal(lines(a), lines(b))
}
