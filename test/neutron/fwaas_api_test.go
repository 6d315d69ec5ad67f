//go:build e2e && stock && fwaas

package neutron

import (
	"fmt"
	"net/http"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab/labtest"
)

// withRouterFirewalls is for program.with, and replaces the L3 agent's extensions.
const withRouterFirewalls = "[agent]\nextensions = port_forwarding,fwaas_v2\n[fwaas]\nenabled = true\ndriver = iptables_v2\n"

// createFirewallObject makes a firewall_rule, firewall_policy or firewall_group, and returns its id.
func (s site) createFirewallObject(kind, collection string, object fields) string {
	s.Helper()
	var reply map[string]struct{ ID string }
	s.request(http.MethodPost, "fwaas/"+collection, fields{kind: object}, &reply)
	return reply[kind].ID
}

func (s site) addFirewallRule(r model.FirewallRule) string {
	s.Helper()
	rule := fields{"action": r.Action, "ip_version": r.Family, "enabled": !r.Disabled, "protocol": nil}
	if r.Protocol == model.ICMPv6 {
		r.Protocol = model.ICMP
	}
	if r.Protocol != model.AnyProtocol {
		rule["protocol"] = r.Protocol.Name()
	}
	if r.Source.IsValid() {
		rule["source_ip_address"] = r.Source
	}
	if r.Destination.IsValid() {
		rule["destination_ip_address"] = r.Destination
	}
	for key, ports := range map[string]*model.PortRange{"source_port": r.SourcePorts, "destination_port": r.DestinationPorts} {
		if ports != nil {
			rule[key] = fmt.Sprint(ports.Min, ":", ports.Max)
		}
	}
	return s.createFirewallObject("firewall_rule", "firewall_rules", rule)
}

func (s site) addFirewallPolicy(rules ...model.FirewallRule) string {
	s.Helper()
	ids := []string{}
	for _, rule := range rules {
		ids = append(ids, s.addFirewallRule(rule))
	}
	return s.createFirewallObject("firewall_policy", "firewall_policies", fields{"firewall_rules": ids})
}

// firewallGroup has the ids of a group and of its policies.
type firewallGroup struct{ id, ingress, egress string }

// addFirewallGroup does not wait for the group's status.
func (s site) addFirewallGroup(ingress, egress []model.FirewallRule, ports ...string) firewallGroup {
	s.Helper()
	g := firewallGroup{ingress: s.addFirewallPolicy(ingress...), egress: s.addFirewallPolicy(egress...)}
	g.id = s.createFirewallObject("firewall_group", "firewall_groups", fields{
		"ingress_firewall_policy_id": g.ingress, "egress_firewall_policy_id": g.egress, "ports": append([]string{}, ports...),
	})
	return g
}

func (s site) updateFirewallGroup(id string, change fields) {
	s.Helper()
	s.request(http.MethodPut, "fwaas/firewall_groups/"+id, fields{"firewall_group": change}, nil)
}

// prependFirewallRule returns the rule's id.
func (s site) prependFirewallRule(policy string, rule model.FirewallRule) string {
	s.Helper()
	id := s.addFirewallRule(rule)
	s.request(http.MethodPut, "fwaas/firewall_policies/"+policy+"/insert_rule", fields{"firewall_rule_id": id}, nil)
	return id
}

func (s site) removeFirewallRule(policy, id string) {
	s.Helper()
	s.request(http.MethodPut, "fwaas/firewall_policies/"+policy+"/remove_rule", fields{"firewall_rule_id": id}, nil)
}

func (s site) firewallStatus(id string) model.FirewallStatus {
	s.Helper()
	var reply map[string]struct{ Status model.FirewallStatus }
	s.request(http.MethodGet, "fwaas/firewall_groups/"+id, nil, &reply)
	return reply["firewall_group"].Status
}

func (s site) awaitFirewallStatus(id string, status model.FirewallStatus) {
	s.Helper()
	s.AwaitThat(fmt.Sprintf("firewall group %s is %s", id, status), func() error { return labtest.Equal(s.firewallStatus(id), status) })
}

// interfacesOf returns the ids of a router's ports on a network.
func (s site) interfacesOf(router string, n *network) (ids []string) {
	s.Helper()
	pages := labtest.Value(ports.List(s.api, ports.ListOpts{DeviceID: router, NetworkID: n.id}).AllPages(s.Context()))(s)
	for _, port := range labtest.Value(ports.ExtractPorts(pages))(s) {
		if port.DeviceOwner != model.OwnerCentralSNAT {
			ids = append(ids, port.ID)
		}
	}
	return ids
}
