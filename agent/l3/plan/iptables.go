package plan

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

// Owner is the owner of a router's rules.
var Owner = ruleset.Owner{Prefix: own, Shared: []string{model.FilterTopChain, model.PostroutingBottomChain}}

const snatComment = `-m comment --comment "Perform source NAT on outgoing traffic." `

// ruleCompiler makes the rules of one namespace and IP version.
type ruleCompiler struct {
	Compiler
	Role Role
	// router is the namespace's View.
	router  *model.Router
	family  model.Family
	devices []scopedDevice
	marks   *scopeMarks
	rules   ruleset.Ruleset
}

func (c *compiler) iptables(ns *Namespace, family model.Family, added []IPTablesRule) ruleset.Ruleset {
	devices := scopedDevices(ns.View, ns.Role, family)
	marks := inheritMarks(devices, c.IPTables[ns.Name][family])
	return (&ruleCompiler{c.Compiler, ns.Role, ns.View, family, devices, marks, ruleset.Ruleset{}}).compile(ns.VRRP != nil, added)
}

func (c *ruleCompiler) compile(vrrp bool, added []IPTablesRule) ruleset.Ruleset {
	family := c.family
	c.skeleton()
	if c.Role == Floating {
		if family == model.IPv4 {
			c.add("raw", "PREROUTING", "-j CT --notrack")
		}
		return c.rules
	}
	if vrrp && family == model.IPv6 {
		// A node that loses its addresses reports that to IPv6 multicast routers, from no address and with the
		// primary's MAC. Every switch would learn the router at the backup.
		c.add("filter", "OUTPUT", "-s ::/128 -j DROP")
	}
	c.scopes()
	if family == model.IPv4 {
		c.floatingScopes()
	}
	for _, rule := range added {
		if rule.Family == family {
			c.rules.Append(rule.Table, own+rule.Chain, rule.Text)
		}
	}
	if family == model.IPv4 {
		c.floatingIPs()
		c.gateway()
	}
	return c.rules
}

// chain makes one of the agent's own chains and returns its full name.
func (c *ruleCompiler) chain(table, name string) string {
	c.rules.Append(table, own+name)
	return own + name
}

// add appends a rule to one of the agent's own chains.
func (c *ruleCompiler) add(table, name, format string, args ...any) {
	c.rules.Append(table, own+name, fmt.Sprintf(format, args...))
}

// skeleton gives each built-in chain a twin of the agent's own.
func (c *ruleCompiler) skeleton() {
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
		if floatSNAT := c.chain("nat", "float-snat"); c.Role != Distributed || len(c.router.FloatingIPs) > 0 {
			c.add("nat", "snat", "-j %s", floatSNAT)
		}
		c.add("mangle", "PREROUTING", "-j %s", c.chain("mangle", "mark"))
	}
}

func (c *ruleCompiler) floatingIPs() {
	random := c.randomFully()
	if c.Accelerated {
		random = ""
	}
	for _, floating := range c.router.FloatingIPs {
		if !floating.FixedIP.IsValid() {
			continue
		}
		c.add("nat", "PREROUTING", "%s -j DNAT --to-destination %s", c.toFloatingIP(floating), floating.FixedIP)
		if c.Role != Distributed {
			c.add("nat", "OUTPUT", "%s -j DNAT --to-destination %s", c.toFloatingIP(floating), floating.FixedIP)
		}
		c.add("nat", "float-snat", "-s %s/32 -j SNAT --to-source %s%s", floating.FixedIP, floating.Address, random)
	}
}

// toFloatingIP matches the packets to translate. In a router namespace, those of guests first go out and come back.
func (c *ruleCompiler) toFloatingIP(floating model.FloatingIP) string {
	if c.Role == Distributed {
		return fmt.Sprintf("-d %s/32 -i %s", floating.Address, c.router.ID.ToFloatingDevice())
	}
	return fmt.Sprintf("-d %s/32", floating.Address)
}

// TranslatedAddresses returns the addresses that a router's rules lead to a fixed IP as a whole.
func TranslatedAddresses(r ruleset.Ruleset) []netip.Addr {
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

func (c *ruleCompiler) gateway() {
	gateway := c.router.Gateway
	if gateway == nil {
		return
	}
	const untranslatedWithin = "! -o %s -m conntrack ! --ctstate DNAT -j ACCEPT"
	if c.Role == Distributed {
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
		if c.rules["nat"][own+BeforeSNAT] != nil {
			c.add("nat", "snat", "-o %s -j %s", device, own+BeforeSNAT)
		}
		c.add("nat", "snat", "-o %s -j SNAT --to-source %s%s", device, address, c.randomFully())
	}
	c.add("nat", "POSTROUTING", untranslatedWithin, device)
	// Hairpin: the reply to a guest that called a floating IP must come back through the router.
	c.add("mangle", "mark", "-i %s -j MARK --set-xmark %#x/0xffff", device, mark)
	c.add("nat", "snat", "-m mark ! --mark %#x/0xffff -m conntrack --ctstate DNAT -j SNAT --to-source %s%s", mark, address, c.randomFully())
}

func (c *ruleCompiler) randomFully() string {
	if c.Settings.RandomFully {
		return " --random-fully"
	}
	return ""
}
