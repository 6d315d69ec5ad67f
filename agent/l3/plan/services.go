package plan

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// HelperUse is a conntrack helper for one IP version.
type HelperUse struct {
	model.HelperModule
	Family model.Family
}

// HelperRule returns the rule that gives a helper the connections to a port. The module must have passed its Check.
func HelperRule(module model.HelperModule, port uint16) string {
	return fmt.Sprintf("-p %[1]s -m %[1]s --dport %d -j CT --helper %s", ruleset.ProtocolName(module.Protocol), port, module.Name)
}

// services reduces a router's services to what can be built. r is the rest of the router, vetted.
func (v *vetter) services(all model.RouterServices, r *model.Router, missing map[HelperUse]bool) (vetted model.RouterServices) {
	vetted.FirewallLogs = all.FirewallLogs
	for _, helper := range sortedBy(all.Helpers, func(h model.ConntrackHelper) string { return h.ID }) {
		if err := checkHelper(helper, missing); err != nil {
			v.plan.warn("conntrack helper %.64q is left out: %v", helper.ID, err)
			continue
		}
		helper.IPv4Only = missing[HelperUse{helper.HelperModule, model.IPv6}]
		vetted.Helpers = append(vetted.Helpers, helper)
	}
	if r.Gateway == nil {
		return vetted
	}
	if r.Gateway.SNAT && r.Gateway.SNATAddress().IsValid() {
		vetted.SNATLogs = sortedBy(all.SNATLogs, func(l model.Log) model.LogID { return l.ID })
	}
	if vetted.NDPProxy = all.NDPProxy; !all.NDPProxy {
		return vetted
	}
	byAddress := func(a, b model.PublishedAddress) int { return a.Address.Compare(b.Address) }
	for _, published := range slices.Compact(slices.SortedFunc(slices.Values(all.Published), byAddress)) {
		if err := v.checkPublished(published, r); err != nil {
			v.plan.warn("the NDP proxy for %q is left out: %v", published.Address, err)
			continue
		}
		vetted.Published = append(vetted.Published, published)
	}
	return vetted
}

func checkHelper(helper model.ConntrackHelper, missing map[HelperUse]bool) error {
	switch err := helper.Check(); {
	case err != nil:
		return err
	case helper.Port == 0:
		return errors.New("it has no port")
	case missing[HelperUse{helper.HelperModule, model.IPv4}]:
		return fmt.Errorf("the kernel has no helper %s for %s", helper.Name, ruleset.ProtocolName(helper.Protocol))
	}
	return checkID("conntrack helper", helper.ID)
}

func (v *vetter) checkPublished(published model.PublishedAddress, r *model.Router) error {
	switch address := published.Address; {
	case !IsUnicast(address) || !slices.ContainsFunc(ProxiedSubnets(r), func(p netip.Prefix) bool { return p.Contains(address) }):
		return errors.New("it is in none of the router's IPv6 subnets that have the gateway's address scope")
	case published.Local && r.AgentGateway == nil:
		return errors.New("this node has no port on the external network")
	case !r.Gateway.HasIPv6():
		return errors.New("the gateway has no IPv6 address")
	}
	return nil
}

// ProxiedSubnets returns, sorted, the subnets whose addresses a router with a gateway can publish.
func ProxiedSubnets(r *model.Router) (subnets []netip.Prefix) {
	for _, port := range slices.Concat(r.Interfaces, r.SNATPorts) {
		for _, address := range port.Addresses {
			if address.Addr().Is6() && port.ScopeIPv6 == r.Gateway.ScopeIPv6 {
				subnets = append(subnets, address.Masked())
			}
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return slices.Compact(subnets)
}

// publish has the namespace's device on the external network answer for the addresses that are published there. Which
// of them can be reached is left to an extension's rules.
func (c *compiler) publish(ns *Namespace) {
	floating, services := ns.Role == Floating, c.router.Services
	i := slices.IndexFunc(ns.Devices, func(d Device) bool { return d.Port != "" && (d.External || floating) })
	if i < 0 || !c.hasIPv6(ns.Devices[i].MTU) {
		return
	}
	device := &ns.Devices[i]
	switch proxy := device.ipv6Sysctl("proxy_ndp", "1"); {
	case services.NDPProxy:
		device.Sysctls = append(device.Sysctls, proxy)
	case !floating && c.Settings.Extensions.NDPProxy: // In a floating namespace, another router may need it.
		device.Defaults = append(device.Defaults, proxy.Path)
	}
	if ns.VRRP != nil && ns.VRRP.State != model.HAPrimary {
		return
	}
	for _, published := range services.Published {
		if published.Local != floating {
			continue
		}
		device.Published = append(device.Published, published.Address)
		if floating {
			near, _ := c.ends()
			hop := NextHop{c.router.ID.ToRouterDevice(), near.MAC.LinkLocal()}
			ns.Routes = append(ns.Routes, Route{Destination: hostPrefix(published.Address), NextHops: []NextHop{hop}})
		}
	}
}
