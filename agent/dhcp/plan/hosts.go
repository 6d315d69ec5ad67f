package plan

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"shunt/agent/model"
)

// maxAddressList keeps a host's line within maxLine.
const maxAddressList = 8

// hosts returns the file that says who gets which address, and the one with the names that DNS answers for.
func (d *dnsmasq) hosts() (hosts, names string) {
	var hostLines, nameLines strings.Builder
	d.server.Clients = map[netip.Addr]Client{}
	subnets, owners := map[string]model.DHCPSubnet{}, map[model.MAC]model.PortID{}
	for _, subnet := range d.subnets {
		subnets[subnet.ID] = subnet
	}
	for _, port := range d.ports {
		owners[port.MAC] = port.ID
	}
	for i := range d.ports {
		port := &d.ports[i]
		if !port.NeedsDHCP() {
			continue
		}
		for _, a := range port.Addresses {
			hostname, fqdn := d.names(port, a)
			// A reverse look-up gets the first of the two.
			fmt.Fprintf(&nameLines, "%s\t%s %s\n", a.Address, fqdn, hostname)
		}
		for _, fields := range d.hostEntries(port, subnets, d.clientID(port, owners)) {
			fmt.Fprintln(&hostLines, strings.Join(slices.DeleteFunc(fields, func(field string) bool { return field == "" }), ","))
		}
	}
	return hostLines.String(), nameLines.String()
}

// hostEntries returns the fields of each of a port's lines, and notes the port as its addresses' client.
func (d *dnsmasq) hostEntries(port *model.DHCPPort, subnets map[string]model.DHCPSubnet, clientID string) [][]string {
	// dnsmasq takes the last line that fits, so one without an address must come first.
	var withoutAddress, entries [][]string
	var id, set string
	if clientID != "" {
		id = "id:" + quoteClientID(clientID)
	}
	if slices.ContainsFunc(port.Options, func(o model.DHCPOption) bool { return !isClientID(o) }) {
		set = "set:" + portTag(port)
	}
	const onlyDHCPv6, addressField = "tag:dhcpv6", 4
	lists := map[string][]string{}
	for _, a := range port.Addresses {
		subnet, served := subnets[a.Subnet]
		if !served || subnet.AddressMode == model.RASLAAC {
			continue
		}
		if subnet.AddressMode == model.RAStateless {
			if set != "" {
				withoutAddress = append(withoutAddress, []string{port.MAC.String(), onlyDHCPv6, set})
			}
			continue
		}
		d.server.Clients[a.Address] = Client{port.MAC, clientID}
		tag, address := "", a.Address.String()
		if a.Address.Is6() {
			tag, address = onlyDHCPv6, "["+address+"]"
		}
		if list := lists[a.Subnet]; list != nil {
			if strings.Count(list[addressField], "[") < maxAddressList {
				list[addressField] += "," + address
			} else {
				d.warn("port %s is offered only %d of its addresses in %s", port.ID, maxAddressList, subnet.Prefix)
			}
			continue
		}
		_, fqdn := d.names(port, a)
		entry := []string{port.MAC.String(), tag, id, fqdn, address, set}
		if d.settings.AddressLists && subnet.AddressMode == model.RAStateful {
			lists[a.Subnet] = entry
		}
		entries = append(entries, entry)
	}
	return append(withoutAddress, entries...)
}

var (
	dnsName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
	// keyword is what dnsmasq would take, in a name's place, for an address, a lease time or an order.
	keyword = regexp.MustCompile(`^(?:[0-9.]+[smhdwSMHDW]?|ignore|infinite)$`)

	dashes = strings.NewReplacer(".", "-", ":", "-")
)

func (d *dnsmasq) names(port *model.DHCPPort, a model.DHCPAddress) (hostname, fqdn string) {
	const maxName = 255
	if max(len(a.Hostname), len(a.FQDN)) <= maxName && dnsName.MatchString(a.Hostname) && dnsName.MatchString(a.FQDN) && !keyword.MatchString(a.FQDN) {
		return a.Hostname, a.FQDN
	}
	if a.Hostname != "" {
		d.warn("port %s is named after its address, because %.64q is no DNS name", port.ID, a.FQDN)
	}
	hostname = "host-" + dashes.Replace(a.Address.String())
	if d.settings.Domain == "" {
		return hostname, hostname
	}
	return hostname, hostname + "." + d.settings.Domain
}

func isClientID(o model.DHCPOption) bool { return o.Name == "client-id" || o.Name == "61" }

// maxClientID is the longest that the API takes, in characters. Counted in bytes, it keeps a host's line within maxLine.
const maxClientID = 255

// clientID returns the port's client identifier, or "".
func (d *dnsmasq) clientID(port *model.DHCPPort, owners map[model.MAC]model.PortID) string {
	i := slices.IndexFunc(port.Options, isClientID)
	if i < 0 {
		return ""
	}
	id := port.Options[i].Value
	if len(quoteClientID(id)) > maxClientID || strings.ContainsFunc(id, unicode.IsControl) {
		d.warn("the client-id of port %s is left out, because it is too long or has a control character", port.ID)
		return ""
	}
	// Most clients send their MAC after a type or a DUID's header, and dnsmasq goes by the identifier before the MAC.
	if raw := clientIDBytes(id); len(raw) >= len(model.MAC{}) {
		if owner, taken := owners[model.MAC(raw[len(raw)-len(model.MAC{}):])]; taken && owner != port.ID {
			d.warn("the client-id of port %s is left out, because it would answer for port %s", port.ID, owner)
			return ""
		}
	}
	return id
}

var (
	hexClientID   = regexp.MustCompile(`^[[:xdigit:]]{1,2}(:[[:xdigit:]]{1,2})+$`)
	plainClientID = regexp.MustCompile(`^[\w.*-]*$`)
	escapes       = strings.NewReplacer(`\`, `\\`, `"`, `\"`)
)

// quoteClientID keeps a comma from beginning another field.
func quoteClientID(id string) string {
	if hexClientID.MatchString(id) || plainClientID.MatchString(id) {
		return id
	}
	return `"` + escapes.Replace(id) + `"`
}

// clientIDBytes returns what a client sends for an identifier that is written as bytes or as text.
func clientIDBytes(id string) (raw []byte) {
	if !hexClientID.MatchString(id) {
		return []byte(id)
	}
	for digits := range strings.SplitSeq(id, ":") {
		value, _ := strconv.ParseUint(digits, 16, 8) // The pattern has matched.
		raw = append(raw, byte(value))
	}
	return raw
}
