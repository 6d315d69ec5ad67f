package router

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"shunt/agent/model"
)

// The daemons of a router.
const (
	HAProxy    model.Service = "haproxy"
	Radvd      model.Service = "radvd"
	Keepalived model.Service = "keepalived"
	Conntrackd model.Service = "conntrackd"
	// StockMonitor is the process with which the stock agent watches an HA router. It is only ever stopped.
	StockMonitor model.Service = "neutron-keepalived-state-change-monitor"
)

// StoppedDaemons returns the daemons that serve guests, each with its files, and none to run.
func StoppedDaemons(id model.RouterID, settings *model.RouterSettings) []model.Daemon {
	return []model.Daemon{haproxyFiles(id, settings), radvdFiles(id, settings)}
}

func haproxyFiles(id model.RouterID, settings *model.RouterSettings) model.Daemon {
	return model.Daemon{
		Service:    HAProxy,
		ConfigFile: filepath.Join(settings.Metadata.ConfigDir, string(id)+".conf"),
		PIDFile:    filepath.Join(settings.Daemons.PIDDir, string(id)+".pid.haproxy"),
		Marker:     "/" + string(id) + ".conf",
		NoReload:   true,
	}
}

func radvdFiles(id model.RouterID, settings *model.RouterSettings) model.Daemon {
	return model.Daemon{
		Service:    Radvd,
		ConfigFile: filepath.Join(settings.Advertisements.ConfigDir, string(id)+".radvd.conf"),
		PIDFile:    filepath.Join(settings.Daemons.PIDDir, string(id)+".pid.radvd"),
		Marker:     "/" + string(id) + ".radvd.conf",
		// Given the chance, radvd tells guests to forget the router, which may only be moving to another node.
		Abrupt: true,
	}
}

func daemons(r *model.Router, settings *model.RouterSettings, ipv6 bool) []model.Daemon {
	proxy := haproxyFiles(r.ID, settings)
	if settings.Metadata.Enabled {
		proxy.Config = haproxyConfig(r.ID, proxy.PIDFile, &settings.Metadata, ipv6)
		proxy.Args = []string{"-f", proxy.ConfigFile}
	}
	radvd := radvdFiles(r.ID, settings)
	for _, port := range r.Interfaces {
		radvd.Config += radvdInterface(&port, &settings.Advertisements)
	}
	if radvd.Config != "" {
		radvd.Args = []string{"-C", radvd.ConfigFile, "-p", radvd.PIDFile, "-m", "syslog"}
		if user := settings.Advertisements.User; user != "" {
			radvd.Args = append(radvd.Args, "-u", user)
		}
	}
	return []model.Daemon{proxy, radvd}
}

// haproxyConfig has the directives of the stock agent's proxy, so that a running one can be adopted as it is.
// The metadata agent trusts the two headers to say which tenant is asking, so a guest's own must never pass.
func haproxyConfig(id model.RouterID, pidFile string, metadata *model.MetadataSettings, ipv6 bool) string {
	bind := "0.0.0.0"
	if ipv6 {
		bind = "::"
	}
	return fmt.Sprintf(`global
    log /dev/log local0 info
    log-tag haproxy-metadata-proxy-%[1]s
    user %[2]s
    group %[3]s
    maxconn 1024
    pidfile %[4]s
    daemon

defaults
    log global
    mode http
    option httplog
    option dontlognull
    option http-server-close
    option forwardfor
    retries 3
    timeout http-request 30s
    timeout connect 30s
    timeout client 32s
    timeout server 32s
    timeout http-keep-alive 30s

listen listener
    bind %[5]s:%[6]d
    server metadata %[7]s
    http-request del-header X-Neutron-Network-ID
    http-request set-header X-Neutron-Router-ID %[1]s
`, id, metadata.User, metadata.Group, pidFile, bind, metadata.Port, metadata.Socket)
}

// radvdInterface returns the port's section of radvd.conf, or "" if it has no IPv6 subnet.
func radvdInterface(port *model.RouterPort, settings *model.AdvertisementSettings) string {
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
			if subnet.RAMode == model.RASLAAC && server.Is6() && isUnicast(server) &&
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
	fmt.Fprintf(&b, "%s    route %s {};\n};\n", prefixes.String(), hostPrefix(model.MetadataIPv6))
	return b.String()
}

var autonomousFlag = map[model.RAMode]string{model.RASLAAC: "on", model.RAStateless: "on", model.RAStateful: "off"}
