package dhcp

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// payload has the fields of all the server's notices.
type payload struct {
	Network struct {
		ID model.NetworkID `json:"id"`
	} `json:"network"`
	Subnet struct {
		Network model.NetworkID `json:"network_id"`
	} `json:"subnet"`
	Port      json.RawMessage `json:"port"`
	NetworkID model.NetworkID `json:"network_id"`
	PortID    model.PortID    `json:"port_id"`
}

func (s *Source) endpoint() oslo.Endpoint {
	handle := func(f func(context.Context, payload) error) oslo.Method {
		return oslo.Handle(func(ctx context.Context, args struct{ Payload payload }) error { return f(ctx, args.Payload) })
	}
	// These are sent only to the agents that a network is scheduled to.
	schedule := func(n *network) {
		n.schedule(true, s.now())
		s.endHold(n)
	}
	networkChanged := handle(func(ctx context.Context, p payload) error { return s.change(ctx, p.Network.ID, schedule) })
	subnetChanged := handle(func(ctx context.Context, p payload) error { return s.change(ctx, p.Subnet.Network, schedule) })
	return oslo.Endpoint{Topic: agentTopic, Server: s.node.Host, Version: "1.0", Methods: map[string]oslo.Method{
		"network_create_end": networkChanged,
		"network_update_end": networkChanged,
		// This also says that a network has been taken from this agent.
		"network_delete_end": handle(func(ctx context.Context, p payload) error {
			return s.change(ctx, p.NetworkID, func(n *network) {
				n.schedule(false, s.now())
				n.doubted = s.now()
			})
		}),
		"subnet_create_end": subnetChanged,
		"subnet_update_end": subnetChanged,
		"subnet_delete_end": handle(func(ctx context.Context, p payload) error {
			return s.change(ctx, p.NetworkID, func(n *network) { n.doubted = s.now() })
		}),
		"port_create_end": handle(s.portChanged),
		"port_update_end": handle(s.portChanged),
		"port_delete_end": handle(s.portDeleted),
		"agent_updated": handle(func(ctx context.Context, _ payload) error {
			s.notify(ctx, model.DHCPNotice{FullSync: true})
			return nil
		}),
	}}
}

// change edits a network under the lock, and tells the agent if that is its own or has been.
func (s *Source) change(ctx context.Context, id model.NetworkID, edit func(*network)) error {
	if err := rpc.CheckIDs(id); err != nil {
		return err
	}
	s.mu.Lock()
	n := s.network(id)
	was := n.scheduled
	edit(n)
	matters := was || n.scheduled
	s.mu.Unlock()
	if matters {
		s.notify(ctx, model.DHCPNotice{Changed: []model.NetworkID{id}})
	}
	return nil
}

// deletionTime is how long the agent's own port is left as the server has cut it down. That is how the deletion of a
// subnet or a network begins, which a new address or port would get in the way of.
const deletionTime = 2 * time.Second

func (s *Source) portChanged(ctx context.Context, p payload) error {
	w, value, errPort := decodePort(p.Port)
	err := s.change(ctx, w.Network, func(n *network) {
		// Neutron 29.0.0 does not announce that it has scheduled a network. A notice that is merely late finds a record.
		if n.scheduledAt == 0 {
			n.schedule(true, s.now())
		}
		if errPort != nil {
			n.doubted = s.now()
			return
		}
		if old := n.ports[w.ID]; s.owns(w.Network, n, old) && old.revision < w.Revision && len(value.Addresses) < len(old.value.Addresses) {
			n.heldUntil = time.Now().Add(deletionTime)
		}
		s.announce(n, w, value)
	})
	return cmp.Or(errPort, err)
}

func (s *Source) portDeleted(ctx context.Context, p payload) error {
	if err := rpc.CheckIDs(p.PortID); err != nil {
		return err
	}
	return s.change(ctx, p.NetworkID, func(n *network) {
		if s.owns(p.NetworkID, n, n.ports[p.PortID]) {
			n.heldUntil = time.Now().Add(deletionTime)
		} else if n.failure != nil {
			s.endHold(n) // The address that was lacking may be free now.
		}
		n.remove(p.PortID, s.now())
	})
}
