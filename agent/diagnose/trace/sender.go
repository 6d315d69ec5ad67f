package trace

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// findSender returns the local port that a request names, or admin.ErrNoSuchPort. An address may also be one that an
// address pair covers, unless that covers every address.
func (t *tracer) findSender(request Request) (admin.Port, error) {
	if request.Arriving {
		return admin.Port{}, admin.ErrNoSuchPort
	}
	ports := slices.DeleteFunc(slices.Clone(t.status.Ports), func(p admin.Port) bool { return t.network != "" && p.Network != t.network })
	port, err := admin.FindPort(ports, request.From)
	addr, addrErr := netip.ParseAddr(request.From)
	if !errors.Is(err, admin.ErrNoSuchPort) || addrErr != nil {
		return port, err
	}
	var (
		covering []admin.Port
		names    []string
		longest  int
	)
	for _, p := range ports {
		switch bits := t.pairFor(p, addr); {
		case bits == 0:
			t.warn("port %s may use any address; if it is the sender, name it with --from, and give --source", p.Label())
		case bits > longest:
			covering, names, longest = []admin.Port{p}, []string{p.Label()}, bits
		case bits == longest:
			covering, names = append(covering, p), append(names, p.Label())
		}
	}
	switch len(covering) {
	case 0:
		return port, err
	case 1:
		t.warn("%s is taken to be sent by port %s, whose address pair covers it; for a sender elsewhere, add --arriving", addr, names[0])
		return covering[0], nil
	}
	return port, fmt.Errorf("address pairs of %d ports cover %s; name one with --from and give --source, or add --arriving:\n  %s",
		len(covering), addr, strings.Join(names, "\n  "))
}

// pairFor returns the length of the port's longest address pair that covers addr, or -1. None does if a port on another
// node is known to have the address.
func (t *tracer) pairFor(port admin.Port, addr netip.Addr) (bits int) {
	bits = -1
	wired, found := t.wired(port.ID)
	if !found || slices.ContainsFunc(t.networkOf(wired).Remotes, func(r model.RemotePort) bool { return slices.Contains(r.IPs, addr) }) {
		return bits
	}
	for _, pair := range wired.AddressPairs {
		if pair.Prefix.Contains(addr) {
			bits = max(bits, pair.Prefix.Bits())
		}
	}
	return bits
}

func (n *node) networkOf(p admin.WiredPort) admin.WiredNetwork {
	network, _ := find(n.wiring.Networks, func(n admin.WiredNetwork) bool { return n.VLAN == p.VLAN })
	return network
}
