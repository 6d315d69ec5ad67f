package model

import (
	"fmt"
	"net/netip"
	"regexp"
)

// RouterServices is what the extensions conntrack_helper, ndp_proxy, snat_log and fwaas_v2_log add to a router.
type RouterServices struct {
	Helpers []ConntrackHelper
	// NDPProxy is enable_ndp_proxy. Of the IPv6 subnets in the gateway's address scope, the external network then reaches
	// only the addresses in Published.
	NDPProxy  bool
	Published []PublishedAddress
	// SNATLogs ask for a record of each connection that leaves under the gateway's address.
	SNATLogs []Log
	// FirewallLogs are by interface, and by the SNAT port that stands in for one.
	FirewallLogs map[PortID]InterfaceLogs
}

// ConntrackHelper has a helper of the kernel read the connections to one port, so that related ones are translated too.
type ConntrackHelper struct {
	// ID names the helper's iptables chain by its first seven characters.
	ID string
	HelperModule
	Port uint16
	// IPv4Only is set by the plan, if the kernel has the module only for IPv4.
	IPv4Only bool
}

// HelperModule is one of the kernel's conntrack helpers.
type HelperModule struct {
	Name     string
	Protocol Protocol
}

// helperName has the length that the kernel allows, and nothing that iptables would take for more than one word.
var helperName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,14}$`)

// Check says why the module cannot be named in a rule, if it cannot.
func (m HelperModule) Check() error {
	if !helperName.MatchString(m.Name) {
		return fmt.Errorf("%.40q is not 1 to 15 letters, digits, dots, dashes and underscores", m.Name)
	}
	if m.Protocol != TCP && m.Protocol != UDP {
		return fmt.Errorf("a helper needs TCP or UDP, and not IP protocol %d", m.Protocol)
	}
	return nil
}

// PublishedAddress is an IPv6 address behind a router, for which this node answers on the external network.
type PublishedAddress struct {
	Address netip.Addr
	// Local says that the node's floating namespace answers, and not the router's gateway. It is set only on a distributed
	// router, for which the source leaves out the addresses that other nodes serve.
	Local bool
}

// LogPoint is a place in a router's rules where packets are logged.
type LogPoint struct {
	Router RouterID
	// Port is the interface whose firewall has decided. It is empty for SNAT.
	Port     PortID
	Accepted bool
	// Logs is never empty.
	Logs []Log
}
