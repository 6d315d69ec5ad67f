package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// ConntrackHelper has a helper of the kernel read the connections to one port.
type ConntrackHelper struct {
	Helper   string   `yaml:"helper"`
	Protocol Protocol `yaml:"protocol"`
	Port     uint16   `yaml:"port"`
}

// NDPProxy lets the external network reach only some of the IPv6 addresses behind a router, which answers for those.
type NDPProxy struct {
	Addresses []netip.Addr `yaml:"addresses,flow"`
}

func (h ConntrackHelper) module() model.HelperModule {
	return model.HelperModule{Name: h.Helper, Protocol: model.Protocol(h.Protocol)}
}

func (f *File) routerServices(r *Router) (services model.RouterServices) {
	for _, written := range r.ConntrackHelpers {
		id := derivedID(written.Helper, fmt.Sprint(written.Protocol, written.Port))
		services.Helpers = append(services.Helpers, model.ConntrackHelper{ID: id, HelperModule: written.module(), Port: written.Port})
	}
	if services.NDPProxy = r.NDPProxy != nil; services.NDPProxy {
		for _, address := range r.NDPProxy.Addresses {
			services.Published = append(services.Published, model.PublishedAddress{Address: address})
		}
	}
	for _, l := range f.Logs {
		if l.Router == r.Name {
			services.SNATLogs = append(services.SNATLogs, l.toModel())
		}
	}
	return services
}

// placePublished returns the addresses of a distributed router that a node serves. They go where a floating IP would.
func (f *File) placePublished(r *Router, all []model.PublishedAddress, node string) (served []model.PublishedAddress) {
	for _, published := range all {
		if placement, here := f.placeFloatingIP(r, published.Address, node); here {
			served = append(served, model.PublishedAddress{Address: published.Address, Local: placement == model.PlacedLocally})
		}
	}
	return served
}

func (r *routerChecker) services() {
	for i, helper := range r.router.ConntrackHelpers {
		switch at, err := r.at.key("conntrack_helpers").index(i), helper.module().Check(); {
		case helper.Protocol != TCP && helper.Protocol != UDP:
			r.add(at.key("protocol"), "must be tcp or udp")
		case err != nil:
			r.add(at.key("helper"), "%v", err)
		case helper.Port == 0:
			r.add(at.key("port"), "must be given, above 0")
		default:
			r.claim("helper of "+string(r.at), fmt.Sprintf("port %d of IP protocol %d", helper.Port, helper.module().Protocol), at)
		}
	}
	if r.router.NDPProxy != nil {
		r.ndpProxy(r.at.key("ndp_proxy"))
	}
}

func (r *routerChecker) ndpProxy(at path) {
	gateway := r.router.Gateway
	if gateway == nil || !slices.ContainsFunc(gateway.Addresses, netip.Addr.Is6) {
		r.add(at, "needs a gateway with an IPv6 address")
		return
	}
	var subnets []netip.Prefix
	for _, port := range r.router.Interfaces {
		inside, external := r.networks[port.Network], r.networks[gateway.Network]
		if inside == nil || external == nil || inside.AddressScope != external.AddressScope {
			continue
		}
		for _, own := range port.Addresses {
			if subnet, ok := inside.Subnet(own); ok && own.Is6() {
				subnets = append(subnets, subnet)
			}
		}
	}
	for i, address := range r.router.NDPProxy.Addresses {
		at := at.key("addresses").index(i)
		if slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(address) }) {
			r.claim("published on "+gateway.Network, address.String(), at)
		} else {
			r.add(at, "%s is in none of the router's IPv6 subnets that have the gateway's address scope", address)
		}
	}
}
