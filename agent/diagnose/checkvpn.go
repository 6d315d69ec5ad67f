package diagnose

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/vishvananda/netlink"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/strongswan"
	"shunt/agent/model"
)

var ipsecFeature = kernelFeature{"xfrm_user and esp4", func() error {
	return netlink.XfrmStateAdd(&netlink.XfrmState{
		Src: net.IPv4(192, 0, 2, 1), Dst: net.IPv4(192, 0, 2, 2), Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL, Spi: 256,
		Crypt: &netlink.XfrmStateAlgo{Name: "cbc(aes)", Key: make([]byte, 16)},
	})
}}

// vpn is given the routers that the source has named.
func (c *checker) vpn(ctx context.Context, routers []*model.Router) {
	const subject = "vpn"
	used := slices.ContainsFunc(routers, func(r *model.Router) bool { return len(r.VPNPaths()) > 0 })
	if !used && !c.Router.Extensions.VPN {
		return
	}
	settings := c.Router.VPN
	c.writable("[ipsec] config_base_dir", settings.ConfigDir)
	c.probe(ipsecFeature, "VPN connections", used)
	c.probe(kernelFeature{"xt_policy", func() error {
		return iptables.Restore(ctx, netns.Current, model.IPv4, "*mangle\n-A FORWARD -m policy --dir out --pol none\nCOMMIT\n")
	}}, "VPN connections", used)
	if _, err := strongswan.PIDDir(ctx); err != nil {
		c.fail(subject, "VPN connections need strongSwan's command ipsec: "+err.Error(),
			"install strongswan-starter, strongswan-charon and libstrongswan-standard-plugins, or add their folder to the agent's PATH")
	} else if _, err := os.ReadDir(settings.DefaultsDir); err != nil {
		c.fail(subject, "cannot read strongSwan's settings: "+err.Error(), "correct [strongswan] default_config_area")
	} else {
		c.pass(subject, "strongSwan is installed")
	}
	for _, r := range routers {
		for _, connection := range r.VPNConnections {
			if !connection.AdminUp && len(r.VPNPaths()) > 0 {
				c.warn(subject, fmt.Sprintf("%s: connection %s is administratively down, and Shunt drops its traffic; the stock agent keeps its tunnel",
					model.Label(r.ID, r.Name), model.Label(connection.ID, connection.Name)), "set the connection up if it is in use, or delete it")
			}
		}
	}
}
