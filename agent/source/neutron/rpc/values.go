package rpc

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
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
