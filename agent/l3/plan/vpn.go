package plan

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
)

// vpn keeps a connection that cannot be built, with its Fault, so that its traffic is held back. If not even its subnets
// are known, that cannot be done, and the router is refused.
func (v *vetter) vpn(r, vetted *model.Router) error {
	if r.Distributed && !vetted.HostsSNAT {
		return nil
	}
	if r.VPNOutdated {
		v.plan.warn("changes to VPN connections are not followed, because the source cannot tell them; see the log")
	}
	for _, c := range sortedBy(r.VPNConnections, func(c model.VPNConnection) model.VPNConnectionID { return c.ID }) {
		if slices.ContainsFunc(slices.Concat(c.Local.Subnets, c.Peer.Subnets), func(p netip.Prefix) bool { return !p.IsValid() }) {
			return errors.New("one of its VPN connections has an invalid subnet")
		}
		err := c.Check()
		if err == nil && vetted.Gateway == nil {
			err = errors.New("the router has no gateway")
		}
		if err != nil {
			c.Fault = err.Error()
			v.plan.warn("VPN connection %s is left out: %v", model.Name(c.ID), err)
		}
		c.Name = ""
		vetted.VPNConnections = append(vetted.VPNConnections, c)
	}
	return nil
}

// HasVPNRules reports whether either agent has given a namespace the rules of a VPN connection.
func (f Facts) HasVPNRules() bool {
	for _, rulesets := range f.IPTables {
		for _, r := range rulesets {
			rules := slices.Concat(r["mangle"].Rules(own+"FORWARD"), r["nat"].Rules(own+"POSTROUTING"))
			if slices.ContainsFunc(rules, func(rule string) bool { return strings.Contains(rule, "-m policy ") }) {
				return true
			}
		}
	}
	return false
}

// IPsecNamespace returns the namespace in which strongSwan is to run, or nil.
func (p *Plan) IPsecNamespace() *Namespace {
	for _, ns := range p.Namespaces() {
		if len(ns.IPsec) > 0 {
			return ns
		}
	}
	return nil
}

// evadesVPN reports whether a connection was translated before a VPN covered it. No IPsec policy matches its new source,
// so it would go on in the clear.
func evadesVPN(paths []model.VPNPath, c Connection) bool {
	return c.Source.Addr() != c.NewSource.Addr() && slices.ContainsFunc(paths, func(p model.VPNPath) bool {
		return p.Local.Contains(c.Source.Addr()) && p.Peer.Contains(c.NewDestination.Addr())
	})
}
