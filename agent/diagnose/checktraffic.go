package diagnose

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs"
	neutronl2 "shunt/agent/source/neutron/l2"
)

// A portFirewall is what filters a port at present.
type portFirewall struct {
	// bridged says that the port is plugged through a Linux bridge, for iptables.
	bridged bool
	// flows says that OVS filters the port, and tracked that it uses conntrack for that.
	flows, tracked bool
}

// Shunt's firewall and the stock one both see a filtered port's packets first in table 71, with its number in reg5.
var firewallFlow = regexp.MustCompile(`\btable=71,.*\breg5=0x([0-9a-f]+)\b.*`)

func readFirewalls(dump string) map[model.OFPort]portFirewall {
	firewalls := map[model.OFPort]portFirewall{}
	for _, flow := range firewallFlow.FindAllStringSubmatch(dump, -1) {
		if number, err := strconv.ParseUint(flow[1], 16, 16); err == nil {
			port := model.OFPort(number)
			firewalls[port] = portFirewall{flows: true, tracked: firewalls[port].tracked || strings.Contains(flow[0], "ct(table=72")}
		}
	}
	return firewalls
}

// A trafficChange is a way in which a port's traffic would be treated other than it is.
type trafficChange struct {
	severity  Severity
	text, fix string
}

// A takeover is the start of Shunt's L2 agent on a node that carries traffic.
type takeover struct {
	firewall model.Firewall
	// chosen says that the firewall is the operator's choice, rather than a default that the stock agent lacks.
	chosen bool
	// fromStock says that Shunt's agent does not run yet.
	fromStock bool
	neutronl2.Reading
}

// traffic names each port that carries traffic, and whose security groups would be enforced differently.
func (c *checker) traffic(ctx context.Context, db *ovs.DB, reading neutronl2.Reading, ports []admin.PortDryRun) {
	const subject = "traffic"
	bridge := c.Switch.OVS.IntegrationBridge
	if _, exists := db.Bridge(bridge); !exists {
		return
	}
	dump, err := ovs.NewSwitchd(c.Switch.OVS).DumpFlows(ctx, bridge)
	if err != nil {
		c.fail(subject, "cannot tell how ports are filtered at present: "+err.Error(), "remove this cause, and check again")
		return
	}
	_, err = admin.Query[admin.Status](ctx, c.RunDir, admin.L2)
	t := takeover{c.Switch.Firewall, c.Config.FirewallNamed() || c.Topology != nil, errors.Is(err, admin.ErrNotRunning), reading}
	firewalls := readFirewalls(dump)
	var changes []trafficChange
	names := map[trafficChange][]string{}
	for _, port := range ports {
		iface, _ := db.Interface(port.Device)
		if !port.Filtered || iface.Port.Tag == 0 || iface.Port.Tag == model.DeadVLAN {
			continue
		}
		present := firewalls[iface.OFPort]
		_, present.bridged = db.Interface(port.ID.SwitchVeth())
		for _, change := range append(t.changes(reading.Ports[port.ID], present), t.firewallGroupChanges(reading.Ports[port.ID])...) {
			if names[change] == nil {
				changes = append(changes, change)
			}
			names[change] = append(names[change], port.Label())
		}
	}
	for _, change := range changes {
		c.add(change.severity, subject, strings.Join(names[change], ", ")+": "+change.text, change.fix)
	}
}

// changes is for a port to which security groups apply.
func (t takeover) changes(port *model.Port, present portFirewall) []trafficChange {
	const review = "make sure that the groups allow all that the VM needs"
	hybrid := t.firewall == model.HybridFirewall
	switch {
	case port.FirewallOnly:
		return nil
	case t.firewall == model.NoFirewall && present.flows:
		return []trafficChange{{SeverityWarning, "its security groups are enforced, and would cease to be",
			"set [securitygroup] firewall_driver = openvswitch and enable_security_group = true, unless that is meant"}}
	case t.firewall == model.NoFirewall:
		return nil
	case present.flows, present.bridged && hybrid:
	case !t.chosen:
		return []trafficChange{{SeverityError, "its security groups are not enforced, and would be: an unset firewall_driver stands for openvswitch",
			review + " and set [securitygroup] firewall_driver = openvswitch, or set it to noop"}}
	case hybrid:
		return []trafficChange{{SeverityError, "its security groups are not enforced, since it has no Linux bridge, and would be", review}}
	default:
		return []trafficChange{{SeverityWarning, "Open vSwitch does not enforce its security groups, and would", review}}
	}

	var changes []trafficChange
	var rules []model.Rule
	stateless := len(port.Groups) > 0
	for _, id := range port.Groups {
		group := t.Groups[id]
		if group == nil {
			continue
		}
		rules, stateless = append(rules, group.Rules...), stateless && group.Stateless
		if skipped := t.SkippedRules[id]; skipped != nil && t.fromStock {
			changes = append(changes, trafficChange{SeverityError,
				fmt.Sprintf("a rule of security group %s would allow nothing: %v", id, skipped), "replace the rule"})
		}
	}
	if stateless && present.tracked && port.Firewall == nil {
		changes = append(changes, statelessChange(rules))
	}
	for _, rule := range rules {
		if change, differs := t.remoteChange(rule, present.bridged && hybrid); differs && t.fromStock {
			changes = append(changes, change)
		}
	}
	return changes
}

func statelessChange(rules []model.Rule) trafficChange {
	const text = "its stateless security groups are enforced as stateful ones, as by Zed's agent, and would not be; "
	for _, rule := range rules {
		if !slices.ContainsFunc(rules, func(other model.Rule) bool { return allowsReplies(other, rule) }) {
			return trafficChange{SeverityError, text + "no rule allows all replies", "add rules for the replies, or use stateful groups"}
		}
	}
	return trafficChange{SeverityWarning, text + "rules allow the replies", "allow ICMP too, for errors such as those of path MTU discovery"}
}

// allowsReplies reports whether one rule allows every reply to what another allows.
func allowsReplies(reply, request model.Rule) bool {
	anyPort := reply.Ports == nil || reply.Ports.Min <= 1024 && reply.Ports.Max == 65535
	anyRemote := !reply.RemotePrefix.IsValid() && reply.RemoteSet == ""
	return reply.Direction != request.Direction && reply.Family == request.Family && anyPort && reply.ICMPType == nil &&
		(reply.Protocol == model.AnyProtocol || reply.Protocol == request.Protocol) &&
		(anyRemote || reply.RemotePrefix == request.RemotePrefix && reply.RemoteSet == request.RemoteSet)
}

// remoteChange finds the rules whose remote the stock agent takes for every address.
func (t takeover) remoteChange(rule model.Rule, iptables bool) (_ trafficChange, differs bool) {
	const fix = "add a rule for each other address that the VM needs"
	switch {
	case iptables && t.AddressGroups[rule.RemoteSet]:
		return trafficChange{SeverityError, fmt.Sprintf(
			"Zed's agent opens rule %s to every address; it would be open only to address group %s", rule.ID, rule.RemoteSet), fix}, true
	case (iptables || rule.Direction == model.Egress) && slices.ContainsFunc(t.AddressSets[rule.RemoteSet], func(m model.Member) bool {
		return m.ByMAC() && model.FamilyOf(m.Prefix.Addr()) == rule.Family
	}):
		return trafficChange{SeverityError, fmt.Sprintf("the stock agent may open rule %s to every address, since a member of group %s "+
			"has an address pair for all; it would be open only to the members", rule.ID, rule.RemoteSet), fix}, true
	}
	return trafficChange{}, false
}
