// Package radvd advertises a router, and the prefixes of its IPv6 subnets, to guests.
package radvd

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// Service is the daemon that does it.
const Service model.Service = "radvd"

// Share is a plan.Extension. Advertisements are multicast, which the fast path leaves alone.
func Share(in plan.Input) plan.Share {
	if in.Role == plan.SNAT {
		return plan.Share{Verdict: model.Accelerate()}
	}
	id, settings := string(in.Router.ID), &in.Settings.Advertisements
	radvd := model.Daemon{
		Service:    Service,
		Owner:      id,
		ConfigFile: filepath.Join(settings.ConfigDir, id+".radvd.conf"),
		PIDFile:    filepath.Join(in.Settings.Daemons.PIDDir, id+".pid.radvd"),
		Marker:     "/" + id + ".radvd.conf",
		// Given the chance, radvd tells guests to forget the router, which may only be moving to another node.
		Abrupt: true,
	}
	for _, port := range in.Router.Interfaces {
		radvd.Config += section(&port, settings)
	}
	if radvd.Config != "" {
		radvd.Args = []string{"-C", radvd.ConfigFile, "-p", radvd.PIDFile, "-m", "syslog"}
		if settings.User != "" {
			radvd.Args = append(radvd.Args, "-u", settings.User)
		}
	}
	return plan.Share{Daemons: []model.Daemon{radvd}, Verdict: model.Accelerate()}
}

// section returns the port's section of radvd.conf, or "" if it has no IPv6 subnet.
func section(port *model.RouterPort, settings *model.AdvertisementSettings) string {
	// radvd takes no more name servers than this in one option.
	const maxNameservers = 3
	modes := map[model.RAMode]bool{}
	var nameservers []string
	var prefixes strings.Builder
	for _, subnet := range port.Subnets {
		if subnet.Prefix.Addr().Is4() {
			continue
		}
		modes[subnet.RAMode] = true
		if autonomous, advertised := autonomousFlag[subnet.RAMode]; advertised {
			fmt.Fprintf(&prefixes, "    prefix %s {\n        AdvOnLink on;\n        AdvAutonomous %s;\n    };\n",
				subnet.Prefix.Masked(), autonomous)
		}
		for _, server := range subnet.Nameservers {
			// In the other modes, guests get their name servers from DHCPv6.
			if subnet.RAMode == model.RASLAAC && server.Is6() && plan.IsUnicast(server) &&
				len(nameservers) < maxNameservers && !slices.Contains(nameservers, server.String()) {
				nameservers = append(nameservers, server.String())
			}
		}
	}
	if len(modes) == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "interface %s {\n    AdvSendAdvert on;\n    MinRtrAdvInterval %.0f;\n    MaxRtrAdvInterval %.0f;\n",
		port.InterfaceDevice(), settings.MinInterval.Seconds(), settings.MaxInterval.Seconds())
	if port.MTU != 0 {
		fmt.Fprintf(&b, "    AdvLinkMTU %d;\n", port.MTU)
	}
	if modes[model.RAStateless] {
		b.WriteString("    AdvOtherConfigFlag on;\n")
	}
	if modes[model.RAStateful] {
		b.WriteString("    AdvManagedFlag on;\n")
	}
	if len(nameservers) > 0 {
		fmt.Fprintf(&b, "    RDNSS %s {};\n", strings.Join(nameservers, " "))
	}
	fmt.Fprintf(&b, "%s    route %s {};\n};\n", prefixes.String(), netip.PrefixFrom(model.MetadataIPv6, 128))
	return b.String()
}

var autonomousFlag = map[model.RAMode]string{model.RASLAAC: "on", model.RAStateless: "on", model.RAStateful: "off"}
