package l3

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

const (
	vpnAgentTopic  = "ipsec_agent"
	vpnPluginTopic = "ipsec_driver"
)

// vpnEndpoint has the host in its topic, and again as the server.
func (s *Source) vpnEndpoint() oslo.Endpoint {
	return oslo.Endpoint{Topic: vpnAgentTopic + "." + s.node.Host, Server: s.node.Host, Version: "1.0", Methods: map[string]oslo.Method{
		"vpnservice_updated": oslo.Handle(func(ctx context.Context, a struct{ Router *struct{ ID model.RouterID } }) error {
			if a.Router == nil {
				s.notify(ctx, model.RouterNotice{FullSync: true})
				return nil
			}
			return s.changed(ctx, a.Router.ID)
		}),
	}}
}

type wireVPNService struct {
	ID          model.VPNServiceID  `json:"id"`
	Router      model.RouterID      `json:"router_id"`
	AdminUp     bool                `json:"admin_state_up"`
	Status      model.VPNStatus     `json:"status"`
	Connections []wireVPNConnection `json:"ipsec_site_connections"`
}

type wireVPNConnection struct {
	ID           model.VPNConnectionID `json:"id"`
	Name         model.Name            `json:"name"`
	AdminUp      bool                  `json:"admin_state_up"`
	Status       model.VPNStatus       `json:"status"`
	LocalAddress string                `json:"external_ip"`
	LocalID      string                `json:"local_id"`
	LocalSubnets []string              `json:"local_cidrs"`
	PeerAddress  string                `json:"peer_address"`
	PeerID       string                `json:"peer_id"`
	PeerSubnets  []string              `json:"peer_cidrs"`
	Key          model.Secret          `json:"psk"`
	Initiator    string                `json:"initiator"`
	DPDAction    string                `json:"dpd_action"`
	DPDInterval  int32                 `json:"dpd_interval"`
	DPDTimeout   int32                 `json:"dpd_timeout"`
	IKE          wireVPNPolicy         `json:"ikepolicy"`
	IPsec        wireVPNPolicy         `json:"ipsecpolicy"`
}

// wireVPNPolicy has the fields of both kinds of policy.
type wireVPNPolicy struct {
	Encryption    string `json:"encryption_algorithm"`
	Integrity     string `json:"auth_algorithm"`
	Group         string `json:"pfs"`
	Lifetime      int32  `json:"lifetime_value"`
	Version       string `json:"ike_version"`
	Negotiation   string `json:"phase1_negotiation_mode"`
	Protocol      string `json:"transform_protocol"`
	Encapsulation string `json:"encapsulation_mode"`
}

// addVPNs gives the routers their connections. The server answers only for the whole node. A router with a service that
// cannot be read becomes invalid, and so keeps the tunnels that it has.
func (s *Source) addVPNs(ctx context.Context, routers []*model.Router) error {
	// A node that only routes for its own ports has no gateway, and must not depend on the plugin.
	needed := slices.ContainsFunc(routers, func(r *model.Router) bool { return !r.Distributed || r.HostsSNAT })
	if !s.node.Extensions.VPN || !needed && !s.vpnRecords.outdated.Load() {
		return nil
	}
	raw, outdated, err := s.vpnServices(ctx)
	if err != nil {
		return err
	}
	for _, r := range routers {
		r.VPNOutdated = outdated
	}
	recorded := map[model.RouterID]vpnStatuses{}
	for _, text := range raw {
		// A field of the wrong type does not keep the router's id from being decoded.
		var w wireVPNService
		err := json.Unmarshal(text, &w)
		if errID := rpc.CheckIDs(w.Router); errID != nil {
			return fmt.Errorf("get_vpn_services_on_host returned a service without a router: %w", errID)
		}
		i := slices.IndexFunc(routers, func(r *model.Router) bool { return r.ID == w.Router && r.Invalid == nil })
		if i < 0 {
			continue
		}
		connections, errDecode := w.connections()
		if err := errors.Join(err, errDecode); err != nil {
			routers[i] = &model.Router{ID: w.Router, Invalid: fmt.Errorf("read its VPN service: %w", err)}
			continue
		}
		routers[i].VPNConnections = append(routers[i].VPNConnections, connections...)
		recorded[w.Router] = w.addStatuses(recorded[w.Router])
	}
	for _, r := range routers {
		s.vpnRecords.fetched(r.ID, recorded[r.ID])
	}
	return nil
}

