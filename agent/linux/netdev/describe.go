package netdev

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Describe returns the devices, addresses, neighbours and routes of a namespace, for people. With an error it returns
// what it could read.
func Describe(handle *netlink.Handle) (string, error) {
	links, errLinks := Consistent(handle.LinkList)
	addresses, errAddresses := Consistent(func() ([]netlink.Addr, error) { return handle.AddrList(nil, netlink.FAMILY_ALL) })
	neighbours, errNeighbours := Consistent(func() ([]netlink.Neigh, error) { return handle.NeighList(0, unix.AF_UNSPEC) })
	routes, errRoutes := Consistent(func() ([]netlink.Route, error) { return handle.RouteList(nil, netlink.FAMILY_ALL) })

	var text strings.Builder
	names := map[int]string{}
	for _, link := range links {
		a := link.Attrs()
		names[a.Index] = a.Name
		fmt.Fprintf(&text, "link %d %s type %s address %s mtu %d flags %s state %s", a.Index, a.Name, link.Type(), a.HardwareAddr, a.MTU, a.Flags, a.OperState)
		if s := a.Statistics; s != nil {
			fmt.Fprintf(&text, " rx %d dropped %d tx %d dropped %d", s.RxPackets, s.RxDropped, s.TxPackets, s.TxDropped)
		}
		text.WriteString("\n")
	}
	for _, address := range addresses {
		fmt.Fprintf(&text, "address %s dev %s\n", address.IPNet, names[address.LinkIndex])
	}
	for _, n := range neighbours {
		if n.IP != nil && n.State != netlink.NUD_NOARP {
			fmt.Fprintf(&text, "neighbour %s dev %s lladdr %s state %#x\n", n.IP, names[n.LinkIndex], n.HardwareAddr, n.State)
		}
	}
	for _, route := range routes {
		fmt.Fprintf(&text, "route %s dev %s proto %s metric %d", route.Dst, names[route.LinkIndex], route.Protocol, route.Priority)
		if route.Gw != nil {
			fmt.Fprintf(&text, " via %s", route.Gw)
		}
		for _, hop := range route.MultiPath {
			fmt.Fprintf(&text, " nexthop via %s dev %s", hop.Gw, names[hop.LinkIndex])
		}
		text.WriteString("\n")
	}
	return text.String(), errors.Join(errLinks, errAddresses, errNeighbours, errRoutes)
}
