package topology

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Directory answers from the file that is in force. It may be called from any goroutine.
func (s *SwitchSource) Directory(_ context.Context, id model.NetworkID) (d model.Directory, _ error) {
	f := s.inForce.Load()
	network := f.Network(string(id))
	if network == nil {
		return d, fmt.Errorf("%s has no network %q", s.path, id)
	}
	var gateways []netip.Addr
	for _, router := range f.Routers {
		if port := router.Interface(network.Name); port != nil {
			gateways = append(gateways, port.Addresses...)
		}
		if router.Gateway == nil || router.Gateway.Network != network.Name {
			continue
		}
		for _, floating := range router.FloatingIPs {
			d.Ports = append(d.Ports, model.DirectoryPort{Port: model.Port{Owner: model.OwnerFloatingIP, IPs: []netip.Addr{floating.Address}}})
		}
	}
	told := f.dhcpSubnets()[network.Name]
	for _, prefix := range network.Subnets {
		subnet := model.DirectorySubnet{Prefix: prefix}
		if b := find(told, func(b model.DHCPBinding) bool { return b.Prefix == prefix }); b != nil {
			subnet.Gateway, subnet.Routes = b.Gateway, b.Routes
		} else if i := slices.IndexFunc(gateways, prefix.Contains); i >= 0 {
			subnet.Gateway = gateways[i]
		}
		d.Subnets = append(d.Subnets, subnet)
	}
	for _, port := range f.boundPorts() {
		if port.Network == id {
			d.Ports = append(d.Ports, model.DirectoryPort{Port: *port.Port, Host: port.node})
		}
	}
	return d, nil
}
