// Package iptables compiles routers and the hybrid firewall into iptables rules.
package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// own is the prefix of the chains that belong to the L3 agent, stock or Shunt.
const own = "neutron-l3-agent-"

// L3Agent is the owner of a router's rules.
var L3Agent = ruleset.Owner{Prefix: own, Shared: []string{model.FilterTopChain, model.PostroutingBottomChain}}

const snatComment = `-m comment --comment "Perform source NAT on outgoing traffic." `

// Options are what shapes a router's rules besides the router.
type Options struct {
	Settings *model.RouterSettings
	// Part says which of the router's namespaces the rules are for.
	Part model.RouterPart
	// Elected says that keepalived holds the addresses of the namespace.
	Elected bool
	// KeepFloatingPorts has floating IPs keep a connection's source port, so that the fast path can predict it.
	KeepFloatingPorts bool
}

type compiler struct {
	Options
	router  *model.Router
	family  model.Family
	devices []scopedDevice
	marks   *scopeMarks
	rules   ruleset.Ruleset
}

// Compile returns the rules of one IP version for r, which must be the View of a router.Namespace: its values are
// written unchecked. have is what the namespace holds now. Only the numbering of address scopes is taken from it.
func Compile(r *model.Router, family model.Family, options Options, have ruleset.Ruleset) ruleset.Ruleset {
	devices := scopedDevices(r, options.Part, family)
	c := compiler{options, r, family, devices, inheritMarks(devices, have), ruleset.Ruleset{}}
	c.skeleton()
	if c.Part == model.PartFloating {
		if family == model.IPv4 {
			c.add("raw", "PREROUTING", "-j CT --notrack")
		}
		return c.rules
	}
	if c.Elected && family == model.IPv6 {
		// A node that loses its addresses reports that to IPv6 multicast routers, from no address and with the
		// primary's MAC. Every switch would learn the router at the backup.
		c.add("filter", "OUTPUT", "-s ::/128 -j DROP")
	}
	c.scopes()
	if family == model.IPv4 {
		c.floatingScopes()
	}
	if c.Part != model.PartCentral {
		c.metadata()
	}
	if family == model.IPv4 {
		c.portForwardings()
		c.floatingIPs()
		c.gateway()
	}
	return c.rules
}

// chain makes one of the agent's own chains and returns its full name.
func (c *compiler) chain(table, name string) string {
	c.rules.Append(table, own+name)
	return own + name
}

// add appends a rule to one of the agent's own chains.
func (c *compiler) add(table, name, format string, args ...any) {
	c.rules.Append(table, own+name, fmt.Sprintf(format, args...))
}

// skeleton gives each built-in chain a twin of the agent's own.
func (c *compiler) skeleton() {
	c.rules.Append("filter", "FORWARD", "-j "+model.FilterTopChain)
	c.rules.Append("filter", "OUTPUT", "-j "+model.FilterTopChain)
	c.rules.Append("filter", model.FilterTopChain, "-j "+c.chain("filter", "local"))
	builtIn := map[string][]string{
		"raw":    {"PREROUTING", "OUTPUT"},
		"mangle": {"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"},
		"filter": {"INPUT", "FORWARD", "OUTPUT"},
		"nat":    {"PREROUTING"},
	}
	if c.family == model.IPv4 {
		builtIn["nat"] = append(builtIn["nat"], "OUTPUT", "POSTROUTING")
	}
	for table, chains := range builtIn {
		for _, chain := range chains {
			c.rules.Append(table, chain, "-j "+c.chain(table, chain))
		}
	}
	if c.family == model.IPv4 {
		c.rules.Append("nat", "POSTROUTING", "-j "+model.PostroutingBottomChain)
		c.rules.Append("nat", model.PostroutingBottomChain, snatComment+"-j "+c.chain("nat", "snat"))
		if floatSNAT := c.chain("nat", "float-snat"); c.Part != model.PartLocal || len(c.router.FloatingIPs) > 0 {
			c.add("nat", "snat", "-j %s", floatSNAT)
		}
		c.add("mangle", "PREROUTING", "-j %s", c.chain("mangle", "mark"))
	}
}

// metadata leads guests' requests to the proxy, and keeps everyone else off its port.
func (c *compiler) metadata() {
	address, settings := model.MetadataIPv4, c.Settings.Metadata
	if c.family == model.IPv6 {
		address = model.MetadataIPv6
	}
	request := fmt.Sprintf("-d %s -i %s+ -p tcp -m tcp --dport 80", netip.PrefixFrom(address, address.BitLen()), model.InterfacePrefix)
	c.add("mangle", "PREROUTING", "%s -j MARK --set-xmark %#x/0xffff", request, settings.Mark)
	if settings.Enabled {
		c.add("nat", "PREROUTING", "%s -j REDIRECT --to-ports %d", request, settings.Port)
		c.add("filter", "INPUT", "-m mark --mark %#x/0xffff -j ACCEPT", settings.Mark)
		c.add("filter", "INPUT", "-p tcp -m tcp --dport %d -j DROP", settings.Port)
	}
}

