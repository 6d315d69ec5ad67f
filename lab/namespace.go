package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is a network namespace on a host: the host's own, a VM's or a router's.
type Namespace struct {
	Name string
	// Netlink reaches the namespace's links, addresses, routes, qdiscs and conntrack table.
	Netlink *netlink.Handle

	host   *Host
	handle netns.NsHandle
	closed sync.Once
}

// NewNamespace makes a network namespace that has only a loopback device.
func (h *Host) NewNamespace(name string) (*Namespace, error) {
	var handle netns.NsHandle
	if err := onSpareThread(func() (err error) {
		handle, err = netns.New()
		return err
	}); err != nil {
		return nil, fmt.Errorf("make namespace %s: %w", name, err)
	}
	ns, err := h.adopt(name, handle)
	if err != nil {
		return nil, err
	}
	return ns, ns.initialize()
}

// OpenNamespace opens a namespace that `ip netns` lists on the host, such as a router's.
func (h *Host) OpenNamespace(name string) (*Namespace, error) {
	handle, err := netns.GetFromPath(h.Path("/run/netns/" + name))
	if err != nil {
		return nil, fmt.Errorf("open namespace %s on %s: %w", name, h.Name, err)
	}
	return h.adopt(name, handle)
}

func (h *Host) adopt(name string, handle netns.NsHandle) (*Namespace, error) {
	ns := &Namespace{Name: name, host: h, handle: handle}
	if err := ns.Do(func() (err error) {
		ns.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE, unix.NETLINK_NETFILTER)
		return err
	}); err != nil {
		_ = handle.Close()
		return nil, fmt.Errorf("open netlink in %s: %w", name, err)
	}
	h.onClose(ns.Close)
	return ns, nil
}

// Close lets go of the namespace before the lab does. Sockets that are open in it keep it alive.
func (n *Namespace) Close() {
	n.closed.Do(func() {
		n.Netlink.Close()
		// A closed handle would send its requests to the machine's own namespace.
		n.Netlink = nil
		_ = n.handle.Close()
	})
}

// initialize sets what a new namespace would otherwise inherit from the machine, and makes IPv6 addresses usable
// at once.
func (n *Namespace) initialize() error {
	for _, key := range []string{
		"net/ipv4/ip_forward", "net/ipv4/conf/all/rp_filter", "net/ipv4/conf/default/rp_filter",
		"net/ipv6/conf/default/accept_dad",
	} {
		if err := n.Sysctl(key, "0"); err != nil {
			return err
		}
	}
	return n.SetLinkUp("lo")
}

// onSpareThread runs f on a thread that ends with it, so that f may change the thread's namespaces.
func onSpareThread(f func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread cannot end, and /proc/self shows its namespaces. While it is held, f gets another.
		defer runtime.UnlockOSThread()
		result <- onSpareThread(f)
	}()
	return <-result
}

// Do runs f in the network namespace. Sockets that f opens stay there; goroutines that it starts are not in it.
func (n *Namespace) Do(f func() error) error {
	return onSpareThread(func() error {
		if err := netns.Set(n.handle); err != nil {
			return fmt.Errorf("enter namespace %s: %w", n.Name, err)
		}
		return f()
	})
}

// Enter is like Do, but f also sees the host's files, and processes that it starts belong to the host. The host's
// /proc has no "self" for f.
func (n *Namespace) Enter(f func() error) error {
	return n.Do(func() error {
		if err := n.host.join(); err != nil {
			return fmt.Errorf("enter host %s: %w", n.host.Name, err)
		}
		return f()
	})
}

// Sysctl sets a kernel parameter of the namespace, named by its path such as "net/ipv4/ip_forward".
func (n *Namespace) Sysctl(key, value string) error {
	return n.Do(func() error { return os.WriteFile(filepath.Join("/proc/sys", key), []byte(value), 0) })
}

// Dial connects from the namespace, and fits http.Transport.DialContext. The address must be numeric.
func (n *Namespace) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return n.DialWith(ctx, new(net.Dialer), network, address)
}

// DialWith is Dial with a dialer's options, such as a source address.
func (n *Namespace) DialWith(ctx context.Context, dialer *net.Dialer, network, address string) (conn net.Conn, err error) {
	// A name would be resolved, and perhaps dialled, by other goroutines: from the machine's own network.
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		host = address
	}
	if _, err := netip.ParseAddr(host); err != nil {
		return nil, fmt.Errorf("dial %q from %s: the address must be numeric", address, n.Name)
	}
	err = n.Do(func() (err error) {
		conn, err = dialer.DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen is net.Listen in the namespace, for plain TCP rather than Multipath TCP.
func (n *Namespace) Listen(network, address string) (listener net.Listener, err error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	err = n.Do(func() (err error) {
		listener, err = config.Listen(context.Background(), network, address)
		return err
	})
	return listener, err
}

// ListenPacket is net.ListenPacket in the namespace. Networks such as "ip4:icmp" and "ip4:tcp" give raw sockets.
func (n *Namespace) ListenPacket(network, address string) (conn net.PacketConn, err error) {
	err = n.Do(func() (err error) {
		conn, err = net.ListenPacket(network, address)
		return err
	})
	return conn, err
}

// ListenFrames opens a packet socket that sends and receives whole Ethernet frames on a device.
func (n *Namespace) ListenFrames(device string) (conn *packet.Conn, err error) {
	link, err := n.Link(device)
	if err != nil {
		return nil, err
	}
	err = n.Do(func() (err error) {
		conn, err = packet.Listen(&net.Interface{Index: link.Attrs().Index, Name: device}, packet.Raw, unix.ETH_P_ALL, nil)
		return err
	})
	return conn, err
}
