package apply

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/backoff"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// announcementPauses come before each round. There are several because a port's flows follow its VLAN, and because
// Linux neighbours ignore an update within a second of the last.
var announcementPauses = []time.Duration{0, 2 * time.Second, 2 * time.Second, 4 * time.Second}

var broadcast = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// An announcer is a router's device that has addresses to announce.
type announcer struct{ namespace, device string }

// unannounced holds the addresses that wait for their devices' ports to be wired.
type unannounced struct {
	mu sync.Mutex
	of set.Index[announcer, netip.Addr]
}

// add reports whether these are the device's first addresses to wait.
func (u *unannounced) add(a announcer, addrs []netip.Addr) (first bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	first = u.of[a] == nil
	for _, addr := range addrs {
		u.of.Add(addr, a)
	}
	return first
}

func (u *unannounced) take(a announcer) []netip.Addr {
	u.mu.Lock()
	defer u.mu.Unlock()
	defer delete(u.of, a)
	return slices.Collect(maps.Keys(u.of[a]))
}

// announce tells the device's neighbours, in the background, that addrs are now here. It begins once the L2 agent has
// wired the device's port, which passes nothing until then.
func (n *Node) announce(ctx context.Context, namespace, device string, addrs []netip.Addr) {
	a := announcer{namespace, device}
	if len(addrs) == 0 || !n.unannounced.add(a, addrs) {
		return
	}
	n.background.Go(func() {
		n.awaitWiring(ctx, device)
		addrs := n.unannounced.take(a)
		for _, pause := range announcementPauses {
			if ctx.Err() != nil || !backoff.Sleep(ctx, pause) {
				return
			}
			err := announceOnce(namespace, device, addrs)
			if errors.Is(err, fs.ErrNotExist) || errors.As(err, new(netlink.LinkNotFoundError)) {
				return
			}
			if err != nil {
				n.log.Warn("cannot announce new addresses", "namespace", namespace, "device", device, "error", err)
			}
		}
	})
}

// awaitWiring returns when the device's port is wired or gone, or ctx has ended.
func (n *Node) awaitWiring(ctx context.Context, device string) {
	pause := backoff.Backoff{Min: 25 * time.Millisecond, Max: time.Second}
	for n.DB.Connect(ctx) != nil || n.Unwired(device) {
		if !pause.Wait(ctx) {
			return
		}
	}
}

func announceOnce(name, device string, addrs []netip.Addr) error {
	ns, err := netns.Open(name)
	if err != nil {
		return err
	}
	defer ns.Close()
	link, err := ns.LinkByName(device)
	if err != nil {
		return err
	}
	have, err := answersFor(ns, link)
	if err != nil {
		return err
	}
	// An address may have moved on since, and announcing it would take its traffic back.
	byFamily := map[model.Family][]netip.Addr{}
	for _, address := range have {
		if addr := address.Addr(); slices.Contains(addrs, addr) {
			byFamily[model.FamilyOf(addr)] = append(byFamily[model.FamilyOf(addr)], addr)
		}
	}
	attrs := link.Attrs()
	iface := &net.Interface{Index: attrs.Index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}
	return ns.Do(func() error {
		errs := []error{sendGratuitousARPs(iface, byFamily[model.IPv4])}
		for _, addr := range byFamily[model.IPv6] {
			errs = append(errs, sendNeighborAdvertisement(iface, addr))
		}
		return errors.Join(errs...)
	})
}

// answersFor returns the link's own addresses, those that it publishes and, for an agent gateway, what it leads to routers.
func answersFor(ns *netns.Namespace, link netlink.Link) ([]netip.Prefix, error) {
	addresses, err := namespace.Addresses(ns, link, false)
	if err == nil && facesExternalNetwork(link.Attrs().Name) {
		var published []netip.Addr
		published, err = publishedOn(ns, link)
		for _, address := range published {
			addresses = append(addresses, netip.PrefixFrom(address, address.BitLen()))
		}
	}
	if err != nil || !strings.HasPrefix(link.Attrs().Name, model.AgentGatewayPrefix) {
		return addresses, err
	}
	routes, err := netdev.Consistent(func() ([]netlink.Route, error) { return ns.RouteList(nil, netlink.FAMILY_V4) })
	for _, route := range routes {
		if route.Dst != nil && route.Gw != nil && route.LinkIndex != link.Attrs().Index {
			addresses = append(addresses, netdev.Prefix(route.Dst))
		}
	}
	return addresses, err
}

// sendGratuitousARPs sends a request and a reply for each address, since some equipment heeds only one of the two.
func sendGratuitousARPs(iface *net.Interface, addrs []netip.Addr) error {
	if len(addrs) == 0 {
		return nil
	}
	client, err := arp.Dial(iface)
	if err != nil {
		return err
	}
	defer client.Close()
	for _, addr := range addrs {
		for operation, target := range map[arp.Operation]net.HardwareAddr{arp.OperationRequest: broadcast, arp.OperationReply: iface.HardwareAddr} {
			packet, err := arp.NewPacket(operation, iface.HardwareAddr, addr, target, addr)
			if err != nil {
				return err
			}
			if err := client.WriteTo(packet, broadcast); err != nil {
				return err
			}
		}
	}
	return nil
}

// sendNeighborAdvertisement uses a bare socket: package net caches devices by name across all namespaces.
func sendNeighborAdvertisement(iface *net.Interface, addr netip.Addr) error {
	message, err := ndp.MarshalMessage(&ndp.NeighborAdvertisement{
		Router: true, Override: true, TargetAddress: addr,
		Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Target, Addr: iface.HardwareAddr}},
	})
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, ndp.HopLimit); err != nil {
		return err
	}
	allNodes := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(iface.Index)}
	err = unix.Sendto(fd, message, 0, allNodes)
	if errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENETUNREACH) {
		return nil // IPv6 is still starting on a new device. The next round will do.
	}
	return err
}
