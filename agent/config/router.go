package config

import (
	"cmp"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
)

// Router returns the settings of the L3 agent. The defaults are the stock agent's.
func (c *Config) Router() (model.RouterSettings, error) {
	r := c.reader()
	mode := r.option(defaultSection, "agent_mode").choice(
		string(model.ModeLegacy), string(model.ModeDVR), string(model.ModeDVRSNAT), string(model.ModeDVRNoExternal))
	stateDir := r.option(defaultSection, "state_path").daemonPath()
	externalMark := r.option(defaultSection, "external_ingress_mark")
	settings := model.RouterSettings{
		Host:                r.host(),
		Mode:                model.AgentMode(mode),
		StateDir:            stateDir,
		OVS:                 r.ovs(),
		InterfaceDriver:     r.interfaceDriver(),
		UseVeth:             r.option(defaultSection, "ovs_use_veth").boolean(),
		InternalOnlyRouters: r.option(defaultSection, "handle_internal_only_routers").boolean(),
		Extensions:          r.routerExtensions(),
		ExternalMark:        externalMark.mark(),
		RandomFully:         r.option("agent", "use_random_fully").boolean(),
		CleanupOnShutdown:   r.option(defaultSection, "cleanup_on_shutdown").boolean(),
		SyncInterval:        min(r.option(defaultSection, "periodic_interval").seconds(0, forever), model.MaxRepairInterval),
		Metadata:            r.metadata(stateDir),
		Advertisements:      r.advertisements(),
		Daemons:             r.daemons(),
		HA:                  r.ha(),
	}
	settings.VPN = r.vpn(settings.Extensions.VPN)
	if settings.Extensions.Logs() {
		settings.NetworkLog = r.networkLog()
	}
	gateway := r.option(defaultSection, "ipv6_gateway")
	if settings.IPv6Gateway = gateway.address(); settings.IPv6Gateway.Is4() || settings.IPv6Gateway.Zone() != "" {
		gateway.reject(gateway.text, "an IPv6 address without a zone")
	}
	if settings.ExternalMark == settings.Metadata.Mark && r.err() == nil {
		externalMark.fail("must differ from metadata_access_mark, or the external network could reach the metadata proxy")
	}
	return settings, r.err()
}

func (r *reader) interfaceDriver() string {
	driver := r.option(defaultSection, "interface_driver")
	if driver.text != "openvswitch" && driver.text != "neutron.agent.linux.interface.OVSInterfaceDriver" {
		driver.reject(driver.text, "the interface driver that Shunt implements: openvswitch")
	}
	return driver.text
}

func (r *reader) routerExtensions() (on model.RouterExtensions) {
	extensions := r.option("agent", "extensions")
	on.Firewall = r.routerFirewall(extensions)
	for _, name := range extensions.entries() {
		switch name {
		case "fwaas_v2":
		case "port_forwarding":
			on.PortForwarding = true
		case "fip_qos":
			on.FloatingIPQoS = true
		case "vpnaas":
			on.VPN = true
		case "gateway_ip_qos":
			on.GatewayQoS = true
		case "snat_log":
			on.SNATLog = true
		case "fwaas_v2_log":
			on.FirewallLog = true
		case "conntrack_helper":
			on.ConntrackHelpers = true
		case "ndp_proxy":
			on.NDPProxy = true
		default:
			extensions.refuseExtension(name, l3Only)
		}
	}
	return on
}

func (r *reader) advertisements() model.AdvertisementSettings {
	// The bounds are those that radvd enforces.
	shortest := r.option(defaultSection, "min_rtr_adv_interval")
	settings := model.AdvertisementSettings{
		ConfigDir:   r.option(defaultSection, "ra_confs").daemonPath(),
		MinInterval: time.Duration(shortest.integer(3, 1350)) * time.Second,
		MaxInterval: time.Duration(r.option(defaultSection, "max_rtr_adv_interval").integer(4, 1800)) * time.Second,
	}
	if settings.MinInterval > settings.MaxInterval*3/4 {
		shortest.fail("must be at most three quarters of max_rtr_adv_interval")
	}
	if name := r.option(defaultSection, "radvd_user").account("user", os.Geteuid(), userName); name != "root" {
		settings.User = name
	}
	return settings
}

func (r *reader) daemons() model.DaemonSettings {
	return model.DaemonSettings{
		PIDDir:        r.option(defaultSection, "external_pids").daemonPath(),
		KillScripts:   r.option("agent", "kill_scripts_path").line(),
		CheckInterval: r.option("agent", "check_child_processes_interval").seconds(0, forever),
		ExitOnDeath:   r.option("agent", "check_child_processes_action").choice("respawn", "exit") == "exit",
	}
}

// mark returns a packet mark. The upper 16 bits are taken by address scopes.
func (o option) mark() uint16 {
	mark, err := strconv.ParseUint(o.text, 0, 16)
	if err != nil || mark == 0 {
		o.reject(o.text, "a mark from 0x1 to 0xffff")
	}
	return uint16(mark)
}

// daemonPath returns an absolute path that means the same in a daemon's configuration as anywhere else.
func (o option) daemonPath() string {
	path, err := filepath.Abs(o.path())
	if err != nil || strings.ContainsAny(path, " \t\r#\\'\"$,") {
		o.reject(o.text, `a path without spaces or any of # \ ' " $ and comma`)
	}
	return path
}

var validAccount = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]*$`)

// account returns the name of a user or group that is given by name or number, and is by default the agent's own.
// A name is not looked up: it may be known only to a directory service, or in the daemon's container.
func (o option) account(kind string, own int, nameOf func(id string) (string, error)) string {
	name := cmp.Or(o.text, strconv.Itoa(own))
	if _, err := strconv.Atoi(name); err == nil {
		if name, err = nameOf(name); err != nil {
			o.fail("%v; give the %s's name", err, kind)
			return ""
		}
	}
	if !validAccount.MatchString(name) {
		o.reject(name, "the name of a "+kind)
	}
	return name
}

func userName(id string) (string, error) {
	found, err := user.LookupId(id)
	if err != nil {
		return "", err
	}
	return found.Username, nil
}

func groupName(id string) (string, error) {
	found, err := user.LookupGroupId(id)
	if err != nil {
		return "", err
	}
	return found.Name, nil
}
