package admin

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
)

// ErrNoSuchPort is returned by FindPort when nothing matches.
var ErrNoSuchPort = errors.New("no such port on this node")

// FindPort returns the port that an operator means by name: its id, its device, one of its addresses, its MAC, or the
// start of its id, in that order. If several match, the error lists them.
func FindPort(ports []Port, name string) (Port, error) {
	addr, _ := netip.ParseAddr(name)
	mac, macErr := model.ParseMAC(name)
	for _, matches := range []func(Port) bool{
		func(p Port) bool { return string(p.ID) == name },
		func(p Port) bool { return name != "" && p.Device == name },
		func(p Port) bool { return slices.Contains(p.Addresses, addr) },
		func(p Port) bool { return macErr == nil && p.MAC == mac },
		func(p Port) bool { return name != "" && strings.HasPrefix(string(p.ID), name) },
	} {
		found := slices.DeleteFunc(slices.Clone(ports), func(p Port) bool { return !matches(p) })
		if len(found) == 1 {
			return found[0], nil
		}
		if len(found) > 1 {
			return Port{}, ambiguous(name, found)
		}
	}
	return Port{}, fmt.Errorf("%q: %w; give an id, the start of one, an address or a device from shunt status", name, ErrNoSuchPort)
}

func ambiguous(name string, candidates []Port) error {
	var list strings.Builder
	for _, p := range candidates {
		fmt.Fprintf(&list, "\n  %s, device %s", p.ID, p.Device)
		if p.Network != "" {
			fmt.Fprintf(&list, ", network %s", p.Network)
		}
	}
	return fmt.Errorf("%q matches %d ports; name one by its id:%s", name, len(candidates), &list)
}
