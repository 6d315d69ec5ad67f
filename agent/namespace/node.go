// Package namespace compares a network namespace with what it should hold, and writes the difference. It has what the
// appliers of routers and of DHCP servers have in common: ports on the integration bridge, addresses, sysctls, iptables
// rules and daemons.
package namespace

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"shunt/agent/linux/daemon"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
)

// Settings says how namespaces are plugged, and how their daemons are signalled.
type Settings struct {
	OVS model.OVSSettings
	// UseVeth plugs through veth pairs instead of internal ports.
	UseVeth     bool
	KillScripts string
}

// Node is the machine that namespaces are built on. It is safe for concurrent use.
type Node struct {
	DB *ovs.DB
	// Families are the IP versions that the node has.
	Families []model.Family
	Daemons  daemon.Supervisor

	settings Settings
	// plugging is held for reading while a new internal port is outside its namespace.
	plugging sync.RWMutex
}

// NewNode checks that iptables is installed. It changes nothing.
func NewNode(settings Settings, db *ovs.DB) (*Node, error) {
	families := sysctl.Families()
	if err := iptables.Probe(families); err != nil {
		return nil, err
	}
	return &Node{DB: db, Families: families, Daemons: daemon.Supervisor{KillScripts: settings.KillScripts}, settings: settings}, nil
}

// HasIPv6 reports whether a new device gets IPv6.
func (n *Node) HasIPv6() bool { return slices.Contains(n.Families, model.IPv6) }

// Hung returns an error while ovsdb-server has stopped answering. It may be called from any goroutine.
func (n *Node) Hung() error {
	// The connection is made when a namespace needs it, so its absence says nothing.
	if err := n.DB.Err(); errors.Is(err, ovs.ErrHung) {
		return err
	}
	return nil
}

// Unwired reports whether the device has a port that the L2 agent has not put on a network.
func (n *Node) Unwired(device string) bool {
	if n.settings.UseVeth {
		device = VethPeer(device)
	}
	iface, plugged := n.DB.Interface(device)
	return plugged && !OnNetwork(iface)
}

// OnNetwork reports whether the L2 agent has given a port its network's VLAN.
func OnNetwork(iface vswitch.Interface) bool {
	return iface.Port.Tag != 0 && iface.Port.Tag != model.DeadVLAN
}

// RemoveStrayPorts deletes those of the caller's own internal ports whose devices are in no namespace. A reboot leaves
// them behind: OVSDB survives it, and namespaces do not.
func (n *Node) RemoveStrayPorts(ctx context.Context, own func(device string) bool, log *slog.Logger) error {
	if err := n.DB.Connect(ctx); err != nil {
		return err
	}
	n.plugging.Lock()
	defer n.plugging.Unlock()
	var txn ovs.Txn
	for _, iface := range n.DB.Interfaces() {
		if iface.Bridge == n.settings.OVS.IntegrationBridge && iface.Type == internalPort &&
			own(iface.Name) && iface.PortID() != "" && ExistsOutside(iface.Name) {
			log.Info("removing a port whose namespace is gone", "device", iface.Name, "port", iface.PortID())
			txn.DeletePort(iface)
		}
	}
	if txn.Empty() {
		return nil
	}
	return n.DB.Apply(ctx, &txn)
}
