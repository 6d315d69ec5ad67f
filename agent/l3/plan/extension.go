package plan

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// An Extension is a feature of routers. It is called for each of a router's namespaces, except the floating one, and
// returns its share of that namespace's plan. It must be a pure function.
type Extension func(Input) Share

// Input is one namespace of a router, as an extension sees it.
type Input struct {
	// Router has only the ports and floating IPs of this namespace. Its IDs and addresses are safe to write into a rule
	// or a file.
	Router   *model.Router
	Role     Role
	Settings *model.RouterSettings
	// IPv6 says that the node has it.
	IPv6 bool
}

// Share is what an extension adds to a namespace.
type Share struct {
	// Rules come after those that mark and check address scopes, and before those of floating IPs and SNAT.
	Rules []IPTablesRule
	// Uniform says that the fast path may ignore those rules for all TCP and UDP between two addresses, once it has seen one
	// such packet pass. Unless every share with rules says so, no connection opens there through the router.
	Uniform bool
	// Filters and Excluded are the exceptions to Uniform. A connection opens only if the filters on its way allow it, and
	// one that is excluded is never accelerated.
	Filters  []policy.Filter
	Excluded []policy.Match
	// Daemons must hold each daemon that the extension could run in this namespace, whatever the router: one without a
	// Config is stopped. None runs on an HA backup.
	Daemons []model.Daemon
	// IPsec has the connections of the router's strongSwan, which runs only if there are any, and not on an HA backup.
	IPsec []model.IPsecConnection
	// Ingress and Egress police what the namespace's external device receives for an IPv4 address, and sends from one.
	Ingress, Egress map[netip.Addr]model.Policer
	// Verdict, if left zero, keeps the whole router off the fast path.
	Verdict model.Verdict
}

// IPTablesRule goes at the end of one of the agent's own chains, which is made if need be.
type IPTablesRule struct {
	Family model.Family
	// Chain lacks the prefix of Owner. "PREROUTING" is the agent's twin of the built-in chain.
	Table, Chain string
	// Text must be spelt as iptables-save spells it, or the chain is rewritten at every check.
	Text string
}

// AddRule appends a rule whose text is formatted as by fmt.Sprintf.
func (s *Share) AddRule(family model.Family, table, chain, format string, args ...any) {
	s.Rules = append(s.Rules, IPTablesRule{family, table, chain, fmt.Sprintf(format, args...)})
}

// extend completes ns with the extensions' shares and its iptables rules.
func (c *compiler) extend(ns *Namespace) {
	var rules []IPTablesRule
	external := slices.IndexFunc(ns.Devices, func(d Device) bool { return d.External })
	for _, extension := range c.Extensions {
		if ns.Role == Floating {
			break
		}
		share := extension(Input{ns.View, ns.Role, c.Settings, c.IPv6})
		rules, ns.Daemons = append(rules, share.Rules...), append(ns.Daemons, share.Daemons...)
		ns.IPsec = append(ns.IPsec, share.IPsec...)
		if external >= 0 {
			d := &ns.Devices[external]
			d.Ingress, d.Egress = merge(d.Ingress, share.Ingress), merge(d.Egress, share.Egress)
		}
		ns.Policy.Filters, ns.Policy.Excluded = append(ns.Policy.Filters, share.Filters...), append(ns.Policy.Excluded, share.Excluded...)
		c.plan.Selective = c.plan.Selective || len(share.Rules) > 0 && !share.Uniform
		c.plan.Verdict = model.Unanimous(c.plan.Verdict, share.Verdict)
	}
	if ns.VRRP != nil && ns.VRRP.State != model.HAPrimary {
		ns.IPsec = nil
		for i := range ns.Daemons {
			ns.Daemons[i].Config, ns.Daemons[i].Args = "", nil
		}
	}
	ns.Policy.Directed = c.Settings.Extensions.Firewall
	rules = append(c.passOpened(ns), rules...)
	ns.IPTables = Rulesets{model.IPv4: c.iptables(ns, model.IPv4, rules)}
	if c.IPv6 {
		ns.IPTables[model.IPv6] = c.iptables(ns, model.IPv6, rules)
	}
}

func merge(into, from map[netip.Addr]model.Policer) map[netip.Addr]model.Policer {
	if into == nil {
		return maps.Clone(from)
	}
	maps.Copy(into, from)
	return into
}

// Daemons returns all that the extensions could run for a router in a namespace with that role.
func (c Compiler) Daemons(id model.RouterID, role Role) (daemons []model.Daemon) {
	for _, extension := range c.Extensions {
		daemons = append(daemons, extension(Input{Router: &model.Router{ID: id}, Role: role, Settings: c.Settings}).Daemons...)
	}
	return daemons
}
