// Package fwaas speaks to the FWaaS v2 plugin, for the L2 and the L3 agent.
//
// It uses version 1.0 of the plugin's RPC, in which a group is a plain dictionary. Every release answers that version,
// and casts in it.
package fwaas

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Group is a firewall group as the plugin sends it, in a cast or a reply.
type Group struct {
	*model.FirewallGroup
	// Recorded is the status that the plugin has on record, such as PendingUpdate.
	Recorded model.FirewallStatus
	// Ports are all of the group's. Added are those that a cast asks to apply the group to, which after a change of
	// its rules are all, and Removed are those that have left it.
	Ports, Added, Removed []model.PortID
	// LastPort says that Removed has left the group without a port.
	LastPort bool
	// WithoutPolicy says that the group has one for neither direction.
	WithoutPolicy bool
	// Details has the ports of Added and Removed, in a cast only.
	Details map[model.PortID]PortDetails
}

// PortDetails says whose a port is. Only a VM's port has a Host.
type PortDetails struct {
	Owner string `json:"device_owner"`
	Host  string `json:"host"`
}

// The statuses in which the plugin waits for an agent, and refuses every change to the group.
const (
	PendingCreate model.FirewallStatus = "PENDING_CREATE"
	PendingUpdate model.FirewallStatus = "PENDING_UPDATE"
	PendingDelete model.FirewallStatus = "PENDING_DELETE"
)

// UnmarshalJSON refuses a group only if its id, its state or its ports cannot be read. A rule that cannot be read is
// kept in its place, as an invalid one.
func (g *Group) UnmarshalJSON(text []byte) error {
	var w struct {
		ID            model.FirewallGroupID        `json:"id"`
		Name          model.Name                   `json:"name"`
		Project       string                       `json:"project_id"`
		Tenant        string                       `json:"tenant_id"`
		AdminUp       bool                         `json:"admin_state_up"`
		Status        model.FirewallStatus         `json:"status"`
		IngressPolicy string                       `json:"ingress_firewall_policy_id"`
		EgressPolicy  string                       `json:"egress_firewall_policy_id"`
		Ingress       []json.RawMessage            `json:"ingress_rule_list"`
		Egress        []json.RawMessage            `json:"egress_rule_list"`
		Ports         []model.PortID               `json:"ports"`
		Added         []model.PortID               `json:"add-port-ids"`
		Removed       []model.PortID               `json:"del-port-ids"`
		LastPort      bool                         `json:"last-port"`
		Details       map[model.PortID]PortDetails `json:"port_details"`
	}
	if err := json.Unmarshal(text, &w); err != nil {
		return fmt.Errorf("read a firewall group: %w", err)
	}
	if err := rpc.CheckIDs(w.ID); err != nil {
		return fmt.Errorf("read a firewall group: %w", err)
	}
	*g = Group{
		FirewallGroup: &model.FirewallGroup{
			ID: w.ID, Name: w.Name, Project: cmp.Or(w.Project, w.Tenant), AdminUp: w.AdminUp,
			Ingress: decodeRules(w.Ingress), Egress: decodeRules(w.Egress),
		},
		Recorded: w.Status, Ports: w.Ports, Added: w.Added, Removed: w.Removed, LastPort: w.LastPort, Details: w.Details,
		WithoutPolicy: w.IngressPolicy == "" && w.EgressPolicy == "",
	}
	return nil
}

func decodeRules(list []json.RawMessage) (rules []model.FirewallRule) {
	for _, text := range list {
		rules = append(rules, decodeRule(text))
	}
	return rules
}

func decodeRule(text json.RawMessage) (r model.FirewallRule) {
	var w struct {
		ID               string               `json:"id"`
		Action           model.FirewallAction `json:"action"`
		Enabled          json.RawMessage      `json:"enabled"`
		Family           model.Family         `json:"ip_version"`
		Protocol         string               `json:"protocol"`
		Source           string               `json:"source_ip_address"`
		Destination      string               `json:"destination_ip_address"`
		SourcePorts      string               `json:"source_port"`
		DestinationPorts string               `json:"destination_port"`
	}
	note := func(err error) {
		if err != nil && r.Invalid == "" {
			r.Invalid = fmt.Sprintf("%.200s", err)
		}
	}
	// A field of the wrong type stays zero, and the others are read.
	note(json.Unmarshal(text, &w))
	err := rpc.CheckIDs(w.ID)
	if note(err); err == nil {
		r.ID = w.ID
	}
	if r.Disabled = string(w.Enabled) == "false"; !r.Disabled && string(w.Enabled) != "true" {
		note(errors.New("it is neither enabled nor disabled"))
	}
	if r.Action = w.Action; !r.Action.Valid() {
		r.Action = model.FirewallDeny
		note(fmt.Errorf("unknown action %.32q", w.Action))
	}
	if r.Family = w.Family; r.Family != model.IPv4 && r.Family != model.IPv6 {
		r.Family = 0
		note(fmt.Errorf("unknown IP version %d", w.Family))
		return r
	}
	r.Protocol, err = model.ParseProtocol(w.Protocol, r.Family)
	note(err)
	r.Source, err = parsePrefix(w.Source, r.Family)
	note(err)
	r.Destination, err = parsePrefix(w.Destination, r.Family)
	note(err)
	r.SourcePorts, err = parsePorts(w.SourcePorts, r.Protocol)
	note(err)
	r.DestinationPorts, err = parsePorts(w.DestinationPorts, r.Protocol)
	note(err)
	return r
}

func parsePrefix(text string, family model.Family) (netip.Prefix, error) {
	if text == "" {
		return netip.Prefix{}, nil
	}
	prefix, err := rpc.ParsePrefix(text)
	if err != nil || !family.Has(prefix) {
		return netip.Prefix{}, fmt.Errorf("%.64q is not an IPv%d address or prefix", text, family)
	}
	return prefix, nil
}

// parsePorts reads "80" or "8000:8099".
func parsePorts(text string, protocol model.Protocol) (*model.PortRange, error) {
	if text == "" {
		return nil, nil
	}
	if protocol != model.TCP && protocol != model.UDP {
		return nil, fmt.Errorf("ports need TCP or UDP, not the protocol %s", protocol.Name())
	}
	first, last, isRange := strings.Cut(text, ":")
	if !isRange {
		last = first
	}
	low, lowErr := strconv.ParseUint(first, 10, 16)
	high, highErr := strconv.ParseUint(last, 10, 16)
	if lowErr != nil || highErr != nil || low > high {
		return nil, fmt.Errorf("%.32q is not a port or a rising range of ports", text)
	}
	return &model.PortRange{Min: uint16(low), Max: uint16(high)}, nil
}
