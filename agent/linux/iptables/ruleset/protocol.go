package ruleset

import (
	"cmp"
	"strconv"

	"shunt/agent/model"
)

// SpellProtocol returns the argument of "-p". A protocol that iptables may not know by name gets its number.
func SpellProtocol(protocol model.Protocol) string {
	switch protocol {
	case model.ICMP:
		return "icmp"
	case model.ICMPv6:
		return "ipv6-icmp"
	}
	return cmp.Or(ProtocolName(protocol), strconv.Itoa(int(protocol)))
}
