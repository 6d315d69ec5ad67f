package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
)

const defaultVRRPPriority = 50

// HealthCheckFiles matches the names of health checks, which hold the virtual router ID.
const HealthCheckFiles = "ha_check_script_*.sh"

// partingAdvert has the loser of two primaries advertise once more, upon which the winner announces its addresses.
// Otherwise the switches on the loser's side of a healed partition go on sending it the router's traffic. The stock
// agent does without, and it is not worth a reload.
const partingAdvert = "higher_prio_send_advert"

// staticProtocol marks a route as the agent marks its own.
const staticProtocol = " protocol static"

// HasUnmarkedRoutes reports whether a configuration of keepalived has routes that name no protocol, as Neutron 21.0.0
// writes them. A reload that changed their protocol would add each a second time.
func HasUnmarkedRoutes(config string) bool {
	_, routes, found := strings.Cut(config, "virtual_routes")
	return found && !strings.Contains(routes, staticProtocol)
}

// keepalived configures the daemon with the stock agent's directives, so that a running one is adopted as it is.
func (c *compiler) keepalived(v *VRRP, ns *Namespace) {
	vrrp, settings := c.router.VRRP, &c.Settings.HA
	var b strings.Builder
	block := func(name string, lines ...string) {
		if len(lines) > 0 {
			fmt.Fprintf(&b, "    %s {\n        %s\n    }\n", name, strings.Join(lines, "\n        "))
		}
	}
	// The two names go into mails that are never sent.
	b.WriteString("global_defs {\n    notification_email_from neutron@openstack.local\n    router_id neutron\n}\n")
	check := fmt.Sprint("ha_health_check_", vrrp.ID)
	if interval := settings.HealthCheckInterval; interval > 0 {
		v.HealthCheckFile = filepath.Join(v.Dir, strings.Replace(HealthCheckFiles, "*", fmt.Sprint(vrrp.ID), 1))
		v.HealthCheck = c.healthCheck(v.Address)
		fmt.Fprintf(&b, "vrrp_script %s {\n    script \"%s\"\n    interval %.0f\n    fall 2\n    rise 2\n}\n", check, v.HealthCheckFile, interval.Seconds())
	}
	fmt.Fprintf(&b, `vrrp_instance VR_%[1]d {
    state BACKUP
    interface %[2]s
    virtual_router_id %[1]d
    priority %[3]d
    garp_master_delay 60
    nopreempt
    advert_int %.0[4]f
    %[5]s
`, vrrp.ID, vrrp.Device(), cmp.Or(vrrp.Priority, defaultVRRPPriority), settings.AdvertInterval.Seconds(), partingAdvert)
	if settings.AuthPassword != "" {
		block("authentication", "auth_type "+settings.AuthType, "auth_pass "+settings.AuthPassword)
	}
	block("track_interface", vrrp.Device())
	// The nodes must advertise the same addresses, and hear of a change at different times. So one stands for all.
	block("virtual_ipaddress", fmt.Sprintf("%s dev %s", VirtualAddress(vrrp), vrrp.Device()))
	block("virtual_ipaddress_excluded", c.virtualAddresses(ns.Devices)...)
	block("virtual_routes", c.virtualRoutes(ns.Routes)...)
	if v.HealthCheck != "" && len(c.nextHops()) > 0 {
		block("track_script", check)
	}
	b.WriteString("}\n")
	// The stock agent has another order of lines, and for routes no fixed one.
	v.Keepalived.Config, v.Keepalived.AnyOrder, v.Keepalived.Optional = b.String(), true, []string{partingAdvert}
	v.Keepalived.Secret = settings.AuthPassword != ""
	v.Keepalived.Args = []string{"-P", "-f", v.Keepalived.ConfigFile, "-p", v.Keepalived.PIDFile, "-r", v.Child.PIDFile}
}

// noTrack keeps the loss of a device from ending the node's turn: it is lost on every node when its port is removed.
func (c *compiler) noTrack() string {
	if c.Settings.HA.NoTrack {
		return " no_track"
	}
	return ""
}

// virtualAddresses puts the link-local ones first. keepalived removes them in this order, and what a device says about
// losing the others then has no source address, by which iptables knows to drop it.
func (c *compiler) virtualAddresses(devices []Device) []string {
	var linkLocal, others []string
	for _, device := range devices {
		for _, address := range device.Virtual {
			line := fmt.Sprintf("%s dev %s", address, device.Name)
			if address.Addr().Is6() && address.Addr().IsLinkLocalUnicast() {
				linkLocal = append(linkLocal, line+" scope link"+c.noTrack())
			} else {
				others = append(others, line+c.noTrack())
			}
		}
	}
	return append(linkLocal, others...)
}

func (c *compiler) virtualRoutes(routes []Route) []string {
	var lines []string
	options := c.noTrack()
	if !c.UnmarkedRoutes {
		options += staticProtocol
	}
	for _, route := range routes {
		line, hop := route.Destination.String(), route.NextHops[0]
		switch {
		case len(route.NextHops) > 1:
			line += options
			for _, hop := range route.NextHops {
				line += fmt.Sprintf(" nexthop via %s dev %s", hop.Via, hop.Device)
			}
		case !hop.Via.IsValid():
			if route.Destination.IsSingleIP() {
				line = route.Destination.Addr().String()
			}
			line += fmt.Sprintf(" dev %s scope link%s", hop.Device, options)
		case route.Destination.Bits() == 0 && slices.Contains(c.nextHops(), hop.Via):
			line += fmt.Sprintf(" via %s dev %s%s", hop.Via, hop.Device, options)
		default:
			line += fmt.Sprintf(" via %s%s", hop.Via, options)
		}
		lines = append(lines, line)
	}
	return lines
}

// nextHops returns the gateway's.
func (c *compiler) nextHops() []netip.Addr {
	if c.router.Gateway == nil {
		return nil
	}
	return c.upstream(c.router.Gateway)
}

// healthCheck returns a script that fails on a primary which does not reach a next hop.
func (c *compiler) healthCheck(primary netip.Addr) string {
	script := fmt.Sprintf("#!/bin/sh\n[ -n \"$(ip -o address show to %s)\" ] || exit 0\n", primary)
	for _, hop := range c.nextHops() {
		if hop.Is6() && hop.IsLinkLocalUnicast() {
			hop = hop.WithZone(c.router.Gateway.Device())
		}
		script += fmt.Sprintf("ping -c 1 -w 1 %s >/dev/null || exit 1\n", hop)
	}
	return script
}
