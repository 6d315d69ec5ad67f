package cache

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

type wirePort struct {
	Name     model.Name                   `json:"name"`
	Network  string                       `json:"network_id"`
	MAC      string                       `json:"mac_address"`
	AdminUp  *bool                        `json:"admin_state_up"`
	Owner    string                       `json:"device_owner"`
	Device   string                       `json:"device_id"`
	Project  string                       `json:"project_id"`
	Status   string                       `json:"status"`
	Groups   []string                     `json:"security_group_ids"`
	FixedIPs []rpc.Versioned[wireAddress] `json:"fixed_ips"`
	Pairs    []rpc.Versioned[wireAddress] `json:"allowed_address_pairs"`
	Security *rpc.Versioned[struct {
		Enabled *bool `json:"port_security_enabled"`
	}] `json:"security"`
	Policy              string                            `json:"qos_policy_id"`
	NetworkPolicy       string                            `json:"qos_network_policy_id"`
	Bindings            []rpc.Versioned[wireBinding]      `json:"bindings"`
	DistributedBindings []rpc.Versioned[wireBinding]      `json:"distributed_bindings"`
	Levels              []rpc.Versioned[wireBindingLevel] `json:"binding_levels"`
	Hints               json.RawMessage                   `json:"hints"`
}

// wireAddress is a fixed IP, with Subnet, or an address pair, with MAC.
type wireAddress struct {
	IP     string `json:"ip_address"`
	Subnet string `json:"subnet_id"`
	MAC    string `json:"mac_address"`
}

func unwrap[T any](objects []rpc.Versioned[T]) (values []T) {
	for _, o := range objects {
		values = append(values, o.Data)
	}
	return values
}

// Port is a port anywhere in the cloud, as this node sees it.
type Port struct {
	model.Port
	Name model.Name
	// Local says that the port is to be wired if it is plugged here. Only then is Segment set.
	Local bool
	// Rebinding says that the port would be local, but has no segment while the server binds it anew. That happens to
	// a port in use whenever its profile or its host is changed, as in a migration or a router's failover.
	Rebinding bool
	// Host is that of the active binding.
	Host string
	// Device is the VM of a port that is local, or being rebound. Its ID is a tenant's text.
	Device model.Instance
	// Project is set if the port is local, or being rebound.
	Project string
	// Active says that the server's status is ACTIVE.
	Active bool
	// Policy is the QoS policy that applies. SubnetIDs is sorted.
	Policy    string
	SubnetIDs []string
	// Parent says that the port has a trunk, and BindsSubports that the subports are to be bound to this node.
	Parent, BindsSubports bool
	// hinted says that the port came in a version that has hints.
	hinted bool
}

// DecodePort may return both a port and an error, if all that it had to leave out only would have allowed more.
func DecodePort(o rpc.Object, host string) (*Port, error) {
	var w wirePort
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	if err := errors.Join(rpc.CheckIDs(w.Network), rpc.CheckIDs(w.Groups...)); err != nil {
		return nil, err
	}
	if w.AdminUp == nil {
		return nil, errors.New("admin_state_up is missing")
	}
	mac, err := rpc.ParseMAC(w.MAC)
	if err != nil {
		return nil, err
	}
	p := &Port{Name: w.Name, Active: w.Status == "ACTIVE", Policy: w.policy(), Port: model.Port{
		ID:           model.PortID(o.ID),
		Network:      model.NetworkID(w.Network),
		MAC:          mac,
		Owner:        w.Owner,
		AdminUp:      *w.AdminUp,
		PortSecurity: w.Security == nil || w.Security.Data.Enabled == nil || *w.Security.Data.Enabled,
	}}
	p.TxSteering, p.hinted = decodeTxSteering(w.Hints), rpc.ReleaseOf(o.Version) >= model.Release2023_2
	for _, id := range slices.Sorted(slices.Values(w.Groups)) {
		p.Groups = append(p.Groups, model.GroupID(id))
	}
	if p.IPs, p.SubnetIDs, err = decodeFixedIPs(unwrap(w.FixedIPs)); err != nil {
		return nil, err
	}
	if err := w.bind(p, host); err != nil {
		return nil, err
	}
	if p.Local || p.Rebinding {
		p.Project = w.Project
	}
	if p.BelongsToVM() && (p.Local || p.Rebinding) && w.Device != "" {
		p.Device = model.Instance{ID: w.Device, Project: w.Project}
	}
	p.AddressPairs, err = decodePairs(unwrap(w.Pairs))
	return p, err
}

// decodeTxSteering takes a hint that it cannot read for none, as the stock agent does.
func decodeTxSteering(text json.RawMessage) model.TxSteering {
	var (
		// Hints is JSON inside a string.
		w rpc.Versioned[struct {
			Hints string `json:"hints"`
		}]
		hints struct {
			OVS struct {
				Config struct {
					Steering model.TxSteering `json:"tx-steering"`
				} `json:"other_config"`
			} `json:"openvswitch"`
		}
	)
	if len(text) == 0 || json.Unmarshal(text, &w) != nil || json.Unmarshal([]byte(w.Data.Hints), &hints) != nil || !hints.OVS.Config.Steering.Valid() {
		return ""
	}
	return hints.OVS.Config.Steering
}

// keepHints is for the push in Zed's version. The server pushes the same change in its own too, before or after it.
func keepHints(former, next *Port) *Port {
	if next.hinted || next.TxSteering == former.TxSteering {
		return next
	}
	kept := *next
	kept.TxSteering = former.TxSteering
	return &kept
}

func decodeFixedIPs(wires []wireAddress) (ips []netip.Addr, subnets []string, err error) {
	for _, fixed := range wires {
		ip, err := rpc.ParseAddr(fixed.IP)
		if err != nil {
			return nil, nil, err
		}
		ips, subnets = append(ips, ip), append(subnets, fixed.Subnet)
	}
	slices.SortFunc(ips, netip.Addr.Compare)
	slices.Sort(subnets)
	return ips, slices.Compact(subnets), nil
}

func decodePairs(wires []wireAddress) (pairs []model.AddressPair, skipped error) {
	for _, pair := range wires {
		mac, errMAC := rpc.ParseMAC(pair.MAC)
		prefix, errIP := rpc.ParsePrefix(pair.IP)
		if err := errors.Join(errMAC, errIP); err != nil {
			skipped = fmt.Errorf("address pair: %w", err)
			continue
		}
		pairs = append(pairs, model.AddressPair{MAC: mac, Prefix: prefix})
	}
	slices.SortFunc(pairs, func(a, b model.AddressPair) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), a.MAC.Compare(b.MAC))
	})
	return pairs, skipped
}
