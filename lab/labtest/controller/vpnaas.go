//go:build stock || guest

package controller

func init() {
	Plugins = append(Plugins, Plugin{"vpnaas", "VPN:strongswan:neutron_vpnaas.services.vpn.service_drivers.ipsec.IPsecVPNDriver:default"})
}
