package cache

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Group is a security group. Its rules are cached one by one, because the server also pushes them so.
type Group struct {
	Name      model.Name
	Stateless bool
	Project   string
	// rules are those that came with it.
	rules []reading
}

func (c *Cache) decodeGroup(o rpc.Object) (*Group, error) {
	var w struct {
		Name     model.Name   `json:"name"`
		Project  string       `json:"project_id"`
		Stateful *bool        `json:"stateful"`
		Rules    []rpc.Object `json:"rules"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	g := &Group{Project: w.Project, Name: w.Name, Stateless: w.Stateful != nil && !*w.Stateful}
	for _, rule := range w.Rules {
		g.rules = append(g.rules, c.Rules.read(rule))
	}
	return g, g.Skipped()
}

// Skipped returns the fault of the first unusable rule that came with the group, or nil.
func (g *Group) Skipped() (err error) {
	for _, r := range g.rules {
		err = cmp.Or(err, r.err)
	}
	return err
}

// AddressGroup is a list of prefixes that rules can name.
type AddressGroup struct {
	Name     model.Name
	Prefixes []netip.Prefix
}

// decodeAddressGroup returns the addresses that it could read, even with an error.
func decodeAddressGroup(o rpc.Object) (*AddressGroup, error) {
	var w struct {
		Name      model.Name
		Addresses []rpc.Versioned[struct{ Address string }]
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	var (
		g       = AddressGroup{Name: w.Name}
		skipped error
	)
	for _, address := range w.Addresses {
		if prefix, err := rpc.ParsePrefix(address.Data.Address); err != nil {
			skipped = err
		} else {
			g.Prefixes = append(g.Prefixes, prefix)
		}
	}
	return &g, skipped
}

type wireRule struct {
	Group              string          `json:"security_group_id"`
	Direction          model.Direction `json:"direction"`
	EtherType          string          `json:"ethertype"`
	Protocol           string          `json:"protocol"`
	Min                *uint16         `json:"port_range_min"`
	Max                *uint16         `json:"port_range_max"`
	RemotePrefix       string          `json:"remote_ip_prefix"`
	RemoteGroup        string          `json:"remote_group_id"`
	RemoteAddressGroup string          `json:"remote_address_group_id"`
}

// Rule is a rule of a security group.
type Rule struct {
	model.Rule
	group string
	// Remote fetches RemoteSet.
	Remote Query
}

// decodeRule refuses a rule of which it would have to ignore a part, because the rest would allow too much.
func decodeRule(o rpc.Object, firewall model.Firewall) (*Rule, error) {
	var w wireRule
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	r := &Rule{group: w.Group, Rule: model.Rule{ID: o.ID, Direction: w.Direction}}
	if r.Direction != model.Ingress && r.Direction != model.Egress {
		return nil, fmt.Errorf("unknown direction %q", w.Direction)
	}
	switch w.EtherType {
	case "IPv4":
		r.Family = model.IPv4
	case "IPv6":
		r.Family = model.IPv6
	default:
		return nil, fmt.Errorf("unknown ethertype %q", w.EtherType)
	}
	var err error
	if r.Protocol, err = model.ParseProtocol(w.Protocol, r.Family); err != nil {
		return nil, err
	}
	if err := errors.Join(w.decodeRange(r), w.decodeRemote(r)); err != nil {
		return nil, err
	}
	if r.Ports != nil && (r.Protocol == model.DCCP || r.Protocol == model.UDPLite) && firewall != model.HybridFirewall {
		return nil, fmt.Errorf("OpenFlow cannot match the ports of protocol %d", r.Protocol)
	}
	return r, nil
}

func (w *wireRule) decodeRange(r *Rule) error {
	if w.Min == nil && w.Max == nil {
		return nil
	}
	switch r.Protocol {
	case model.TCP, model.UDP, model.SCTP, model.DCCP, model.UDPLite:
		if w.Min == nil || w.Max == nil || *w.Min > *w.Max {
			return errors.New("incomplete or reversed port range")
		}
		r.Ports = &model.PortRange{Min: *w.Min, Max: *w.Max}
	case model.ICMP, model.ICMPv6:
		if w.Min == nil || *w.Min > 255 || w.Max != nil && *w.Max > 255 {
			return errors.New("ICMP type or code out of range, or a code without a type")
		}
		r.ICMPType = new(uint8(*w.Min))
		if w.Max != nil {
			r.ICMPCode = new(uint8(*w.Max))
		}
	default:
		return fmt.Errorf("ports of protocol %d cannot be matched", r.Protocol)
	}
	return nil
}

func (w *wireRule) decodeRemote(r *Rule) error {
	if w.RemotePrefix != "" {
		prefix, err := rpc.ParsePrefix(w.RemotePrefix)
		if err != nil {
			return err
		}
		if model.FamilyOf(prefix.Addr()) != r.Family {
			return fmt.Errorf("prefix %s is not %s", prefix, w.EtherType)
		}
		if prefix.Bits() > 0 {
			r.RemotePrefix = prefix
		}
	}
	for _, remote := range []Query{{MembersQuery, w.RemoteGroup}, {AddressGroupQuery, w.RemoteAddressGroup}} {
		if remote.ID == "" {
			continue
		}
		if r.RemotePrefix.IsValid() || r.RemoteSet != "" {
			return errors.New("more than one remote")
		}
		if err := rpc.CheckIDs(remote.ID); err != nil {
			return err
		}
		r.Remote, r.RemoteSet = remote, model.AddressSetID(remote.ID)
	}
	return nil
}
