package cache

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Subnet is one on which a distributed router has an interface, or a VM that the node's DHCP server answers.
type Subnet struct {
	model.Subnet
	DHCP   bool
	Routes []model.Route
}

type wireNameserver struct {
	Address string `json:"address"`
	Order   int    `json:"order"`
}

type wireRoute struct {
	Destination string `json:"destination"`
	NextHop     string `json:"nexthop"`
}

// decodeSubnet leaves out the name servers and routes of the other IP version, and with an error those that it cannot read.
func decodeSubnet(o rpc.Object) (_ *Subnet, err error) {
	var w struct {
		CIDR        string                          `json:"cidr"`
		Gateway     string                          `json:"gateway_ip"`
		DHCP        bool                            `json:"enable_dhcp"`
		Nameservers []rpc.Versioned[wireNameserver] `json:"dns_nameservers"`
		Routes      []rpc.Versioned[wireRoute]      `json:"host_routes"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	s := Subnet{DHCP: w.DHCP}
	if s.Prefix, err = rpc.ParsePrefix(w.CIDR); err != nil {
		return nil, err
	}
	family := model.FamilyOf(s.Prefix.Addr())
	if w.Gateway != "" {
		if s.Gateway, err = rpc.ParseAddr(w.Gateway); err != nil {
			return nil, err
		}
		if model.FamilyOf(s.Gateway) != family {
			return nil, fmt.Errorf("%s cannot be the gateway of %s", s.Gateway, s.Prefix)
		}
	}
	nameservers := unwrap(w.Nameservers)
	slices.SortStableFunc(nameservers, func(a, b wireNameserver) int { return cmp.Compare(a.Order, b.Order) })
	var skipped error
	for _, server := range nameservers {
		address, err := rpc.ParseAddr(server.Address)
		if skipped = cmp.Or(skipped, err); err == nil && model.FamilyOf(address) == family {
			s.Nameservers = append(s.Nameservers, address)
		}
	}
	for _, route := range unwrap(w.Routes) {
		destination, errDestination := rpc.ParsePrefix(route.Destination)
		nextHop, errNextHop := rpc.ParseAddr(route.NextHop)
		err := errors.Join(errDestination, errNextHop)
		if skipped = cmp.Or(skipped, err); err == nil && family.Has(destination) && model.FamilyOf(nextHop) == family {
			s.Routes = append(s.Routes, model.Route{Destination: destination, NextHop: nextHop})
		}
	}
	return &s, skipped
}

// Network has what ports do not tell of theirs.
type Network struct {
	Name model.Name
	MTU  int
}

func decodeNetwork(o rpc.Object) (*Network, error) {
	var w struct {
		Name model.Name `json:"name"`
		MTU  int        `json:"mtu"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	return &Network{Name: w.Name, MTU: min(w.MTU, math.MaxUint16)}, nil
}