func (c *compiler) floatingIPs() {
	random := c.randomFully()
	if c.KeepFloatingPorts {
		random = ""
	}
	for _, floating := range c.router.FloatingIPs {
		if !floating.FixedIP.IsValid() {
			continue
		}
		c.add("nat", "PREROUTING", "%s -j DNAT --to-destination %s", c.toFloatingIP(floating), floating.FixedIP)
		if c.Part != model.PartLocal {
			c.add("nat", "OUTPUT", "%s -j DNAT --to-destination %s", c.toFloatingIP(floating), floating.FixedIP)
		}
		c.add("nat", "float-snat", "-s %s/32 -j SNAT --to-source %s%s", floating.FixedIP, floating.Address, random)
	}
}

// toFloatingIP matches the packets to translate. In a local part, those of guests first go out and come back.
func (c *compiler) toFloatingIP(floating model.FloatingIP) string {
	if c.Part == model.PartLocal {
		return fmt.Sprintf("-d %s/32 -i %s", floating.Address, c.router.ID.ToFloatingDevice())
	}
	return fmt.Sprintf("-d %s/32", floating.Address)
}

// FloatingIPs returns the addresses that a router's rules lead to a fixed IP as a whole.
func FloatingIPs(r ruleset.Ruleset) []netip.Addr {
	var addresses []netip.Addr
	for _, rule := range r["nat"].Rules(own + "PREROUTING") {
		if words := strings.Fields(rule); slices.Contains(words, "DNAT") && words[0] == "-d" {
			if prefix, err := netip.ParsePrefix(words[1]); err == nil {
				addresses = append(addresses, prefix.Addr())
			}
		}
	}
	return addresses
}

func (c *compiler) portForwardings() {
	var chains []string
	for _, floating := range c.router.FloatingIPs {
		for _, forwarding := range floating.Forwardings {
			external, internal := forwarding.ExternalPorts, forwarding.InternalPorts
			target := ruleset.FormatPorts(internal, "-")
			if external.Min != external.Max && internal.Min != internal.Max {
				// The base makes the kernel shift each port instead of picking any.
				target += fmt.Sprintf("/%d", external.Min)
			}
			chain := fmt.Sprintf("pf-%.8s", forwarding.ID)
			c.add("nat", chain, "-d %s/32 -p %[2]s -m %[2]s --dport %s -j DNAT --to-destination %s:%s",
				floating.Address, ruleset.ProtocolName(forwarding.Protocol), ruleset.FormatPorts(external, ":"), forwarding.InternalIP, target)
			chains = append(chains, chain)
		}
	}
	if len(chains) > 0 {
		c.add("nat", "PREROUTING", "-j %sfip-pf", own)
	}
	slices.Sort(chains)
	for _, chain := range slices.Compact(chains) {
		c.add("nat", "fip-pf", "-j %s%s", own, chain)
	}
}

func (c *compiler) gateway() {
	gateway := c.router.Gateway
	if gateway == nil {
		return
	}
	const untranslatedWithin = "! -o %s -m conntrack ! --ctstate DNAT -j ACCEPT"
	if c.Part == model.PartLocal {
		if len(c.router.FloatingIPs) > 0 {
			c.add("nat", "POSTROUTING", untranslatedWithin, c.router.ID.ToFloatingDevice())
		}
		return
	}
	device, address, mark := gateway.Device(), gateway.SNATAddress(), c.Settings.ExternalMark
	if gateway.SNAT {
		c.add("mangle", "POSTROUTING", "-o %s %s", device, saveScope)
		if gateway.ScopeIPv4 != "" {
			// Within the external network's own scope, addresses are routable as they are.
			c.add("nat", "snat", "-o %s -m connmark --mark %s -j ACCEPT", device, c.marks.of(gateway.ScopeIPv4))
		}
	}
	if !address.IsValid() {
		return
	}
	if gateway.SNAT {
		c.add("nat", "snat", "-o %s -j SNAT --to-source %s%s", device, address, c.randomFully())
	}
	c.add("nat", "POSTROUTING", untranslatedWithin, device)
	// Hairpin: the reply to a guest that called a floating IP must come back through the router.
	c.add("mangle", "mark", "-i %s -j MARK --set-xmark %#x/0xffff", device, mark)
	c.add("nat", "snat", "-m mark ! --mark %#x/0xffff -m conntrack --ctstate DNAT -j SNAT --to-source %s%s", mark, address, c.randomFully())
}

func (c *compiler) randomFully() string {
	if c.Settings.RandomFully {
		return " --random-fully"
	}
	return ""
}
