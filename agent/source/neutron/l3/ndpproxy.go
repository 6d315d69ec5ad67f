package l3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

type wireNDPProxy struct {
	Router  model.RouterID `json:"router_id"`
	Port    string         `json:"port_id"`
	Address netip.Addr     `json:"ip_address"`
}

// addPublished gives each router the addresses that this node answers for. On a distributed router, that is the node of
// the address's port if it reaches the external network, and otherwise the one with the SNAT namespace.
func (s *Source) addPublished(ctx context.Context, routers map[model.RouterID]*model.Router) error {
	objects, err := s.Pull(ctx, rpc.NDPProxy, "router_id", idsOf(routers, func(r *model.Router) bool { return r.Services.NDPProxy }))
	if err != nil {
		return err
	}
	var proxies []wireNDPProxy
	var ports []string
	for _, o := range objects {
		var w wireNDPProxy
		err := json.Unmarshal(o.Fields, &w)
		if err = errors.Join(err, rpc.CheckIDs(w.Port)); err != nil {
			s.Log.Warn("ignoring an NDP proxy", "id", o.ID, "error", fmt.Sprintf("%.200s", err))
		} else if r := routers[w.Router]; r != nil {
			proxies = append(proxies, w)
			if r.Distributed {
				ports = append(ports, w.Port)
				s.watch(r.ID, []string{w.Port})
			}
		}
	}
	hosts, err := s.publishingHosts(ctx, ports)
	if err != nil {
		return err
	}
	for _, w := range proxies {
		r, host := routers[w.Router], hosts[w.Port]
		local := r.Distributed && host == s.node.Host
		if local || !r.Distributed || host == "" && r.HostsSNAT {
			r.Services.Published = append(r.Services.Published, model.PublishedAddress{Address: w.Address, Local: local})
		}
	}
	return nil
}

// publishingHosts returns the host of each of the ports whose L3 agent reaches external networks.
func (s *Source) publishingHosts(ctx context.Context, ports []string) (map[string]string, error) {
	objects, err := s.Pull(ctx, rpc.Port, "id", ports)
	if err != nil {
		return nil, err
	}
	hosts := map[string]string{}
	var others []string
	for _, o := range objects {
		if port, _ := cache.DecodePort(o, s.node.Host); port != nil && port.Host != "" {
			hosts[o.ID] = port.Host
			if port.Host != s.node.Host && !slices.Contains(others, port.Host) {
				others = append(others, port.Host)
			}
		}
	}
	if objects, err = s.PullWhere(ctx, rpc.Agent, "host", others, rpc.Filter{"agent_type": {"L3 agent"}}); err != nil {
		return nil, err
	}
	modes := map[string]model.AgentMode{s.node.Host: s.mode()}
	for _, o := range objects {
		host, mode, err := decodeAgentMode(o)
		if err != nil {
			return nil, fmt.Errorf("read agent %s: %w", o.ID, err)
		}
		modes[host] = mode
	}
	maps.DeleteFunc(hosts, func(_, host string) bool { return !reachesExternalNetworks(modes[host]) })
	return hosts, nil
}

func decodeAgentMode(o rpc.Object) (host string, mode model.AgentMode, err error) {
	var w struct {
		Host string `json:"host"`
		// Configurations is JSON inside a string.
		Configurations string `json:"configurations"`
	}
	var configurations struct {
		Mode model.AgentMode `json:"agent_mode"`
	}
	if err = json.Unmarshal(o.Fields, &w); err == nil {
		err = json.Unmarshal([]byte(w.Configurations), &configurations)
	}
	return w.Host, configurations.Mode, err
}
