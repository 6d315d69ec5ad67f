package dhcp

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

type wireNetwork struct {
	ID       model.NetworkID   `json:"id"`
	Name     model.Name        `json:"name"`
	Project  string            `json:"project_id"`
	AdminUp  *bool             `json:"admin_state_up"`
	MTU      uint16            `json:"mtu"`
	Subnets  []wireSubnet      `json:"subnets"`
	Remote   []wireSubnet      `json:"non_local_subnets"`
	Ports    []json.RawMessage `json:"ports"`
	Segments []struct {
		ID     string `json:"id"`
		Number uint32 `json:"segmentation_id"`
	} `json:"segments"`
}

type wireSubnet struct {
	ID          string       `json:"id"`
	DHCP        *bool        `json:"enable_dhcp"`
	CIDR        string       `json:"cidr"`
	Gateway     string       `json:"gateway_ip"`
	Nameservers []string     `json:"dns_nameservers"`
	AddressMode model.RAMode `json:"ipv6_address_mode"`
	RAMode      model.RAMode `json:"ipv6_ra_mode"`
	Segment     string       `json:"segment_id"`
	Pool        string       `json:"subnetpool_id"`
	Routes      []struct {
		Destination string `json:"destination"`
		NextHop     string `json:"nexthop"`
	} `json:"host_routes"`
}

type wirePort struct {
	ID       model.PortID    `json:"id"`
	Network  model.NetworkID `json:"network_id"`
	Project  string          `json:"project_id"`
	Revision int64           `json:"revision_number"`
	Created  string          `json:"created_at"`
	MAC      string          `json:"mac_address"`
	Owner    string          `json:"device_owner"`
	Device   string          `json:"device_id"`
	FixedIPs []wireFixedIP   `json:"fixed_ips"`
	Options  []struct {
		Name    string `json:"opt_name"`
		Value   string `json:"opt_value"`
		Version int    `json:"ip_version"`
	} `json:"extra_dhcp_opts"`
	Names []struct {
		Address  string `json:"ip_address"`
		Hostname string `json:"hostname"`
		FQDN     string `json:"fqdn"`
	} `json:"dns_assignment"`
}

type wireFixedIP struct {
	Subnet  string `json:"subnet_id"`
	Address string `json:"ip_address,omitempty"`
}

// info is a network without its ports. It is never changed in place.
type info struct {
	// invalid says why the rest is not set.
	invalid error
	name    model.Name
	project string
	adminUp bool
	mtu     int
	// local and remote have the subnets with DHCP, and enabled says of every subnet whether it is among them.
	local, remote []model.DHCPSubnet
	enabled       map[string]bool
	// segments has the VLAN or VNI of each segment by its ID. That of a flat one is zero.
	segments map[string]uint32
}

// decodeNetwork fails only if it cannot tell which network is meant.
func decodeNetwork(text json.RawMessage) (*wireNetwork, *info, error) {
	// A field of the wrong type does not keep the id from being decoded.
	w := new(wireNetwork)
	err := json.Unmarshal(text, w)
	if errID := rpc.CheckIDs(w.ID); errID != nil {
		return nil, nil, fmt.Errorf("read a network: %w", cmp.Or(err, errID))
	}
	if err == nil && (w.AdminUp == nil || w.Subnets == nil || w.Ports == nil) {
		err = errors.New("admin_state_up, subnets or ports is missing")
	}
	if err != nil {
		return w, &info{invalid: err}, nil
	}
	n := &info{name: w.Name, project: w.Project, adminUp: *w.AdminUp, mtu: int(w.MTU), enabled: map[string]bool{}, segments: map[string]uint32{}}
	for _, segment := range w.Segments {
		n.segments[segment.ID] = segment.Number
	}
	var errLocal, errRemote error
	n.local, errLocal = n.decodeSubnets(w.Subnets)
	n.remote, errRemote = n.decodeSubnets(w.Remote)
	if err := cmp.Or(errLocal, errRemote); err != nil {
		return w, &info{invalid: err}, nil
	}
	return w, n, nil
}

