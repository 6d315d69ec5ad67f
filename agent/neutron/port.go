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
	AdminUp  bool     `json:"admin_state_up"`
	Owner    string   `json:"device_owner"`
	Status   string   `json:"status"`
	Groups   []string `json:"security_group_ids"`
	FixedIPs []versioned[struct {
		IP string `json:"ip_address"`
	}] `json:"fixed_ips"`
	Pairs []versioned[struct {
		MAC string `json:"mac_address"`
		IP  string `json:"ip_address"`
	}] `json:"allowed_address_pairs"`
	Security *versioned[struct {
		Enabled *bool `json:"port_security_enabled"`
	}] `json:"security"`
	Bindings []versioned[wireBinding]      `json:"bindings"`
	Levels   []versioned[wireBindingLevel] `json:"binding_levels"`
}

type wireBinding struct {
	Host   string `json:"host"`
	Status string `json:"status"`
	// Profile is JSON inside a string.
	Profile string `json:"profile"`
}

type wireBindingLevel struct {
	Host    string `json:"host"`
	Level   int    `json:"level"`
	Segment *versioned[struct {
		Type            model.NetworkType `json:"network_type"`
		PhysicalNetwork string            `json:"physical_network"`
		ID              model.SegmentID   `json:"segmentation_id"`
	}] `json:"segment"`
}

// port is a port anywhere in the cloud, as this node sees it.
type port struct {
	model.Port
	// local says that the port is to be wired if it is plugged here. Only then is Segment set.
	local bool
	// host is that of the active binding.
	host string
	// active says that the server's status is ACTIVE.
	active bool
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
	mac, err := model.ParseMAC(w.MAC)
	if err != nil {
		return nil, err
	}
	p := &port{active: w.Status == "ACTIVE", Port: model.Port{
		ID:           model.PortID(o.id),
		Network:      model.NetworkID(w.Network),
		MAC:          mac,
		Owner:        w.Owner,
		AdminUp:      w.AdminUp,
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
	}
	slices.SortFunc(p.IPs, netip.Addr.Compare)
	if err := w.bind(p, host); err != nil {
		return nil, err
	}
	p.AddressPairs, err = w.addressPairs()
	return p, err
}

func (w *wirePort) addressPairs() (pairs []model.AddressPair, skipped error) {
	for _, pair := range w.Pairs {
		mac, errMAC := model.ParseMAC(pair.Data.MAC)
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

// bind decides whether p belongs on host. Two kinds of port do although they are bound elsewhere: one whose VM is
// migrating here, which must be wired before the VM resumes, and Neutron's own, of which HA routers have a copy on
// every one of their nodes.
func (w *wirePort) bind(p *port, host string) error {
	i := slices.IndexFunc(w.Bindings, func(b versioned[wireBinding]) bool { return b.Data.Status == "ACTIVE" })
	if i < 0 {
		return nil
	}
	binding := w.Bindings[i].Data
	p.host = binding.Host
	if p.host != host && binding.migratingTo() != host && !p.NetworkOwned() {
		return nil
	}
	level := w.bottomLevel(host)
	if level == nil {
		level = w.bottomLevel(p.host)
	}
	if level == nil || level.Segment == nil {
		return nil
	}
	p.Segment, p.local = model.Segment(level.Segment.Data), true
	return checkSegment(p.Segment)
}

func (b wireBinding) migratingTo() string {
	var profile struct {
		Host string `json:"migrating_to"`
	}
	if json.Unmarshal([]byte(b.Profile), &profile) != nil {
		return ""
	}
	return profile.Host
}

// bottomLevel is the level nearest to the host. With hierarchical binding, the others are the fabric's business.
func (w *wirePort) bottomLevel(host string) *wireBindingLevel {
	var bottom *wireBindingLevel
	for _, level := range w.Levels {
		if level.Data.Host == host && (bottom == nil || level.Data.Level > bottom.Level) {
			bottom = &level.Data
		}
	}
	return bottom
}

// checkSegment lets unknown types pass, so that the agent can say why it does not wire the port.
func checkSegment(s model.Segment) error {
	const maxVLAN, maxVNI = 4094, 1<<24 - 1
	if s.Type == model.NetworkVLAN && (s.ID < 1 || s.ID > maxVLAN) || s.Type == model.NetworkVXLAN && s.ID > maxVNI {
		return fmt.Errorf("%s segment id %d is out of range", s.Type, s.ID)
	}
	return nil
}
