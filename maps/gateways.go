package maps

import (
	"bytes"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// gateways are the subnets in which a network has a distributed router's interface, in OVS's order of preference.
type gateways []gateway

type gateway struct {
	model.PortSubnet
	mac model.MAC
}

func gatewaysOf(ports []Port) (all gateways) {
	for _, port := range ports {
		if port.Distributed() {
			for _, subnet := range port.Subnets {
				all = append(all, gateway{subnet, port.MAC})
			}
		}
	}
	slices.SortFunc(all, func(a, b gateway) int {
		switch {
		case a.Gateway == b.Gateway:
			return bytes.Compare(a.mac[:], b.mac[:])
		case a.Gateway:
			return -1
		default:
			return 1
		}
	})
	return all
}

// macsFor returns, for IPv4 and IPv6, the MAC from which a port gets what other nodes have routed to it. If its
// addresses of one version have different routers, only the first one's flows are accelerated.
func (all gateways) macsFor(addresses []netip.Addr) (macs [2][6]byte) {
	if len(all) > 0 {
		macs[0], macs[1] = all[0].mac, all[0].mac
	}
	for _, address := range slices.Backward(addresses) {
		i := slices.IndexFunc(all, func(g gateway) bool { return g.Prefix.Contains(address) })
		if i >= 0 && address.Is4() {
			macs[0] = all[i].mac
		} else if i >= 0 {
			macs[1] = all[i].mac
		}
	}
	return macs
}
