package neutron

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"shunt/agent/model"
)

// group is a security group without its rules, which the server also pushes one by one.
type group struct{ stateless bool }

func decodeGroup(o object) (*group, []object, error) {
	var w struct {
		Stateful *bool    `json:"stateful"`
		Rules    []object `json:"rules"`
	}
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, nil, err
	}
	return &group{stateless: w.Stateful != nil && !*w.Stateful}, w.Rules, nil
}

type addressGroup struct{ prefixes []netip.Prefix }

// decodeAddressGroup returns the addresses that it could read, even with an error.
func decodeAddressGroup(o object) (*addressGroup, error) {
	var w struct {
		Addresses []versioned[struct{ Address string }]
	}
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, err
	}
	var (
		g       addressGroup
		skipped error
	)
	for _, address := range w.Addresses {
		if prefix, err := parsePrefix(address.Data.Address); err != nil {
			skipped = err
		} else {
			g.prefixes = append(g.prefixes, prefix)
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

type rule struct {
	model.Rule
	group string
	// remote fetches RemoteSet.
	remote query
}

// decodeRule refuses a rule of which it would have to ignore a part, because the rest would allow too much.
func decodeRule(o object, firewall model.Firewall) (*rule, error) {
	var w wireRule
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, err
	}
	r := &rule{group: w.Group, Rule: model.Rule{ID: o.id, Direction: w.Direction}}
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
	if r.Protocol, err = parseProtocol(w.Protocol, r.Family); err != nil {
		return nil, err
	}
	if err := errors.Join(w.decodeRange(r), w.decodeRemote(r)); err != nil {
		return nil, err
	}
	if r.Ports != nil && (r.Protocol == model.DCCP || r.Protocol == udpLite) && firewall != model.HybridFirewall {
		return nil, fmt.Errorf("OpenFlow cannot match the ports of protocol %d", r.Protocol)
	}
	return r, nil
}

func (w *wireRule) decodeRange(r *rule) error {
	if w.Min == nil && w.Max == nil {
		return nil
	}
	switch r.Protocol {
	case model.TCP, model.UDP, model.SCTP, model.DCCP, udpLite:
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

func (w *wireRule) decodeRemote(r *rule) error {
	if w.RemotePrefix != "" {
		prefix, err := parsePrefix(w.RemotePrefix)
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
	for _, remote := range []query{{membersQuery, w.RemoteGroup}, {addressGroupQuery, w.RemoteAddressGroup}} {
		if remote.id == "" {
			continue
		}
		if r.RemotePrefix.IsValid() || r.RemoteSet != "" {
			return errors.New("more than one remote")
		}
		if err := checkIDs(remote.id); err != nil {
			return err
		}
		r.remote, r.RemoteSet = remote, model.AddressSetID(remote.id)
	}
	return nil
}

const udpLite model.Protocol = 136

// protocolNumbers has IANA's number for each name that Neutron's API accepts. It lacks "hopopt", whose number
// stands for every protocol in a rule.
var protocolNumbers = map[string]model.Protocol{
	"": model.AnyProtocol, "any": model.AnyProtocol, "ip": model.AnyProtocol,
	"icmp": model.ICMP, "igmp": 2, "ipip": 4, "tcp": model.TCP, "egp": 8, "udp": model.UDP, "dccp": model.DCCP,
	"ipv6-encap": 41, "ipv6-route": 43, "ipv6-frag": 44, "rsvp": 46, "gre": 47, "esp": 50, "ah": 51,
	"ipv6-icmp": model.ICMPv6, "icmpv6": model.ICMPv6, "ipv6-nonxt": 59, "ipv6-opts": 60,
	"ospf": 89, "vrrp": 112, "pgm": 113, "sctp": model.SCTP, "udplite": udpLite,
}

func parseProtocol(text string, family model.Family) (model.Protocol, error) {
	name := strings.ToLower(text)
	if name == "icmp" && family == model.IPv6 {
		return model.ICMPv6, nil
	}
	protocol, known := protocolNumbers[name]
	if !known {
		number, err := strconv.ParseUint(name, 10, 8)
		if err != nil {
			return 0, fmt.Errorf("unknown protocol %.32q", text)
		}
		protocol = model.Protocol(number)
	}
	if protocol == model.ICMP && family == model.IPv6 || protocol == model.ICMPv6 && family == model.IPv4 {
		return 0, fmt.Errorf("protocol %s does not exist in IPv%d", text, family)
	}
	return protocol, nil
}
