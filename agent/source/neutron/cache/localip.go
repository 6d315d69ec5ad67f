package cache

import (
	"encoding/json"
	"errors"
	"fmt"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// LocalIP is the association of a local IP with the port whose id is Port.
type LocalIP struct {
	model.LocalIP
	Port string
}

func decodeLocalIP(o rpc.Object) (*LocalIP, error) {
	var w struct {
		Port    string `json:"fixed_port_id"`
		FixedIP string `json:"fixed_ip"`
		LocalIP rpc.Versioned[struct {
			Address string `json:"local_ip_address"`
		}] `json:"local_ip"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	address, errAddress := rpc.ParseAddr(w.LocalIP.Data.Address)
	fixed, errFixed := rpc.ParseAddr(w.FixedIP)
	if err := errors.Join(errAddress, errFixed); err != nil {
		return nil, err
	}
	if !address.Is4() || !fixed.Is4() {
		return nil, fmt.Errorf("%s cannot stand for %s: local IPs are for IPv4 only", address, fixed)
	}
	return &LocalIP{model.LocalIP{Address: address, FixedIP: fixed}, w.Port}, nil
}
