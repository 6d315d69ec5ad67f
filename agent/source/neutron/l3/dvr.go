package l3

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

func reachesExternalNetworks(mode model.AgentMode) bool {
	return mode == model.ModeDVR || mode == model.ModeDVRSNAT
}

// agentGateway returns this node's port on the network of the router's gateway, or nil.
func (w *wireRouter) agentGateway() *wireRouterPort {
	i := slices.IndexFunc(w.AgentGateways, func(p wireRouterPort) bool { return w.Gateway != nil && p.Network == w.Gateway.Network })
	if i < 0 {
		return nil
	}
	return &w.AgentGateways[i]
}

// addAgentGateway has the server create the node's port on the router's external network, if it lacks one.
// A failure fails the fetch: the node may still be using a port that the server has lost.
func (s *Source) addAgentGateway(ctx context.Context, w *wireRouter) error {
	if !w.Distributed || w.Gateway == nil || !reachesExternalNetworks(s.mode()) || w.agentGateway() != nil {
		return nil
	}
	s.creatingGateway.Lock()
	defer s.creatingGateway.Unlock()
	var port wireRouterPort
	if err := s.Call(ctx, oslo.Request{
		Topic: pluginTopic, Method: "get_agent_gateway_port", Version: "1.2",
		Args: map[string]string{"host": s.node.Host, "network_id": w.Gateway.Network},
	}, &port); err != nil {
		return err
	}
	if port.Network != w.Gateway.Network {
		return fmt.Errorf("get_agent_gateway_port returned no port on network %.64q", w.Gateway.Network)
	}
	w.AgentGateways = append(w.AgentGateways, port)
	return nil
}

// distribute adds what only a distributed router has, but for its floating IPs and neighbours.
func (d routerDecoder) distribute(w *wireRouter, r *model.Router) (err error) {
	if d.mode == model.ModeLegacy {
		return errors.New("it is distributed, and agent_mode is legacy")
	}
	if r.SNATPorts, err = d.ports(w.SNATPorts); err != nil {
		return fmt.Errorf("SNAT port %w", err)
	}
	// Of an HA router, the server names only the primary as the host.
	r.HostsSNAT = r.VRRP != nil || !w.HA && d.mode == model.ModeDVRSNAT && w.SNATHost == d.host
	if port := w.agentGateway(); port != nil && reachesExternalNetworks(d.mode) {
		if r.AgentGateway, err = d.externalPort(port); err != nil {
			return fmt.Errorf("agent gateway: %w", err)
		}
	}
	return nil
}

// place says how this node serves a floating IP of a distributed router, if it does.
func (d routerDecoder) place(w wireFloatingIP, r *model.Router) (placement model.Placement, served bool) {
	switch {
	case w.Central || w.FixedIP == "":
		return model.PlacedCentrally, r.HostsSNAT
	case w.Host == d.host:
		return model.PlacedLocally, r.AgentGateway != nil
	default:
		return model.PlacedAhead, r.AgentGateway != nil && w.Destination == d.host
	}
}
