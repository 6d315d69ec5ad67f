// Package plan compiles a router into what its namespaces should hold: devices, addresses, routes, iptables rules and
// daemons. It does no I/O.
package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Plan is what the node should hold of a router.
type Plan struct {
	// Router is the part of the router that can be built: sorted, with every value checked, and without the
	// interfaces that are down. Other compilers start from it.
	Router *model.Router
	// Namespace is the router's own, which every router has.
	Namespace
	// SNAT is set where a distributed router has its gateway, and Floating where it has a way out of its own.
	// Floating is this router's share of a namespace that the node's other routers use too.
	SNAT, Floating *Namespace
	// FloatingIPs holds the status of every floating IP, those left out too, once the plan is in force.
	FloatingIPs map[model.FloatingIPID]model.FloatingIPStatus
	// Warnings name what was left out, and why.
	Warnings []string
	// Verdict says whether the fast path may serve the router once the plan is in force.
	Verdict model.Verdict
	// Selective says that an extension's rules may treat the connections between two addresses differently.
	Selective bool
}

// Namespaces returns the plan's namespaces, the router's own first.
func (p *Plan) Namespaces() []*Namespace {
	return slices.DeleteFunc([]*Namespace{&p.Namespace, p.SNAT, p.Floating}, func(ns *Namespace) bool { return ns == nil })
}

// HA returns the node's part in VRRP, whichever namespace has it, or nil.
func (p *Plan) HA() *VRRP {
	if p.SNAT != nil {
		return p.SNAT.VRRP
	}
	return p.VRRP
}

// Role says what one of a router's namespaces is for.
type Role uint8

// The roles.
const (
	// Centralized is all of a router that is not distributed.
	Centralized Role = iota
	// Distributed is a distributed router's own namespace. It routes for the node's ports, and translates their
	// floating IPs.
	Distributed
	// SNAT holds a distributed router's gateway.
	SNAT
	// Floating joins the node's distributed routers to an external network.
	Floating
)

// Rulesets holds iptables rules by IP version.
type Rulesets map[model.Family]ruleset.Ruleset

// Namespace is what one network namespace should hold.
type Namespace struct {
	Name string
	Role Role
	// View is the router that this namespace amounts to, with its own ports and floating IPs only.
	View    *model.Router
	Sysctls []model.Sysctl
	// Defaults are the paths of sysctls that only other kinds of router set. They get what a new namespace has.
	Defaults []string
	Devices  []Device
	// Routes are in an order in which they can be added.
	Routes []Route
	Rules  []Rule
	// IPTables has the chains of Owner, and its jumps to them.
	IPTables Rulesets
	// Policy is what the fast path has to respect of them.
	Policy  policy.Router
	Daemons []model.Daemon
	// IPsec has the connections of the strongSwan that runs here, if one does.
	IPsec []model.IPsecConnection
	// Logged has the points at which the rules log, by their NFLOG prefix.
	Logged map[string]model.LogPoint
	// VRRP is set if keepalived holds the namespace's addresses and routes.
	VRRP *VRRP
}

// Facts are what a plan depends on besides the router and the settings.
type Facts struct {
	IPv6 bool
	// IPTables has the rules that each namespace holds, by its name. Only the marks of address scopes are taken from it.
	IPTables map[string]Rulesets
	// MissingHelpers has those of the router's conntrack helpers that the kernel lacks.
	MissingHelpers map[HelperUse]bool

	// Link and Priorities are needed for a router with an agent gateway. Priorities has the priority of the routing
	// rule for each floating IP that is not placed centrally.
	Link       Link
	Priorities map[netip.Addr]int

	// Connected says that the HA port has its network's VLAN, Running that keepalived runs on it, and Primary that
	// keepalived has taken the router's addresses.
	Connected, Running, Primary bool
	// UnmarkedRoutes is HasUnmarkedRoutes for the keepalived that runs.
	UnmarkedRoutes bool
}

// Device is a network device of a router.
type Device struct {
	Name string
	// Port is empty for an end of a Link. Every other device is plugged into the integration bridge.
	Port model.PortID
	MAC  model.MAC
	// MTU is zero if the device keeps its own.
	MTU       int
	Addresses []netip.Prefix
	// Virtual are the addresses that keepalived gives the device on the primary.
	Virtual []netip.Prefix
	// Proxied are floating IPs that lie behind the device, and that it announces.
	Proxied []netip.Addr
	// Published are IPv6 addresses that lie behind the device, and for which it answers neighbour solicitations.
	Published  []netip.Addr
	Neighbours []model.Neighbour
	Sysctls    []model.Sysctl
	// Defaults are as in Namespace.
	Defaults []string
	// External says that the namespace's translated traffic goes through the device. Ingress and Egress then police
	// what it receives for an address and sends from one.
	External        bool
	Ingress, Egress map[netip.Addr]model.Policer
}

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}
