// Package apply makes the kernel hold what a router's plan says: its namespaces, devices, addresses, routes, iptables
// rules, rate limits and daemons.
//
// It reads what is there and writes the difference, so building a router, changing it, adopting it after a restart
// and repairing it are one operation.
package apply

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs"
)

// Node is the machine that routers are built on. It is safe for concurrent use.
type Node struct {
	compiler plan.Compiler
	settings *model.RouterSettings
	db       *ovs.DB
	log      *slog.Logger
	ipv6     bool
	families []model.Family
	daemons  daemon.Supervisor

	// plugging is held for reading while a new internal port is outside its namespace.
	plugging sync.RWMutex
	// background counts announcements and watches.
	background  sync.WaitGroup
	unannounced unannounced
	onHAState   func(model.RouterID, model.HAState)
	allocator   *allocator
	// floating has a lock for each floating namespace, and floatingMu guards the map.
	floating   map[string]*sync.Mutex
	floatingMu sync.Mutex
}

// NewNode checks that the programs which every router needs are installed. It changes nothing. compiler is the one
// that makes the plans. The node closes db.
func NewNode(compiler plan.Compiler, db *ovs.DB, log *slog.Logger) (*Node, error) {
	settings := compiler.Settings
	families := sysctl.Families()
	if err := iptables.Probe(families); err != nil {
		return nil, fmt.Errorf("routers need iptables: %w", err)
	}
	return &Node{
		compiler: compiler, settings: settings, db: db, log: log,
		families: families, ipv6: slices.Contains(families, model.IPv6), daemons: daemon.Supervisor{KillScripts: settings.Daemons.KillScripts},
		allocator: newAllocator(settings.StateDir), floating: map[string]*sync.Mutex{},
	}, nil
}

// OnHAState must be called before an HA router is applied. hear is then told of each such router's state, and of each
// change, on a goroutine of that router's. The last that it hears is HANone.
func (n *Node) OnHAState(hear func(model.RouterID, model.HAState)) { n.onHAState = hear }

// Close waits for address announcements and watches, which end with the context of the Diff that began them.
func (n *Node) Close() {
	n.background.Wait()
	n.db.Close()
}

// Routers lists the routers that have a namespace.
func (n *Node) Routers() ([]model.RouterID, error) {
	names, err := netns.List()
	if err != nil {
		return nil, err
	}
	var ids []model.RouterID
	for _, name := range names {
		for _, prefix := range []string{model.NamespacePrefix, model.SNATNamespacePrefix} {
			if id, ok := strings.CutPrefix(name, prefix); ok && plan.CheckID(model.RouterID(id)) == nil {
				ids = append(ids, model.RouterID(id))
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// Hung returns an error while ovsdb-server has stopped answering. It may be called from any goroutine.
func (n *Node) Hung() error {
	// The connection is made when a router needs it, so its absence says nothing.
	if err := n.db.Err(); errors.Is(err, ovs.ErrHung) {
		return err
	}
	return nil
}

// PortsChanged receives a value when ChangedDevices may have something to say.
func (n *Node) PortsChanged() <-chan struct{} { return n.db.Changed() }

// ChangedDevices names the router devices whose ports have changed since it was last called. One is true if its port
// has been deleted or made anew, by the agent or by anyone else.
func (n *Node) ChangedDevices() (lost map[string]bool) {
	lost = map[string]bool{}
	for name := range n.db.TakeChanges().Interfaces {
		_, present := n.db.Interface(name)
		if id, isPeer := strings.CutPrefix(name, vethPeerPrefix); isPeer {
			for _, prefix := range portPrefixes {
				lost[prefix+id] = lost[prefix+id] || !present
			}
		} else if isRouterDevice(name) {
			lost[name] = lost[name] || !present || existsOutside(name)
		}
	}
	return lost
}

// RemoveStrayPorts deletes router ports whose devices are in no router's namespace. A reboot leaves them behind:
// OVSDB survives it, and namespaces do not.
func (n *Node) RemoveStrayPorts(ctx context.Context) error {
	if err := n.db.Connect(ctx); err != nil {
		return err
	}
	n.plugging.Lock()
	defer n.plugging.Unlock()
	var txn ovs.Txn
	for _, iface := range n.db.Interfaces() {
		if iface.Bridge == n.settings.OVS.IntegrationBridge && iface.Type == internalPort &&
			isRouterDevice(iface.Name) && iface.PortID() != "" && existsOutside(iface.Name) {
			n.log.Info("removing a port that belongs to no router", "device", iface.Name, "port", iface.PortID())
			txn.DeletePort(iface)
		}
	}
	if txn.Empty() {
		return nil
	}
	return n.db.Apply(ctx, &txn)
}