// vpnServices falls back on the last answer if the plugin raises an error. One tenant's text can make it do so for the whole
// node, and must not hold up the routers of others.
func (s *Source) vpnServices(ctx context.Context) (services []json.RawMessage, outdated bool, err error) {
	services, err = rpc.CallForList[json.RawMessage](ctx, s.Client, oslo.Request{
		Topic: vpnPluginTopic, Method: "get_vpn_services_on_host", Version: "1.0", Args: map[string]string{"host": s.node.Host},
	})
	if _, raised := errors.AsType[*oslo.RemoteError](err); raised {
		s.Log.Warn("the plugin vpnaas cannot list this node's services, so VPNs stay as they are; a / in a peer_id or local_id has that effect", "error", err)
		s.vpnRecords.outdated.Store(true)
		if last := s.vpnRecords.services.Load(); last != nil {
			services = *last
		}
		return services, true, nil
	}
	if err != nil {
		return nil, false, fmt.Errorf("ask the service plugin vpnaas: %w", err)
	}
	s.vpnRecords.services.Store(&services)
	if s.vpnRecords.outdated.Swap(false) {
		s.notify(ctx, model.RouterNotice{FullSync: true})
	}
	return services, false, nil
}

func (w *wireVPNService) connections() (connections []model.VPNConnection, err error) {
	if w.Connections == nil {
		return nil, errors.New("it has no list of connections")
	}
	for _, c := range w.Connections {
		local, errLocal := vpnEnd(c.LocalAddress, c.LocalID, c.LocalSubnets)
		peer, errPeer := vpnEnd(c.PeerAddress, c.PeerID, c.PeerSubnets)
		if err := errors.Join(rpc.CheckIDs(w.ID), rpc.CheckIDs(c.ID)); err != nil {
			return nil, err
		}
		if len(c.LocalSubnets) == 0 || len(c.PeerSubnets) == 0 {
			return nil, fmt.Errorf("connection %s has no subnets on one side", c.ID)
		}
		var fault string
		if err := cmp.Or(errLocal, errPeer); err != nil {
			fault = err.Error()
		}
		connections = append(connections, model.VPNConnection{
			ID: c.ID, Name: c.Name, Service: w.ID, AdminUp: w.AdminUp && c.AdminUp, Fault: fault,
			Local: local, Peer: peer, Key: c.Key, Passive: c.Initiator == "response-only",
			IKE: model.IKEPolicy{
				VPNProposal: c.IKE.proposal(), Version: map[string]int{"v1": 1, "v2": 2}[c.IKE.Version], Aggressive: c.IKE.Negotiation == "aggressive",
			},
			IPsec: model.IPsecPolicy{VPNProposal: c.IPsec.proposal(), AH: c.IPsec.Protocol == "ah", Transport: c.IPsec.Encapsulation == "transport"},
			DPD:   model.DeadPeerDetection{Action: c.DPDAction, Interval: seconds(c.DPDInterval), Timeout: seconds(c.DPDTimeout)},
		})
	}
	return connections, nil
}

// vpnEnd leaves out what it cannot read. The connection is then not built, and its other subnets stay closed.
func vpnEnd(address, id string, subnets []string) (end model.VPNEnd, err error) {
	end.ID = id
	end.Address, _ = rpc.ParseAddr(address) // The connection's check misses it.
	for _, text := range subnets {
		// The API keeps a length as it was typed, which netip may refuse.
		first, length, _ := strings.Cut(text, "/")
		addr, errAddr := rpc.ParseAddr(first)
		bits, errBits := strconv.Atoi(length)
		if subnet := netip.PrefixFrom(addr, bits); errAddr == nil && errBits == nil && subnet.IsValid() {
			end.Subnets = append(end.Subnets, subnet.Masked())
		} else {
			err = fmt.Errorf("%.64q is not a subnet", text)
		}
	}
	return end, err
}

func (p wireVPNPolicy) proposal() model.VPNProposal {
	return model.VPNProposal{Encryption: p.Encryption, Integrity: p.Integrity, Group: p.Group, Lifetime: seconds(p.Lifetime)}
}

func seconds(count int32) time.Duration { return time.Duration(count) * time.Second }
