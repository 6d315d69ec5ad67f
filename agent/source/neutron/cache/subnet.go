package cache

import (
	"encoding/json"
	"net/netip"

	"shunt/agent/source/neutron/rpc"
)

// Subnet is one on which a distributed router has an interface.
type Subnet struct {
	Prefix  netip.Prefix
	Gateway netip.Addr
}

func decodeSubnet(o rpc.Object) (_ *Subnet, err error) {
	var w struct {
		CIDR    string `json:"cidr"`
		Gateway string `json:"gateway_ip"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	var s Subnet
	if s.Prefix, err = rpc.ParsePrefix(w.CIDR); err != nil {
		return nil, err
	}
	if w.Gateway != "" {
		if s.Gateway, err = rpc.ParseAddr(w.Gateway); err != nil {
			return nil, err
		}
	}
	return &s, nil
}
