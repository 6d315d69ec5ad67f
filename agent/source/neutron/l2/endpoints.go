package l2

import (
	"cmp"
	"context"
	"errors"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

const (
	l2populationTopic = "q-agent-notifier-l2population-update"
	// flushMethod does nothing. The source calls it on itself, to learn when its queue has been worked off.
	flushMethod = "shunt_flush"
)

func (s *Source) endpoints() []oslo.Endpoint {
	host := s.node.Host
	// The tunnel topics are served even without tunnels, because health probes call them.
	endpoints := []oslo.Endpoint{
		s.tunnelEndpoint("update", func(tunnel model.Tunnel) { s.tunnels.add(tunnel, s.cache.Tick()) }),
		s.tunnelEndpoint("delete", s.tunnels.remove),
	}
	// No port is pushed when its network's VLAN or QoS policy changes.
	endpoints = append(endpoints, rpc.PushEndpoints(rpc.Network, host, func(ctx context.Context, p rpc.Push) error {
		s.post(ctx, func() {
			for _, o := range p.Objects {
				s.view.networkChanged(model.NetworkID(o.ID), rpc.RequestID(ctx))
			}
		})
		return p.Check()
	})...)
	resources := []rpc.Resource{rpc.Port}
	if s.view.firewall {
		resources = append(resources, rpc.SecurityGroup, rpc.SecurityGroupRule, rpc.AddressGroup)
	}
	if s.view.logs {
		resources = append(resources, rpc.Log)
	}
	if s.node.QoS {
		resources = append(resources, rpc.QoSPolicy)
	}
	if s.node.DistributedRouting || s.view.dhcp {
		resources = append(resources, rpc.Subnet)
	}
	if s.node.DistributedRouting {
		endpoints = append(endpoints, s.dvrEndpoint())
	}
	for _, resource := range resources {
		endpoints = append(endpoints, rpc.PushEndpoints(resource, host, func(ctx context.Context, p rpc.Push) error {
			news, err := s.cache.Read(resource, p)
			s.post(ctx, func() {
				s.view.pushed(news, rpc.RequestID(ctx))
				if resource == rpc.Port {
					s.suspectRelease(p)
				}
			})
			return err
		})...)
	}
	if s.node.FirewallGroups != "" {
		endpoints = append(endpoints, s.firewallEndpoint())
	}
	if s.view.trunks {
		endpoints = append(endpoints, s.subportEndpoints()...)
	}
	if s.view.localIPs {
		endpoints = append(endpoints, s.localIPEndpoints()...)
	}
	if s.node.Tunnels.L2Population {
		endpoints = append(endpoints, s.l2populationEndpoint())
	}
	return endpoints
}

func (s *Source) tunnelEndpoint(verb string, apply func(model.Tunnel)) oslo.Endpoint {
	type args struct {
		IP   string            `json:"tunnel_ip"`
		Type model.NetworkType `json:"tunnel_type"`
	}
	return oslo.Endpoint{
		Topic: "q-agent-notifier-tunnel-" + verb, Server: s.node.Host, Version: "1.8",
		Methods: map[string]oslo.Method{"tunnel_" + verb: oslo.Handle(func(ctx context.Context, a args) error {
			if a.Type == "" {
				return errors.New("tunnel_type is missing")
			}
			if !s.tunnels.carries(a.Type) {
				return nil
			}
			peer, err := parsePeer(a.IP, s.node.Tunnels.LocalIP)
			if peer.IsValid() {
				s.postTunnelChange(ctx, func() { apply(model.Tunnel{Type: a.Type, Peer: peer}) })
			}
			return err
		})},
	}
}

func (s *Source) l2populationEndpoint() oslo.Endpoint {
	type entries struct {
		Networks map[model.NetworkID]struct{ Ports fdbPeers } `json:"fdb_entries"`
	}
	type changes struct {
		Entries struct {
			Networks map[model.NetworkID]map[string]struct{ Before, After []fdbEntry } `json:"chg_ip"`
		} `json:"fdb_entries"`
	}
	change := func(ctx context.Context, network model.NetworkID, added, removed fdbPeers) error {
		additions, errAdded := added.decode(s.node.Tunnels.LocalIP)
		removals, errRemoved := removed.decode(s.node.Tunnels.LocalIP)
		s.postTunnelChange(ctx, func() { s.tunnels.change(network, additions, removals, s.cache.Tick()) })
		return cmp.Or(errAdded, errRemoved)
	}
	return oslo.Endpoint{Topic: l2populationTopic, Server: s.node.Host, Version: "1.8", Methods: map[string]oslo.Method{
		"add_fdb_entries": oslo.Handle(func(ctx context.Context, e entries) (skipped error) {
			for id, network := range e.Networks {
				skipped = cmp.Or(change(ctx, id, network.Ports, nil), skipped)
			}
			return skipped
		}),
		"remove_fdb_entries": oslo.Handle(func(ctx context.Context, e entries) (skipped error) {
			for id, network := range e.Networks {
				skipped = cmp.Or(change(ctx, id, nil, network.Ports), skipped)
			}
			return skipped
		}),
		"update_fdb_entries": oslo.Handle(func(ctx context.Context, c changes) (skipped error) {
			for id, peers := range c.Entries.Networks {
				for peer, ips := range peers {
					skipped = cmp.Or(change(ctx, id, fdbPeers{peer: ips.After}, fdbPeers{peer: ips.Before}), skipped)
				}
			}
			return skipped
		}),
		flushMethod: rpc.Ignore,
	}}
}