func (n *info) decodeSubnets(wires []wireSubnet) (subnets []model.DHCPSubnet, err error) {
	for _, w := range wires {
		if err := rpc.CheckIDs(w.ID); err != nil || w.DHCP == nil {
			return nil, fmt.Errorf("a subnet: %w", cmp.Or(err, errors.New("enable_dhcp is missing")))
		}
		n.enabled[w.ID] = *w.DHCP
		if !*w.DHCP {
			continue
		}
		subnet, err := w.decode()
		if err != nil {
			return nil, fmt.Errorf("subnet %s: %w", w.ID, err)
		}
		subnets = append(subnets, subnet)
	}
	slices.SortFunc(subnets, func(a, b model.DHCPSubnet) int { return strings.Compare(a.ID, b.ID) })
	return subnets, nil
}

func (w wireSubnet) decode() (model.DHCPSubnet, error) {
	s := model.DHCPSubnet{ID: w.ID, Segment: w.Segment, Delegated: w.Pool == "prefix_delegation"}
	var err error
	if s.Prefix, err = rpc.ParsePrefix(w.CIDR); err != nil {
		return s, err
	}
	if s.Prefix.Addr().Is6() {
		s.AddressMode, s.RAMode = w.AddressMode, w.RAMode
	}
	var errs []error
	// address reads one of the subnet's own IP version.
	address := func(text string) netip.Addr {
		addr, err := rpc.ParseAddr(text)
		if err == nil && addr.Is4() != s.Prefix.Addr().Is4() {
			err = fmt.Errorf("%s is of another IP version", addr)
		}
		errs = append(errs, err)
		return addr
	}
	if w.Gateway != "" {
		s.Gateway = address(w.Gateway)
	}
	for _, text := range w.Nameservers {
		s.Nameservers = append(s.Nameservers, address(text))
	}
	for _, route := range w.Routes {
		destination, err := rpc.ParsePrefix(route.Destination)
		s.Routes, errs = append(s.Routes, model.Route{Destination: destination, NextHop: address(route.NextHop)}), append(errs, err)
	}
	return s, errors.Join(errs...)
}

// decodePort returns what it could read of the port's identity even with an error.
func decodePort(text json.RawMessage) (w wirePort, _ *model.DHCPPort, err error) {
	if err := errors.Join(json.Unmarshal(text, &w), rpc.CheckIDs(string(w.ID), string(w.Network))); err != nil {
		return w, nil, err
	}
	p := &model.DHCPPort{ID: w.ID, Owner: w.Owner, Device: w.Device}
	if p.MAC, err = rpc.ParseMAC(w.MAC); err != nil {
		return w, nil, err
	}
	if w.FixedIPs == nil {
		return w, nil, errors.New("fixed_ips is missing")
	}
	p.Created, _ = time.Parse(time.RFC3339, w.Created) // Without it, ports are told apart by their IDs.
	for _, fixed := range w.FixedIPs {
		a := model.DHCPAddress{Subnet: fixed.Subnet}
		if a.Address, err = rpc.ParseAddr(fixed.Address); err != nil {
			return w, nil, err
		}
		for _, name := range w.Names {
			if name.Address == fixed.Address {
				a.Hostname, a.FQDN = name.Hostname, name.FQDN
			}
		}
		p.Addresses = append(p.Addresses, a)
	}
	for _, option := range w.Options {
		family := model.IPv4
		if option.Version == 6 {
			family = model.IPv6
		}
		p.Options = append(p.Options, model.DHCPOption{Family: family, Name: option.Name, Value: option.Value})
	}
	return w, p, nil
}

// segmentName is model.DHCPServer's Segment.
func segmentName(number uint32) string {
	if number == 0 {
		return "None"
	}
	return strconv.FormatUint(uint64(number), 10)
}
