// Package vpn joins a router's subnets to those of other sites, through IPsec tunnels that strongSwan keeps.
package vpn

import (
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Share is a plan.Extension. Its rules do not depend on the daemon, so they also hold on an HA backup, and while the
// daemon starts or is dead.
func Share(in plan.Input) plan.Share {
	paths := in.Router.VPNPaths()
	if len(paths) == 0 {
		return plan.Share{Verdict: model.Accelerate()}
	}
	share := plan.Share{Uniform: true, Verdict: model.AccelerateExcept("what its VPN covers stays slow")}
	for _, path := range paths {
		family, out, back := model.FamilyOf(path.Local.Addr()), between(path.Local, path.Peer), between(path.Peer, path.Local)
		// These are in mangle, so that no rule of a firewall can accept the packet first.
		share.AddRule(family, "mangle", "FORWARD", "%s-m policy --dir out --pol none -j DROP", out)
		// The kernel's own check also lets pass what the peer's hosts send to a floating IP.
		share.AddRule(family, "mangle", "FORWARD", "%s-m policy --dir in --pol none -m conntrack ! --ctstate DNAT -j DROP", back)
		if family == model.IPv4 {
			share.AddRule(family, "nat", "POSTROUTING", "%s-m policy --dir out --pol ipsec -j ACCEPT", out)
		}
		share.Excluded = append(share.Excluded, policy.Match{
			Source: policy.Selector{Prefix: path.Local}, Destination: policy.Selector{Prefix: path.Peer},
		})
	}
	for _, c := range in.Router.VPNConnections {
		if c.AdminUp && c.Fault == "" {
			share.IPsec = append(share.IPsec, forStrongSwan(c))
		}
	}
	return share
}

// between leaves out a prefix that matches everything, as iptables-save does.
func between(source, destination netip.Prefix) (match string) {
	if source.Bits() > 0 {
		match = "-s " + source.String() + " "
	}
	if destination.Bits() > 0 {
		match += "-d " + destination.String() + " "
	}
	return match
}
