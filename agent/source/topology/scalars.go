package topology

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"shunt/agent/model"
)

// Prefix is written as a CIDR, or as one address.
type Prefix struct{ netip.Prefix }

// IsZero makes the YAML encoder leave out a prefix that is not set.
func (p Prefix) IsZero() bool { return !p.IsValid() }

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Prefix) UnmarshalText(text []byte) (err error) {
	if strings.Contains(string(text), "/") {
		p.Prefix, err = parsePrefix(string(text))
		return err
	}
	addr, err := parseAddr(string(text))
	p.Prefix = netip.PrefixFrom(addr, addr.BitLen())
	return err
}

func parseAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" || addr.Is4In6() {
		return netip.Addr{}, fmt.Errorf("%q is not an address such as 10.0.0.5 or fd00::5", text)
	}
	return addr, nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return netip.Prefix{}, fmt.Errorf("%q is not a prefix such as 10.0.0.0/24 or fd00::/64", text)
	}
	// Whether the host or its network was meant decides who gets in, so this is not guessed.
	if prefix != prefix.Masked() {
		return netip.Prefix{}, fmt.Errorf("%s has host bits set; write %s for the network, or %s/%d for the one address",
			prefix, prefix.Masked(), prefix.Addr(), prefix.Addr().BitLen())
	}
	return prefix, nil
}

// Family is an IP version, written as ipv4 or ipv6.
type Family string

// The IP versions.
const (
	IPv4 Family = "ipv4"
	IPv6 Family = "ipv6"
)

// UnmarshalText implements encoding.TextUnmarshaler. It also takes Neutron's spelling, "IPv4".
func (f *Family) UnmarshalText(text []byte) error {
	*f = Family(strings.ToLower(string(text)))
	if *f != IPv4 && *f != IPv6 {
		return fmt.Errorf("%q is neither ipv4 nor ipv6", text)
	}
	return nil
}

// Protocol is an IP protocol, written as a name or a number.
type Protocol model.Protocol

// The protocols that have names. In an IPv6 rule ICMP stands for ICMPv6.
const (
	AnyProtocol = Protocol(model.AnyProtocol)
	ICMP        = Protocol(model.ICMP)
	TCP         = Protocol(model.TCP)
	UDP         = Protocol(model.UDP)
	ICMPv6      = Protocol(model.ICMPv6)
	SCTP        = Protocol(model.SCTP)
)

var protocolNames = map[Protocol]string{
	AnyProtocol: "any", ICMP: "icmp", TCP: "tcp", UDP: "udp", ICMPv6: "icmpv6", SCTP: "sctp",
}

// MarshalText implements encoding.TextMarshaler.
func (p Protocol) MarshalText() ([]byte, error) {
	if name, ok := protocolNames[p]; ok {
		return []byte(name), nil
	}
	return []byte(strconv.Itoa(int(p))), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Protocol) UnmarshalText(text []byte) error {
	for protocol, name := range protocolNames {
		if strings.EqualFold(name, string(text)) {
			*p = protocol
			return nil
		}
	}
	number, err := strconv.ParseUint(string(text), 10, 8)
	if err != nil {
		return fmt.Errorf("%q is not tcp, udp, sctp, icmp, icmpv6, any or a number up to 255", text)
	}
	*p = Protocol(number)
	return nil
}

// PortRange is written as "80" or "8000-8099". The zero value stands for every port.
type PortRange model.PortRange

// MarshalText implements encoding.TextMarshaler.
func (r PortRange) MarshalText() ([]byte, error) {
	if r.Min == r.Max {
		return fmt.Appendf(nil, "%d", r.Min), nil
	}
	return fmt.Appendf(nil, "%d-%d", r.Min, r.Max), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *PortRange) UnmarshalText(text []byte) error {
	first, last, isRange := strings.Cut(string(text), "-")
	if !isRange {
		last = first
	}
	low, lowErr := strconv.ParseUint(strings.TrimSpace(first), 10, 16)
	high, highErr := strconv.ParseUint(strings.TrimSpace(last), 10, 16)
	if lowErr != nil || highErr != nil || low == 0 || low > high {
		return fmt.Errorf("%q is not a port or a rising range of ports from 1 to 65535, such as 80 or 8000-8099", text)
	}
	*r = PortRange{uint16(low), uint16(high)}
	return nil
}
