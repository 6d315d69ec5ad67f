package l2

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// Directory pulls a network's subnets and ports, past the cache. It may be called from any goroutine.
func (s *Source) Directory(ctx context.Context, network model.NetworkID) (model.Directory, error) {
	if err := s.Status().Err(); err != nil {
		return model.Directory{}, err
	}
	subnets, err := s.Pull(ctx, rpc.Subnet, "network_id", []string{string(network)})
	if err != nil {
		return model.Directory{}, err
	}
	ports, err := s.Pull(ctx, rpc.Port, "network_id", []string{string(network)})
	if err != nil {
		return model.Directory{}, err
	}
	return cache.DecodeDirectory(subnets, ports, s.node.Host)
}
