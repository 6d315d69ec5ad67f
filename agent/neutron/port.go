package neutron

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

type wirePort struct {
	Network  string   `json:"network_id"`
	MAC      string   `json:"mac_address"`
	AdminUp  *bool    `json:"admin_state_up"`
	Owner    string   `json:"device_owner"`
	Status   string   `json:"status"`
	Groups   []string `json:"security_group_ids"`
	FixedIPs []versioned[struct {
		IP     string `json:"ip_address"`
		Subnet string `json:"subnet_id"`
	}] `json:"fixed_ips"`
	Pairs []versioned[struct {
		MAC string `json:"mac_address"`
		IP  string `json:"ip_address"`
	}] `json:"allowed_address_pairs"`
	Security *versioned[struct {
		Enabled *bool `json:"port_security_enabled"`
	}] `json:"security"`
	Policy              string                        `json:"qos_policy_id"`
	NetworkPolicy       string                        `json:"qos_network_policy_id"`
	Bindings            []versioned[wireBinding]      `json:"bindings"`
	DistributedBindings []versioned[wireBinding]      `json:"distributed_bindings"`
	Levels              []versioned[wireBindingLevel] `json:"binding_levels"`
}

// port is a port anywhere in the cloud, as this node sees it.
type port struct {
	model.Port
	// local says that the port is to be wired if it is plugged here. Only then is Segment set.
	local bool
	// rebinding says that the port would be local, but has no segment while the server binds it anew. That happens to
	// a port in use whenever its profile or its host is changed, as in a migration or a router's failover.
	rebinding bool
	// host is that of the active binding.
	host string
	// active says that the server's status is ACTIVE.
	active bool
	// policy is the QoS policy that applies. subnets is sorted, and set only for a distributed router's interface.
	policy  string
	subnets []string
	// parent says that the port has a trunk, and bindsSubports that the subports are to be bound to this node.
	parent, bindsSubports bool
}

// decodePort may return both a port and an error, if all that it had to leave out only would have allowed more.
func decodePort(o object, host string) (*port, error) {
	var w wirePort
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, err
	}
	if err := errors.Join(checkIDs(w.Network), checkIDs(w.Groups...)); err != nil {
		return nil, err
	}
	if w.AdminUp == nil {
		return nil, errors.New("admin_state_up is missing")
	}
	mac, err := parseMAC(w.MAC)
	if err != nil {
		return nil, err
	}
	p := &port{active: w.Status == "ACTIVE", policy: w.policy(), Port: model.Port{
		ID:           model.PortID(o.id),
		Network:      model.NetworkID(w.Network),
		MAC:          mac,
		Owner:        w.Owner,
		AdminUp:      *w.AdminUp,
		PortSecurity: w.Security == nil || w.Security.Data.Enabled == nil || *w.Security.Data.Enabled,
	}}
	for _, id := range slices.Sorted(slices.Values(w.Groups)) {
		p.Groups = append(p.Groups, model.GroupID(id))
	}
	for _, fixed := range w.FixedIPs {
		ip, err := parseAddr(fixed.Data.IP)
		if err != nil {
			return nil, err
		}
		p.IPs = append(p.IPs, ip)
		if p.Distributed() && !slices.Contains(p.subnets, fixed.Data.Subnet) {
			p.subnets = append(p.subnets, fixed.Data.Subnet)
		}
	}
	slices.Sort(p.subnets)
	slices.SortFunc(p.IPs, netip.Addr.Compare)
	if err := w.bind(p, host); err != nil {
		return nil, err
	}
	p.AddressPairs, err = w.addressPairs()
	return p, err
}

func (w *wirePort) addressPairs() (pairs []model.AddressPair, skipped error) {
	for _, pair := range w.Pairs {
		mac, errMAC := parseMAC(pair.Data.MAC)
		prefix, errIP := parsePrefix(pair.Data.IP)
		if err := errors.Join(errMAC, errIP); err != nil {
			skipped = fmt.Errorf("address pair: %w", err)
			continue
		}
		pairs = append(pairs, model.AddressPair{MAC: mac, Prefix: prefix})
	}
	slices.SortFunc(pairs, func(a, b model.AddressPair) int {
		if order := a.Prefix.Compare(b.Prefix); order != 0 {
			return order
		}
		return a.MAC.Compare(b.MAC)
	})
	return pairs, skipped
}
