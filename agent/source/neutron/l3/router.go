package l3

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// wireRouter is an element of the reply to sync_routers.
type wireRouter struct {
	ID          string     `json:"id"`
	Name        model.Name `json:"name"`
	AdminUp     *bool      `json:"admin_state_up"`
	HA          bool       `json:"ha"`
	Distributed bool       `json:"distributed"`
	SNAT        *bool      `json:"enable_snat"`
	NDPProxy    bool       `json:"enable_ndp_proxy"`
	GatewayInfo struct {
		Policy string `json:"qos_policy_id"`
	} `json:"external_gateway_info"`
	Gateway     *wireRouterPort  `json:"gw_port"`
	Interfaces  []wireRouterPort `json:"_interfaces"`
	FloatingIPs []wireFloatingIP `json:"_floatingips"`
	// Forwarders are the floating IPs that have port forwardings.
	Forwarders []wireFloatingIP `json:"_pf_floatingips"`
	Routes     []struct{ Destination, NextHop string }

	HAPort   *wireRouterPort `json:"_ha_interface"`
	HAState  string          `json:"_ha_state"`
	VRID     uint8           `json:"ha_vr_id"`
	Priority uint8           `json:"priority"`

	SNATHost  string           `json:"gw_port_host"`
	SNATPorts []wireRouterPort `json:"_snat_router_interfaces"`
	// AgentGateways are this node's, on every external network.
	AgentGateways []wireRouterPort `json:"_floatingip_agent_interfaces"`
}

type wireRouterPort struct {
	ID       string `json:"id"`
	Network  string `json:"network_id"`
	MAC      string `json:"mac_address"`
	AdminUp  bool   `json:"admin_state_up"`
	Status   string `json:"status"`
	MTU      int    `json:"mtu"`
	FixedIPs []struct {
		Subnet string `json:"subnet_id"`
		IP     string `json:"ip_address"`
	} `json:"fixed_ips"`
	Subnets      []wireSubnet      `json:"subnets"`
	ExtraSubnets []wireSubnet      `json:"extra_subnets"`
	Scopes       map[string]string `json:"address_scopes"`
}

type wireSubnet struct {
	ID          string       `json:"id"`
	CIDR        string       `json:"cidr"`
	Gateway     string       `json:"gateway_ip"`
	Nameservers []string     `json:"dns_nameservers"`
	RAMode      model.RAMode `json:"ipv6_ra_mode"`
}

// undelegated is the prefix of a subnet that waits for IPv6 prefix delegation.
const undelegated = "::/64"

type wireFloatingIP struct {
	ID      string                 `json:"id"`
	Address string                 `json:"floating_ip_address"`
	FixedIP string                 `json:"fixed_ip_address"`
	Scope   string                 `json:"fixed_ip_address_scope"`
	Status  model.FloatingIPStatus `json:"status"`
	Policy  string                 `json:"qos_policy_id"`

	// The rest is set on a distributed router. Destination is where the port is migrating to.
	Host        string `json:"host"`
	Destination string `json:"dest_host"`
	Central     bool   `json:"dvr_snat_bound"`
}

// routerDecoder checks every value of a router on its way into the model.
type routerDecoder struct {
	host string
	mode model.AgentMode
	// forwardings are by floating IP, and limits by QoS policy.
	forwardings map[string][]model.PortForwarding
	limits      map[string]model.RateLimits
	// skip is told of a part that is left out. Tenants can store routes and name servers that cannot be used, and
	// one of those must not freeze the rest of their router.
	skip func(error)
}

func (d routerDecoder) router(w *wireRouter) (*model.Router, error) {
	if w.AdminUp == nil {
		return nil, errors.New("admin_state_up is missing")
	}
	r := &model.Router{ID: model.RouterID(w.ID), Name: w.Name, AdminUp: *w.AdminUp, HA: w.HA, Distributed: w.Distributed}
	r.Services.NDPProxy = w.NDPProxy
	var err error
	if r.Interfaces, err = d.ports(w.Interfaces); err != nil {
		return nil, fmt.Errorf("interface %w", err)
	}
	if w.Gateway != nil {
		if r.Gateway, err = d.externalPort(w.Gateway); err != nil {
			return nil, fmt.Errorf("gateway: %w", err)
		}
		r.Gateway.SNAT, r.Gateway.Limits = w.SNAT == nil || *w.SNAT, d.limits[w.GatewayInfo.Policy]
	}
	if r.VRRP, err = d.vrrp(w); err != nil {
		return nil, fmt.Errorf("HA port: %w", err)
	}
	if w.Distributed {
		if err := d.distribute(w, r); err != nil {
			return nil, err
		}
	}
	for _, wire := range slices.Concat(w.FloatingIPs, w.Forwarders) {
		f, err := d.floatingIP(wire)
		if err != nil {
			return nil, fmt.Errorf("floating IP %.64q: %w", wire.ID, err)
		}
		// One with port forwardings is in both lists.
		listed := slices.ContainsFunc(r.FloatingIPs, func(other model.FloatingIP) bool { return other.ID == f.ID })
		served := true
		if r.Distributed {
			f.Placement, served = d.place(wire, r)
		}
		if served && !listed && (f.FixedIP.IsValid() || f.Forwardings != nil) {
			r.FloatingIPs = append(r.FloatingIPs, f)
		}
	}
	slices.SortFunc(r.FloatingIPs, func(a, b model.FloatingIP) int { return a.Address.Compare(b.Address) })
	for _, wire := range w.Routes {
		destination, errDestination := rpc.ParsePrefix(wire.Destination)
		nextHop, errNextHop := rpc.ParseAddr(wire.NextHop)
		if errDestination != nil || errNextHop != nil || destination.Addr().Is4() != nextHop.Is4() {
			d.skip(fmt.Errorf("route to %.64q through %.64q", wire.Destination, wire.NextHop))
			continue
		}
		r.Routes = append(r.Routes, model.Route{Destination: destination, NextHop: nextHop})
	}
	slices.SortFunc(r.Routes, func(a, b model.Route) int {
		return cmp.Or(a.Destination.Compare(b.Destination), a.NextHop.Compare(b.NextHop))
	})
	return r, nil
}

