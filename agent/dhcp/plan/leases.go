package plan

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
)

// Client is the port that may lease an address.
type Client struct {
	MAC model.MAC
	// ID is empty unless the port has the option client-id.
	ID string
}

// Leases is dnsmasq's file of leases.
type Leases struct {
	// ServerID is the server's DUID. It is empty until dnsmasq has served IPv6.
	ServerID string
	All      []Lease
}

// Lease is an address that dnsmasq has given out. Until it ends or is released, no other client gets that address.
type Lease struct {
	Address netip.Addr
	// Holder is the client's MAC for IPv4, and its IAID for IPv6. ClientID is "*" if it has sent none.
	Holder, ClientID string
	line             string
}

// SameAs reports whether both give one address to one client.
func (l Lease) SameAs(other Lease) bool {
	return l.Address == other.Address && l.Holder == other.Holder && l.ClientID == other.ClientID
}

// ParseLeases skips what is no lease, such as a line that dnsmasq is just writing.
func ParseLeases(text string) (leases Leases) {
	for line := range strings.Lines(text) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(line, "\n"):
		case len(fields) == 2 && fields[0] == "duid":
			leases.ServerID = fields[1]
		case len(fields) == 5:
			if addr, err := netip.ParseAddr(fields[2]); err == nil {
				leases.All = append(leases.All, Lease{addr, fields[1], fields[4], line})
			}
		}
	}
	return leases
}

// Reassigned returns the IPv6 addresses that an earlier version of HostsFile gave to another MAC. Their leases do not
// say whose they are.
func (s *Server) Reassigned(hosts string) (addrs []netip.Addr) {
	for line := range strings.Lines(hosts) {
		fields := strings.Split(strings.TrimSpace(line), ",")
		// The fields of a client identifier, which may look like anything, come before the name.
		for _, field := range slices.Backward(fields) {
			if strings.HasPrefix(field, "set:") {
				continue
			}
			addr, err := netip.ParseAddr(strings.Trim(field, "[]"))
			if err != nil {
				break
			}
			if client, known := s.Clients[addr]; known && addr.Is6() && !strings.EqualFold(fields[0], client.MAC.String()) {
				addrs = append(addrs, addr)
			}
		}
	}
	return addrs
}

// Stale returns the leases in the server's subnets whose ports are gone, or have those addresses no more.
func (s *Server) Stale(leases Leases) []Lease {
	return slices.DeleteFunc(slices.Clone(leases.All), func(l Lease) bool {
		return s.backs(l) || !slices.ContainsFunc(s.Subnets, func(p netip.Prefix) bool { return p.Contains(l.Address) })
	})
}

func (s *Server) backs(l Lease) bool {
	client, known := s.Clients[l.Address]
	// An InfiniBand client is known only by its identifier.
	return known && (l.Address.Is6() || l.Holder == client.MAC.String() || client.ID != "" && bytes.Equal(clientIDBytes(client.ID), clientIDBytes(l.ClientID)))
}

// InitialLeases returns the file that dnsmasq is to start with. It has a lease for every IPv4 address, or dnsmasq
// would refuse to renew those that another server has granted. One for IPv6 cannot be made up, and can only be kept.
func (s *Server) InitialLeases(old Leases, reassigned []netip.Addr) string {
	var text strings.Builder
	for _, addr := range slices.SortedFunc(maps.Keys(s.Clients), netip.Addr.Compare) {
		if addr.Is4() {
			// It has no end until it is renewed.
			fmt.Fprintf(&text, "0 %s %s * *\n", s.Clients[addr].MAC, addr)
		}
	}
	if old.ServerID != "" {
		fmt.Fprintln(&text, "duid", old.ServerID)
	}
	for _, l := range old.All {
		if l.Address.Is6() && s.backs(l) && !slices.Contains(reassigned, l.Address) {
			text.WriteString(l.line)
		}
	}
	return text.String()
}
