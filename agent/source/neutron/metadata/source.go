// Package metadata tells the metadata agent whose each address in a Neutron cloud is.
package metadata

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// Source asks neutron-server.
type Source struct {
	*rpc.Client
	node   model.MetadataAgentSettings
	recent recent
}

// New checks the settings.
func New(settings rpc.Settings, node model.MetadataAgentSettings, log *slog.Logger) (*Source, error) {
	s := &Source{node: node}
	var err error
	s.Client, err = rpc.New("shunt metadata-agent on "+node.Host, settings, log, rpc.PushEndpoints(rpc.Port, "", s.portsPushed)...)
	return s, err
}

// Run keeps the connection until ctx ends. An outage is never an error, but a server that is too old is.
func (s *Source) Run(ctx context.Context) error {
	return s.Keep(ctx, s.heartbeat, func() {}, func(bool) {})
}

func (s *Source) heartbeat() rpc.AgentState {
	return rpc.AgentState{
		Binary: "neutron-metadata-agent", Type: "Metadata agent", Host: s.node.Host, Topic: "N/A",
		Configurations: map[string]any{
			"metadata_proxy_socket": s.node.Socket,
			"nova_metadata_host":    s.node.Nova.Host,
			"nova_metadata_port":    s.node.Nova.Port,
			"log_agent_heartbeats":  s.Settings.LogHeartbeats,
		},
	}
}

// portsPushed takes a push that it cannot read for a change to anything.
func (s *Source) portsPushed(ctx context.Context, p rpc.Push) error {
	var changed []wirePort
	for _, o := range p.Objects {
		var port wirePort
		if json.Unmarshal(o.Fields, &port) != nil || p.Deleted() {
			port = wirePort{}
		}
		changed = append(changed, port)
	}
	s.recent.forget(ctx.Done(), changed)
	return p.Check()
}

// wirePort has the fields that a pushed port and one from get_ports have in common.
type wirePort struct {
	Network model.NetworkID `json:"network_id"`
	Device  string          `json:"device_id"`
	Project string          `json:"project_id"`
}

// Instance returns the zero value unless exactly one port has the guest's address.
func (s *Source) Instance(ctx context.Context, guest model.Guest) (model.Instance, error) {
	if rpc.CheckIDs(string(guest.Proxy.Network)+string(guest.Proxy.Router)) != nil {
		return model.Instance{}, nil
	}
	for {
		l, own := s.recent.join(guest)
		if own {
			instance, networks, err := s.lookUp(ctx, guest)
			s.recent.finish(guest, l, instance, networks, err)
			return instance, err
		}
		select {
		case <-ctx.Done():
			return model.Instance{}, ctx.Err()
		case <-l.done:
		}
		// The other request may have failed only because its guest hung up.
		if l.answered {
			return l.instance, nil
		}
	}
}

// lookUp also returns the networks that it has searched.
func (s *Source) lookUp(ctx context.Context, guest model.Guest) (model.Instance, []model.NetworkID, error) {
	networks := []model.NetworkID{guest.Proxy.Network}
	if router := guest.Proxy.Router; router != "" {
		interfaces, err := s.ports(ctx, map[string]any{"device_id": []model.RouterID{router}, "device_owner": model.RouterInterfaceOwners})
		if err != nil {
			return model.Instance{}, nil, err
		}
		networks = nil
		for _, port := range interfaces {
			networks = append(networks, port.Network)
		}
	}
	filters := map[string]any{"network_id": networks}
	mac, derived := macOf(guest.Address)
	switch {
	case len(networks) == 0:
		// To the server, an empty filter can mean every network of the cloud.
		return model.Instance{}, nil, nil
	case derived:
		filters["mac_address"] = []model.MAC{mac}
	default:
		filters["fixed_ips"] = map[string][]netip.Addr{"ip_address": {guest.Address}}
	}
	ports, err := s.ports(ctx, filters)
	if err != nil || len(ports) != 1 || !slices.Contains(networks, ports[0].Network) || !isID(ports[0].Device) || !isID(ports[0].Project) {
		return model.Instance{}, networks, err
	}
	return model.Instance{ID: ports[0].Device, Project: ports[0].Project}, networks, nil
}

// isID reports whether a text that a tenant may have chosen reaches Nova as it is, in a header.
func isID(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

func (s *Source) ports(ctx context.Context, filters map[string]any) ([]wirePort, error) {
	return rpc.CallForList[wirePort](ctx, s.Client, oslo.Request{
		Topic: rpc.PluginTopic, Method: "get_ports", Version: "1.0", Args: map[string]any{"filters": filters},
	})
}

// macOf returns the MAC from which a link-local address was derived. The server knows no such address.
func macOf(address netip.Addr) (mac model.MAC, derived bool) {
	b := address.As16()
	mac = model.MAC{b[8] ^ 0x02, b[9], b[10], b[13], b[14], b[15]}
	return mac, mac.LinkLocal() == address
}
