package plan

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"shunt/agent/model"
)

// optionLines is dnsmasq's file of options. Each begins with the tag of the subnet or port that it is for.
type optionLines struct {
	*dnsmasq
	lines []string
}

func (d *dnsmasq) options() string {
	o := &optionLines{dnsmasq: d}
	for _, subnet := range d.subnets {
		if subnet.AddressMode != model.RASLAAC {
			o.addSubnet(subnet)
		}
	}
	for i := range d.ports {
		o.addPort(&d.ports[i])
	}
	return strings.Join(o.lines, "\n")
}

// add adds an option for tags, which are separated by commas. Without values it keeps the option from being sent.
func (o *optionLines) add(tags string, family model.Family, name string, values ...string) {
	option := name
	if family == model.IPv6 {
		option = "option6:" + name
	} else if strings.Trim(name, "0123456789") != "" {
		option = "option:" + name
	}
	line := strings.Join(slices.Concat([]string{"tag:" + tags, option}, values), ",")
	if len(line) > maxLine {
		owner, _, _ := strings.Cut(tags, ",")
		o.warn("option %s of %s is left out, because it is too long", name, owner)
		return
	}
	o.lines = append(o.lines, line)
}

func (o *optionLines) addSubnet(subnet model.DHCPSubnet) {
	tag, family := subnetTag(subnet), model.FamilyOf(subnet.Prefix.Addr())
	switch servers := subnet.Nameservers; {
	case len(servers) == 1 && servers[0].IsUnspecified():
		o.add(tag, family, "dns-server")
	case len(servers) > 0:
		o.add(tag, family, "dns-server", literals(servers)...)
	default:
		// By itself, dnsmasq names only its own address.
		if servers = o.dhcpAddresses(subnet); len(servers) > 1 {
			o.add(tag, family, "dns-server", literals(servers)...)
		}
	}
	if family == model.IPv6 {
		if o.settings.Domain != "" {
			o.add(tag, family, "domain-search", o.settings.Domain)
		}
		return
	}
	gateway, routes := o.routes(subnet)
	if len(routes) > 0 {
		o.add(tag, family, "classless-static-route", routes...)
		o.add(tag, family, "249", routes...) // The same, for Windows.
	}
	if gateway.IsValid() {
		o.add(tag, family, "router", gateway.String())
	} else {
		o.add(tag, family, "router")
	}
}

func literals(addrs []netip.Addr) (texts []string) {
	for _, addr := range addrs {
		if addr.Is6() {
			texts = append(texts, "["+addr.String()+"]")
		} else {
			texts = append(texts, addr.String())
		}
	}
	return texts
}

// dhcpAddresses returns those of all agents' servers in a subnet.
func (o *optionLines) dhcpAddresses(subnet model.DHCPSubnet) (addrs []netip.Addr) {
	for _, port := range o.ports {
		for _, a := range port.Addresses {
			if port.Owner == model.OwnerDHCP && a.Subnet == subnet.ID {
				addrs = append(addrs, a.Address)
			}
		}
	}
	return addrs
}

// routes returns an IPv4 subnet's default gateway, and its static routes as destinations and next hops in turn.
func (o *optionLines) routes(subnet model.DHCPSubnet) (gateway netip.Addr, routes []string) {
	add := func(destination netip.Prefix, via netip.Addr) {
		routes = append(routes, destination.String(), via.String())
	}
	for _, other := range slices.Backward(o.subnets) {
		if other.Prefix.Addr().Is4() && other.Prefix != subnet.Prefix && other.Segment == subnet.Segment {
			add(other.Prefix, netip.IPv4Unspecified())
		}
	}
	gateway = subnet.Gateway
	for _, route := range subnet.Routes {
		if route.Destination.Bits() > 0 {
			add(route.Destination, route.NextHop)
		} else if !gateway.IsValid() {
			gateway = route.NextHop
		}
	}
	var metadata netip.Addr
	if o.proxies(subnet) {
		metadata = addressIn(o.own, subnet)
	} else if o.routed[subnet.ID] {
		metadata = gateway
	}
	if metadata.IsValid() {
		add(hostPrefix(model.MetadataIPv4), metadata)
	}
	// A client that is given static routes ignores the option "router".
	if len(routes) > 0 && gateway.IsValid() {
		add(netip.PrefixFrom(gateway, 0).Masked(), gateway)
	}
	return gateway, routes
}

// optionName is a name or a number. Before it may come conditions, as in Ironic's "tag:!ipxe,67", which only narrow
// the port's own tag.
var optionName = regexp.MustCompile(`^(tag:!?[\w.-]+,(?:(?:tag|vendor|encap|vi-encap):[\w.!: -]*,)*)?([\w-]+)$`)

func (o *optionLines) addPort(port *model.DHCPPort) {
	for _, option := range port.Options {
		hasFamily := slices.ContainsFunc(port.Addresses, func(a model.DHCPAddress) bool { return model.FamilyOf(a.Address) == option.Family })
		if isClientID(option) || !hasFamily {
			continue
		}
		// dnsmasq takes all that follows the option's name for its value, so a comma there only makes a list.
		value, _, _ := strings.Cut(option.Value, "\n")
		value = strings.TrimSuffix(value, "\r")
		name := optionName.FindStringSubmatch(option.Name)
		if name == nil || strings.ContainsFunc(value, unicode.IsControl) {
			o.warn("option %.64q of port %s is left out, because its name is none or its value has a control character", option.Name, port.ID)
			continue
		}
		o.add(strings.TrimSuffix(portTag(port)+","+name[1], ","), option.Family, name[2], value)
	}
}
