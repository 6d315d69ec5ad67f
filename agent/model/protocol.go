package model

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// protocolNames has the name that Neutron's API gives each of IANA's numbers. It lacks "hopopt", whose number stands for
// every protocol in a rule.
var protocolNames = map[Protocol]string{
	AnyProtocol: "any", ICMP: "icmp", 2: "igmp", 4: "ipip", TCP: "tcp", 8: "egp", UDP: "udp", DCCP: "dccp",
	41: "ipv6-encap", 43: "ipv6-route", 44: "ipv6-frag", 46: "rsvp", 47: "gre", 50: "esp", 51: "ah",
	ICMPv6: "icmpv6", 59: "ipv6-nonxt", 60: "ipv6-opts", 89: "ospf", 112: "vrrp", 113: "pgm", SCTP: "sctp", UDPLite: "udplite",
}

// Name returns the protocol's name, or else its number.
func (p Protocol) Name() string { return cmp.Or(protocolNames[p], strconv.Itoa(int(p))) }

// ProtocolNamed reads a number, or a name that Neutron's API accepts.
func ProtocolNamed(text string) (Protocol, error) {
	name := strings.ToLower(text)
	name = cmp.Or(map[string]string{"": "any", "ip": "any", "ipv6-icmp": "icmpv6"}[name], name)
	for protocol, known := range protocolNames {
		if known == name {
			return protocol, nil
		}
	}
	number, err := strconv.ParseUint(name, 10, 8)
	if err != nil {
		return 0, fmt.Errorf("unknown protocol %.32q", text)
	}
	return Protocol(number), nil
}

// ParseProtocol is ProtocolNamed for one IP version. In IPv6, "icmp" means ICMPv6.
func ParseProtocol(text string, family Family) (Protocol, error) {
	if strings.EqualFold(text, "icmp") && family == IPv6 {
		return ICMPv6, nil
	}
	protocol, err := ProtocolNamed(text)
	if protocol == ICMP && family == IPv6 || protocol == ICMPv6 && family == IPv4 {
		return 0, fmt.Errorf("protocol %s does not exist in IPv%d", text, family)
	}
	return protocol, err
}
