// Package lab builds sealed clusters on one machine, with real Open vSwitch daemons and real agent processes.
//
// A [Lab] is a set of networks with [Host]s on them. A [Node] is a host with Open vSwitch, into which [VM]s are
// plugged. A [Cluster] is a lab built from a topology, with Shunt's agents running on each node.
//
// Nothing in a lab has a link or a route to the machine's own network, and nothing is written to its disks.
// Namespaces are held by descriptors, and processes by a pipe, so that all of it ends with the process that made it,
// however that ends. A lab needs root.
package lab

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
)

// The devices of hosts and nodes. Each is wired to the lab's network of that name.
const (
	// ManagementNIC is on every host, in 10.90.0.0/24.
	ManagementNIC = "mgmt"
	// UnderlayNIC is every node's uplink for tunnels.
	UnderlayNIC = "underlay"
	// ExternalNIC is a port of every node's ExternalBridge. It leads to the other nodes and to Lab.Outside.
	ExternalNIC = "ext"
)

// GuestNIC is the device of a VM, and of Lab.Outside.
const GuestNIC = "eth0"

// OutsideAddress is the untagged address of Lab.Outside.
var OutsideAddress = netip.MustParsePrefix("203.0.113.1/24")

const (
	physicalMTU = 1500
	maxHosts    = 254
)

// Lab is a set of hosts and the networks between them.
type Lab struct {
	// Datapath is the one that all nodes use.
	Datapath model.Datapath
	// Outside is a machine on the external network.
	Outside *Namespace
	// Underlay is read by AddNode.
	Underlay Underlay

	// fabric holds a Linux bridge for each network.
	fabric *Host

	mu    sync.Mutex
	hosts []*Host
	// uplinks have their first end in the fabric.
	uplinks []cable
}

// New makes a lab without hosts. It uses the kernel datapath if the kernel has the openvswitch module, and the
// userspace one if not.
func New() (*Lab, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("a lab is made of namespaces, which needs root")
	}
	fabric, err := newHost("fabric")
	if err != nil {
		return nil, err
	}
	l := &Lab{Datapath: OfferedDatapath(), fabric: fabric}
	if err := l.buildNetworks(); err != nil {
		l.Close()
		return nil, fmt.Errorf("build the lab's networks: %w", err)
	}
	return l, nil
}

// OfferedDatapath returns the datapath that a lab would use. It asks for the module's netlink family,
// which makes the kernel load the module if it has it.
func OfferedDatapath() model.Datapath {
	if _, err := netlink.GenlFamilyGet("ovs_datapath"); err != nil {
		return model.UserspaceDatapath
	}
	return model.KernelDatapath
}

// DescribeDatapath names a datapath for people.
func DescribeDatapath(datapath model.Datapath) string {
	if datapath == model.KernelDatapath {
		return "OVS kernel datapath"
	}
	return "OVS userspace datapath"
}

func (l *Lab) buildNetworks() (err error) {
	if err := l.fabric.Sysctl("net/ipv6/conf/default/disable_ipv6", "1"); err != nil {
		return err
	}
	for _, name := range []string{ManagementNIC, UnderlayNIC, ExternalNIC} {
		bridge := &netlink.Bridge{LinkAttrs: linkAttrs(name, physicalMTU), MulticastSnooping: new(false)}
		if err := l.fabric.Netlink.LinkAdd(bridge); err != nil {
			return fmt.Errorf("add bridge %s: %w", name, err)
		}
		if err := l.fabric.SetLinkUp(name); err != nil {
			return err
		}
	}
	// Where br_netfilter is loaded, a bridge would drop malformed packets that a switch passes on.
	if err := l.fabric.filterBridges("0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if l.Outside, err = l.fabric.NewNamespace("outside"); err != nil {
		return err
	}
	if err := l.wire(l.Outside, GuestNIC, ExternalNIC, nil); err != nil {
		return err
	}
	return l.Outside.AddAddress(GuestNIC, OutsideAddress)
}

// wire gives ns a device on one of the lab's networks. If prepare is set, it runs before the device comes up.
func (l *Lab) wire(ns *Namespace, device, network string, prepare func(device string) error) error {
	l.mu.Lock()
	port := fmt.Sprintf("%s%d", network, len(l.uplinks)+1)
	ends := cable{{l.fabric.Namespace, port}, {ns, device}}
	l.uplinks = append(l.uplinks, ends)
	l.mu.Unlock()

	if err := ends.addVeth(physicalMTU, l.Datapath); err != nil {
		return err
	}
	if err := l.fabric.enslave(port, network); err != nil {
		return err
	}
	if prepare != nil {
		if err := prepare(device); err != nil {
			return err
		}
	}
	return ends.setUp()
}

// AddHost adds a host on the management network. The first has the address 10.90.0.1, the next 10.90.0.2.
func (l *Lab) AddHost(name string) (*Host, error) {
	host, err := newHost(name)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	l.hosts = append(l.hosts, host)
	number := len(l.hosts)
	l.mu.Unlock()
	if number > maxHosts {
		return nil, fmt.Errorf("add host %s: a lab holds at most %d", name, maxHosts)
	}
	host.ManagementIP = netip.AddrFrom4([4]byte{10, 90, 0, byte(number)})
	if err := l.wire(host.Namespace, ManagementNIC, ManagementNIC, nil); err != nil {
		return nil, err
	}
	return host, host.AddAddress(ManagementNIC, netip.PrefixFrom(host.ManagementIP, 24))
}

// WriteLogs writes the last lines of output of every process that was started with Start.
func (l *Lab) WriteLogs(w io.Writer, lines int) {
	for _, host := range l.allHosts() {
		for _, process := range host.started() {
			fmt.Fprintf(w, "--- %s\n%s", process, lastLines(process.Log(), lines))
		}
	}
}

// Close ends all of the lab's processes and releases its namespaces.
func (l *Lab) Close() {
	var closing sync.WaitGroup
	for _, host := range l.allHosts() {
		closing.Go(host.close)
	}
	closing.Wait()
}

func (l *Lab) allHosts() []*Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append(slices.Clone(l.hosts), l.fabric)
}
