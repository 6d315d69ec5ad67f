package rpc

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"shunt/agent/model"
)

var uuidPattern = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

// CheckIDs lets only UUIDs in: ids end up in the names of devices, files and chains.
func CheckIDs[ID ~string](ids ...ID) error {
	for _, id := range ids {
		if !uuidPattern.MatchString(string(id)) {
			return fmt.Errorf("id %.64q is not a UUID", id)
		}
	}
	return nil
}

// ParseMAC refuses all zeros, which a rule takes for any MAC.
func ParseMAC(text string) (model.MAC, error) {
	mac, err := model.ParseMAC(text)
	if err == nil && mac == (model.MAC{}) {
		return mac, errors.New("the MAC address is all zeros")
	}
	return mac, err
}

// ParseAddr refuses an IPv6 zone, which netip lets hold any text.
func ParseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err == nil && addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("address %.64q has a zone", text)
	}
	return addr, err
}

// ParsePrefix reads a prefix or a single address, and clears the host bits.
func ParsePrefix(text string) (netip.Prefix, error) {
	if !strings.Contains(text, "/") {
		addr, err := ParseAddr(text)
		return netip.PrefixFrom(addr, addr.BitLen()), err
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err
}

// UDPLite is the one protocol with ports that the model has no name for.
const UDPLite model.Protocol = 136

// protocolNumbers has IANA's number for each name that Neutron's API accepts. It lacks "hopopt", whose number
// stands for every protocol in a rule.
var protocolNumbers = map[string]model.Protocol{
	"": model.AnyProtocol, "any": model.AnyProtocol, "ip": model.AnyProtocol,
	"icmp": model.ICMP, "igmp": 2, "ipip": 4, "tcp": model.TCP, "egp": 8, "udp": model.UDP, "dccp": model.DCCP,
	"ipv6-encap": 41, "ipv6-route": 43, "ipv6-frag": 44, "rsvp": 46, "gre": 47, "esp": 50, "ah": 51,
	"ipv6-icmp": model.ICMPv6, "icmpv6": model.ICMPv6, "ipv6-nonxt": 59, "ipv6-opts": 60,
	"ospf": 89, "vrrp": 112, "pgm": 113, "sctp": model.SCTP, "udplite": UDPLite,
}

// ParseProtocol reads a name or a number. In IPv6, "icmp" means ICMPv6.
func ParseProtocol(text string, family model.Family) (model.Protocol, error) {
	name := strings.ToLower(text)
	if name == "icmp" && family == model.IPv6 {
		return model.ICMPv6, nil
	}
	protocol, known := protocolNumbers[name]
	if !known {
		number, err := strconv.ParseUint(name, 10, 8)
		if err != nil {
			return 0, fmt.Errorf("unknown protocol %.32q", text)
		}
		protocol = model.Protocol(number)
	}
	if protocol == model.ICMP && family == model.IPv6 || protocol == model.ICMPv6 && family == model.IPv4 {
		return 0, fmt.Errorf("protocol %s does not exist in IPv%d", text, family)
	}
	return protocol, nil
}
