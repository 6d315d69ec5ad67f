package lab

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"time"

	"shunt/agent/model"
)

// The bridges of a node.
const (
	// IntegrationBridge is where VMs are plugged.
	IntegrationBridge = "br-int"
	// ExternalBridge holds ExternalNIC. It is the bridge to name in bridge_mappings.
	ExternalBridge = "br-ex"
)

const (
	ovsDatabase = StateDir + "/conf.db"
	ovsSocket   = "/run/openvswitch/db.sock"
)

// Node is a host that runs Open vSwitch, with its sockets in the usual places.
type Node struct {
	*Host
	Datapath model.Datapath
	// LocalIP is the node's tunnel address.
	LocalIP netip.Addr
	// TunnelDevice is the device that holds LocalIP.
	TunnelDevice string
	// OVSDB and VSwitchd are the current ovsdb-server and ovs-vswitchd.
	OVSDB, VSwitchd *Process

	lab *Lab
}

// AddNode adds a host with Open vSwitch, a tunnel address and an external bridge. All tunnel addresses must be in one
// /24, or /64 for IPv6. Given the zero address, the host at 10.90.0.N gets 10.91.0.N.
func (l *Lab) AddNode(ctx context.Context, name string, localIP netip.Addr) (*Node, error) {
	return l.addNode(ctx, name, localIP, l.Underlay)
}

func (l *Lab) addNode(ctx context.Context, name string, localIP netip.Addr, underlay Underlay) (*Node, error) {
	host, err := l.AddHost(name)
	if err != nil {
		return nil, err
	}
	if !localIP.IsValid() {
		localIP = netip.AddrFrom4([4]byte{10, 91, 0, host.ManagementIP.As4()[3]})
	}
	n := &Node{Host: host, Datapath: l.Datapath, LocalIP: localIP, lab: l}
	if _, err := n.Run(ctx, "ovsdb-tool", "create", ovsDatabase); err != nil {
		return nil, fmt.Errorf("%w (is openvswitch-switch installed?)", err)
	}
	if err := n.StartOVSDB(ctx); err != nil {
		return nil, err
	}
	if err := n.StartVSwitchd(ctx); err != nil {
		return nil, err
	}
	if err := l.wire(n.Namespace, ExternalNIC, ExternalNIC, n.silence); err != nil {
		return nil, err
	}
	if err := n.addBridge(ctx, ExternalBridge, ExternalNIC); err != nil {
		return nil, err
	}
	return n, n.addUnderlay(ctx, underlay)
}

func (n *Node) addBridge(ctx context.Context, bridge, uplink string) error {
	_, err := n.Run(ctx, "ovs-vsctl", "add-br", bridge,
		"--", "set", "Bridge", bridge, "datapath_type="+string(n.Datapath), "--", "add-port", bridge, uplink)
	return err
}

// StartOVSDB starts ovsdb-server, after it was stopped or killed, and waits until it answers.
func (n *Node) StartOVSDB(ctx context.Context) (err error) {
	n.OVSDB, err = n.Start("ovsdb-server", "ovsdb-server", ovsDatabase, "--pidfile", "-vsyslog:off",
		"--remote=punix:"+ovsSocket, "--remote=db:Open_vSwitch,Open_vSwitch,manager_options")
	if err != nil {
		return err
	}
	return Await(ctx, func() error {
		if err := n.OVSDB.Exited(); err != nil {
			return err
		}
		if _, err := os.Stat(n.Path(ovsSocket)); err != nil {
			return err
		}
		_, err := n.Run(ctx, "ovs-vsctl", "--no-wait", "init")
		return err
	})
}

// StartVSwitchd starts ovs-vswitchd, after it was stopped or killed, and waits until it has built its bridges.
func (n *Node) StartVSwitchd(ctx context.Context) (err error) {
	if n.VSwitchd, err = n.Start("ovs-vswitchd", "ovs-vswitchd", "--pidfile", "-vsyslog:off"); err != nil {
		return err
	}
	return Await(ctx, func() error {
		if err := n.VSwitchd.Exited(); err != nil {
			return err
		}
		// After a change, ovs-vsctl returns only once ovs-vswitchd has caught up with the database.
		_, err := n.Run(ctx, "ovs-vsctl", "--timeout=5", "set", "Open_vSwitch", ".",
			fmt.Sprint("external_ids:lab-start=", time.Now().UnixNano()))
		return err
	})
}

// RestartOVSDB stops ovsdb-server and starts it again.
func (n *Node) RestartOVSDB(ctx context.Context) error {
	if err := n.OVSDB.Stop(ctx); err != nil {
		return err
	}
	return n.StartOVSDB(ctx)
}

// EmptyCache is a command for ovs-appctl that removes every cached flow. It stops the threads that install them first,
// unlike "revalidator/purge", with which OVS 3.1 aborts if one of them is at work.
const EmptyCache = "upcall/enable-megaflows"

// RestartVSwitchd stops ovs-vswitchd and starts it again, which loses every OpenFlow flow.
func (n *Node) RestartVSwitchd(ctx context.Context) error {
	if err := n.VSwitchd.Stop(ctx); err != nil {
		return err
	}
	return n.StartVSwitchd(ctx)
}