func (d routerDecoder) ports(wires []wireRouterPort) ([]model.RouterPort, error) {
	var ports []model.RouterPort
	for _, wire := range wires {
		p, err := d.port(&wire)
		if err != nil {
			return nil, fmt.Errorf("%.64q: %w", wire.ID, err)
		}
		ports = append(ports, p)
	}
	slices.SortFunc(ports, func(a, b model.RouterPort) int { return strings.Compare(string(a.ID), string(b.ID)) })
	return ports, nil
}

func (d routerDecoder) externalPort(w *wireRouterPort) (*model.Gateway, error) {
	p, err := d.port(w)
	if err != nil {
		return nil, err
	}
	g := &model.Gateway{RouterPort: p}
	for _, subnet := range w.ExtraSubnets {
		prefix, err := rpc.ParsePrefix(subnet.CIDR)
		if err != nil {
			return nil, err
		}
		if subnet.CIDR != undelegated {
			g.ExtraSubnets = append(g.ExtraSubnets, prefix)
		}
	}
	return g, nil
}

func (d routerDecoder) port(w *wireRouterPort) (model.RouterPort, error) {
	p := model.RouterPort{ID: model.PortID(w.ID), Network: model.NetworkID(w.Network), MTU: w.MTU, AdminUp: w.AdminUp}
	var errMAC, errScope4, errScope6 error
	p.MAC, errMAC = model.ParseMAC(w.MAC)
	p.ScopeIPv4, errScope4 = parseScope(w.Scopes["4"])
	p.ScopeIPv6, errScope6 = parseScope(w.Scopes["6"])
	if err := errors.Join(rpc.CheckIDs(w.ID, w.Network), errMAC, errScope4, errScope6); err != nil {
		return p, err
	}
	if p.MAC.IsMulticast() {
		return p, fmt.Errorf("%s is a group address", p.MAC)
	}
	if p.MTU != 0 && (p.MTU < 68 || p.MTU > 65535) {
		return p, fmt.Errorf("MTU %d is out of range", p.MTU)
	}
	for _, fixed := range w.FixedIPs {
		i := slices.IndexFunc(w.Subnets, func(s wireSubnet) bool { return s.ID == fixed.Subnet })
		if i < 0 {
			return p, fmt.Errorf("subnet %.64q is missing", fixed.Subnet)
		}
		if w.Subnets[i].CIDR == undelegated {
			continue
		}
		subnet, errSubnet := d.subnet(w.Subnets[i])
		ip, errIP := rpc.ParseAddr(fixed.IP)
		if err := errors.Join(errSubnet, errIP); err != nil {
			return p, err
		}
		if model.FamilyOf(ip) != model.FamilyOf(subnet.Prefix.Addr()) {
			return p, fmt.Errorf("%s cannot be in subnet %s", ip, subnet.Prefix)
		}
		p.Addresses = append(p.Addresses, netip.PrefixFrom(ip, subnet.Prefix.Bits()))
		if !slices.ContainsFunc(p.Subnets, func(s model.Subnet) bool { return s.Prefix == subnet.Prefix }) {
			p.Subnets = append(p.Subnets, subnet)
		}
	}
	return p, nil
}

func (d routerDecoder) subnet(w wireSubnet) (s model.Subnet, err error) {
	if s.Prefix, err = rpc.ParsePrefix(w.CIDR); err != nil {
		return s, err
	}
	if w.Gateway != "" {
		if s.Gateway, err = rpc.ParseAddr(w.Gateway); err != nil || s.Gateway.Is4() != s.Prefix.Addr().Is4() {
			return s, fmt.Errorf("%.64q cannot be the gateway of %s", w.Gateway, s.Prefix)
		}
	}
	switch s.RAMode = w.RAMode; s.RAMode {
	case model.RANone, model.RASLAAC, model.RAStateless, model.RAStateful:
	default:
		return s, fmt.Errorf("unknown ipv6_ra_mode %.64q", w.RAMode)
	}
	for _, text := range w.Nameservers {
		if server, err := rpc.ParseAddr(text); err != nil {
			d.skip(fmt.Errorf("name server %.64q", text))
		} else {
			s.Nameservers = append(s.Nameservers, server)
		}
	}
	return s, nil
}

func (d routerDecoder) floatingIP(w wireFloatingIP) (model.FloatingIP, error) {
	f := model.FloatingIP{ID: model.FloatingIPID(w.ID), Status: w.Status, Limits: d.limits[w.Policy]}
	var errAddress, errScope, errFixed error
	f.Address, errAddress = parseIPv4(w.Address)
	f.FixedScope, errScope = parseScope(w.Scope)
	if w.FixedIP != "" {
		f.FixedIP, errFixed = parseIPv4(w.FixedIP)
	} else {
		f.Forwardings = d.forwardings[w.ID]
	}
	return f, errors.Join(rpc.CheckIDs(w.ID), errAddress, errScope, errFixed)
}

func parseScope(id string) (model.AddressScope, error) {
	if id == "" {
		return "", nil
	}
	return model.AddressScope(id), rpc.CheckIDs(id)
}

func parseIPv4(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil || !addr.Is4() {
		return netip.Addr{}, fmt.Errorf("%.64q is not an IPv4 address", text)
	}
	return addr, nil
}
