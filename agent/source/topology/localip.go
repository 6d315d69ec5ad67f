package topology

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// LocalIP is an address under which the other ports of a node and network reach a port.
type LocalIP struct {
	Address netip.Addr `yaml:"address"`
	// FixedIP is the port's first IPv4 address when nil.
	FixedIP *netip.Addr `yaml:"fixed_ip,omitempty"`
}

// fixedIP returns the address that l stands for, or zero.
func (p *Port) fixedIP(l LocalIP) netip.Addr {
	for _, address := range p.Addresses {
		if address.Is4() && (l.FixedIP == nil || *l.FixedIP == address) {
			return address
		}
	}
	return netip.Addr{}
}

func (p *Port) localIPs() (all []model.LocalIP) {
	for _, l := range p.LocalIPs {
		all = append(all, model.LocalIP{Address: l.Address, FixedIP: p.fixedIP(l)})
	}
	slices.SortFunc(all, model.LocalIP.Compare)
	return all
}

func (c *checker) localIPs(port *Port, at path) {
	for i, l := range port.LocalIPs {
		at := at.index(i)
		switch {
		case !c.unicast(l.Address, at.key("address")):
		case !l.Address.Is4():
			c.add(at.key("address"), "must be an IPv4 address")
		default:
			c.claim("local IP on "+port.Network+" at "+port.Node, l.Address.String(), at.key("address"))
		}
		if !port.fixedIP(l).IsValid() {
			c.add(at.key("fixed_ip"), "must be one of the port's IPv4 addresses")
		}
	}
}
