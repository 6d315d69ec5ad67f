// Package apply makes the kernel hold what a router's plan says: its namespaces, devices, addresses, routes, iptables
// rules, rate limits and daemons.
//
// It reads what is there and writes the difference, so building a router, changing it, adopting it after a restart
// and repairing it are one operation.
package apply

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/ovs"
)

// Node is the machine that routers are built on. It is safe for concurrent use.
type Node struct {
	*namespace.Node
	compiler plan.Compiler
	settings *model.RouterSettings
	log      *slog.Logger

	// background counts announcements and watches.
	background  sync.WaitGroup
	unannounced unannounced
	onHAState   func(model.RouterID, model.HAState)
	onMetering  func(model.RouterID)
	packetLog   PacketLog
	// helpers has each plan.HelperUse that the kernel has been found to have.
	helpers   sync.Map
	allocator *allocator
	// floating has a lock for each floating namespace, and floatingMu guards the map.
	floating   map[string]*sync.Mutex
	floatingMu sync.Mutex
}

// NewNode checks that the programs which every router needs are installed. It changes nothing. compiler is the one
// that makes the plans. The node closes db.
func NewNode(compiler plan.Compiler, db *ovs.DB, log *slog.Logger) (*Node, error) {
	settings := compiler.Settings
	node, err := namespace.NewNode(namespace.Settings{OVS: settings.OVS, UseVeth: settings.UseVeth, KillScripts: settings.Daemons.KillScripts}, db)
	if err != nil {
		return nil, fmt.Errorf("routers need iptables: %w", err)
	}
	return &Node{
		Node: node, compiler: compiler, settings: settings, log: log,
		allocator: newAllocator(settings.StateDir), floating: map[string]*sync.Mutex{},
	}, nil
}

// OnHAState must be called before an HA router is applied. hear is then told of each such router's state, and of each
// change, on a goroutine of that router's. The last that it hears is HANone.
func (n *Node) OnHAState(hear func(model.RouterID, model.HAState)) { n.onHAState = hear }

// Close waits for address announcements and watches, which end with the context of the Diff that began them.
func (n *Node) Close() {
	n.background.Wait()
	n.DB.Close()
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

// PortsChanged receives a value when ChangedDevices may have something to say.
func (n *Node) PortsChanged() <-chan struct{} { return n.DB.Changed() }

// ChangedDevices names the router devices whose ports have changed since it was last called. One is true if its port
// has been deleted or made anew, by the agent or by anyone else.
func (n *Node) ChangedDevices() (lost map[string]bool) {
	lost = map[string]bool{}
	for name := range n.DB.TakeChanges().Interfaces {
		_, present := n.DB.Interface(name)
		if id, isPeer := strings.CutPrefix(name, namespace.VethPeerPrefix); isPeer {
			for _, prefix := range portPrefixes {
				lost[prefix+id] = lost[prefix+id] || !present
			}
		} else if isRouterDevice(name) {
			lost[name] = lost[name] || !present || namespace.ExistsOutside(name)
		}
	}
	return lost
}

// RemoveStrayPorts deletes router ports whose devices are in no router's namespace.
func (n *Node) RemoveStrayPorts(ctx context.Context) error {
	return n.Node.RemoveStrayPorts(ctx, isRouterDevice, n.log)
}
