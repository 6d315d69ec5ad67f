package l2

import (
	"context"
	"errors"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// inBackground runs call beside the source's loop, and then done inside it.
func (s *Source) inBackground(ctx context.Context, call func() error, done func(error)) {
	s.tasks.Go(func() {
		err := call()
		if err != nil && ctx.Err() == nil && !errors.Is(err, oslo.ErrDisconnected) {
			s.Log.Warn("call to neutron-server failed; retrying", "error", err)
		}
		s.post(ctx, func() { done(err) })
	})
}

func (s *Source) startPulls(ctx context.Context) {
	for _, kind := range cache.Kinds {
		for s.pulling[kind] < kind.Parallel {
			ids := s.view.pulls[kind].Take(kind.Batch)
			if ids == nil {
				break
			}
			s.pulling[kind]++
			asOf := s.cache.Tick()
			var objects []rpc.Object
			s.inBackground(ctx, func() (err error) {
				objects, err = s.PullWhere(ctx, kind.Resource, kind.Field, ids, kind.Also)
				return err
			}, func(err error) {
				s.pulling[kind]--
				if err != nil {
					s.view.pullFailed(kind, ids, err)
				} else {
					s.view.pulled(kind, ids, objects, asOf)
				}
			})
		}
	}
}

func (s *Source) startTunnelSync(ctx context.Context) {
	for _, kind := range s.tunnelSyncs.Take(1) {
		asOf := s.cache.Tick()
		var peers []netip.Addr
		s.inBackground(ctx, func() (err error) {
			peers, err = s.tunnelSync(ctx, kind)
			return err
		}, func(err error) {
			s.tunnelSyncs.Finish(kind, err)
			if err == nil {
				s.tunnels.setPeers(kind, peers, asOf)
			}
		})
	}
}

// tunnelSync announces this node's tunnel address and returns the other nodes'.
func (s *Source) tunnelSync(ctx context.Context, kind model.NetworkType) ([]netip.Addr, error) {
	var result struct {
		Tunnels []struct {
			IP string `json:"ip_address"`
		}
	}
	err := s.Call(ctx, oslo.Request{Topic: rpc.PluginTopic, Method: "tunnel_sync", Version: "1.4", Args: map[string]any{
		"tunnel_ip": s.node.Tunnels.LocalIP, "tunnel_type": kind, "host": s.node.Host,
	}}, &result)
	if err != nil {
		return nil, err
	}
	if result.Tunnels == nil {
		return nil, errors.New("tunnel_sync returned no list")
	}
	var peers []netip.Addr
	for _, tunnel := range result.Tunnels {
		if peer, err := parsePeer(tunnel.IP, s.node.Tunnels.LocalIP); err != nil {
			s.Log.Warn("ignoring a tunnel peer", "error", err)
		} else if peer.IsValid() {
			peers = append(peers, peer)
		}
	}
	return peers, nil
}
