package cache

import (
	"fmt"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// DecodeDirectory fails if an object cannot be read at all, since an address would then seem to be nobody's.
func DecodeDirectory(subnets, ports []rpc.Object, host string) (d model.Directory, _ error) {
	for _, o := range subnets {
		s, err := decodeSubnet(o)
		if s == nil {
			return d, fmt.Errorf("subnet %s: %w", o.ID, err)
		}
		d.Subnets = append(d.Subnets, model.DirectorySubnet{Prefix: s.Prefix, Gateway: s.Gateway, Routes: s.Routes})
	}
	for _, o := range ports {
		p, err := DecodePort(o, host)
		if p == nil {
			return d, fmt.Errorf("port %s: %w", o.ID, err)
		}
		d.Ports = append(d.Ports, model.DirectoryPort{Port: p.Port, Name: p.Name, Host: p.Host})
	}
	return d, nil
}
