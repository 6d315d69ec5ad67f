// Package plan compiles a network into what its DHCP namespace should hold: devices, addresses, routes, iptables rules,
// dnsmasq's arguments and files, and the metadata proxy. It does no I/O.
package plan

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// Plan is what the node should hold of a network. Without Servers, that is nothing.
type Plan struct {
	Network model.NetworkID
	Sysctls []model.Sysctl
	// IPTables has the chains of Owner, and its jumps to them.
	IPTables map[model.Family]ruleset.Ruleset
	Servers  []Server
	// Routes are in an order in which they can be added.
	Routes []Route
	// Proxy has no Config if the network needs none.
	Proxy model.Daemon
	// Ready are the ports that lack nothing from this node once the plan is in force.
	Ready []model.DHCPPort
	// Warnings name what was left out, and why.
	Warnings []string
}

// Server is one dnsmasq, with its device.
type Server struct {
	Folder
	Port model.PortID
	MAC  model.MAC
	// MTU is zero if the device keeps its own.
	MTU       int
	Addresses []netip.Prefix
	// Subnets are all that it answers for.
	Subnets []netip.Prefix
	// Dnsmasq takes a restart for other Args, and a reload for other Files, which are by their names in the folder.
	Dnsmasq model.Daemon
	Files   map[string]string
	// LogDir must exist, unless it is empty.
	LogDir string
	// Clients has who may lease each address.
	Clients map[netip.Addr]Client
}

// Folder holds a server's files. It is also the record of what the server has elsewhere.
type Folder struct {
	Path string
	// Device is what InterfaceFile says, and ProxyRouter what RouterFile says.
	Device      string
	ProxyRouter model.RouterID
}

// The files in a Folder. All but the last are the stock agent's.
const (
	InterfaceFile = "interface"
	HostsFile     = "host"
	NamesFile     = "addn_hosts"
	OptionsFile   = "opts"
	LeasesFile    = "leases"
	pidFile       = "pid"
	// RouterFile exists only if the network's proxy serves a router's guests, and so has that router's files.
	RouterFile = "metadata_router"
)

// Route leads through a gateway, or else to a destination on the device's link.
type Route struct {
	Destination netip.Prefix
	Via         netip.Addr
	Device      string
}

// Facts are what a plan depends on besides the network and the settings.
type Facts struct {
	IPv6 bool
	// Folders are those that the network has.
	Folders []Folder
	// HoldsMetadataIPv6 says that the namespace has that address.
	HoldsMetadataIPv6 bool
}

// The prefixes of a server's device, as an internal port and as a veth.
const (
	InternalPrefix = "tap"
	VethPrefix     = "ns-"
)

const (
	chainPrefix = "neutron-dhcp-age-"
	// ChecksumChain is the only chain that matters. The stock agent's others are empty, and are left alone.
	ChecksumChain = chainPrefix + "POSTROUTING"
)

// Owner is the owner of the namespace's rules.
var Owner = ruleset.Owner{Prefix: chainPrefix}

var safeID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]*$`)

// CheckID reports whether id is fit to name a namespace, a file or one of dnsmasq's tags.
func CheckID[ID ~string](id ID) error {
	if len(id) > 64 || !safeID.MatchString(string(id)) {
		return fmt.Errorf("ID %.80q is not 1 to 64 letters, digits, dots, dashes and underscores", id)
	}
	return nil
}

// compiler holds what one plan is made from.
type compiler struct {
	*model.DHCPNetwork
	settings *model.DHCPSettings
	facts    Facts
	plan     *Plan
	// ports are those whose IDs are safe, and routed has the subnets whose gateway is a router's.
	ports  []model.DHCPPort
	routed map[string]bool
}

// Compile returns the plan for a network. An error means that the network must be left as it is.
func Compile(network *model.DHCPNetwork, settings *model.DHCPSettings, facts Facts) (*Plan, error) {
	c := &compiler{DHCPNetwork: network, settings: settings, facts: facts, plan: &Plan{Network: network.ID}}
	if err := c.vet(); err != nil {
		return nil, err
	}
	c.findRouters()
	unserved := map[string]bool{}
	for _, server := range network.Servers {
		port := c.port(server.Port)
		for _, subnet := range server.Subnets {
			unserved[subnet.ID] = port == nil || !addressIn(port, subnet).IsValid()
		}
		if port != nil {
			c.addServer(server, port)
		}
	}
	if len(c.plan.Servers) == 0 {
		return c.plan, nil
	}
	c.addNamespace()
	c.addProxy()
	for _, port := range c.ports {
		if port.NeedsDHCP() && !slices.ContainsFunc(port.Addresses, func(a model.DHCPAddress) bool { return unserved[a.Subnet] }) {
			c.plan.Ready = append(c.plan.Ready, port)
		}
	}
	return c.plan, nil
}

func (c *compiler) vet() error {
	errs := []error{CheckID(c.ID)}
	for _, server := range c.Servers {
		if server.Segment != "" {
			errs = append(errs, CheckID(server.Segment))
		}
	}
	for _, subnet := range c.subnets() {
		errs = append(errs, CheckID(subnet.ID))
	}
	for _, port := range c.Ports {
		if err := CheckID(port.ID); err != nil {
			c.warn("a port is left out: %v", err)
		} else {
			c.ports = append(c.ports, port)
		}
	}
	return errors.Join(errs...)
}

// subnets returns all of the network's.
func (c *compiler) subnets() (all []model.DHCPSubnet) {
	for _, server := range c.Servers {
		all = append(all, server.Subnets...)
	}
	return append(all, c.Remote...)
}

func (c *compiler) port(id model.PortID) *model.DHCPPort {
	if i := slices.IndexFunc(c.ports, func(p model.DHCPPort) bool { return p.ID == id }); i >= 0 {
		return &c.ports[i]
	}
	return nil
}

// addressIn returns the port's first address in the subnet, or the zero Addr.
func addressIn(port *model.DHCPPort, subnet model.DHCPSubnet) netip.Addr {
	for _, a := range port.Addresses {
		if a.Subnet == subnet.ID {
			return a.Address
		}
	}
	return netip.Addr{}
}

// maxWarnings keeps one tenant's many bad options from filling the status.
const maxWarnings = 20

func (c *compiler) warn(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); len(c.plan.Warnings) < maxWarnings && !slices.Contains(c.plan.Warnings, text) {
		c.plan.Warnings = append(c.plan.Warnings, text)
	}
}
