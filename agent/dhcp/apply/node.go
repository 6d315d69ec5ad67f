// Package apply makes the node hold what a network's DHCP plan says: its namespace, devices, addresses, routes,
// iptables rules, dnsmasq and metadata proxy.
//
// It reads what is there and writes the difference, so building a server, changing it, adopting it after a restart
// and repairing it are one operation.
package apply

import (
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/ovs"
)

// Node is the machine that DHCP servers run on. It is safe for concurrent use.
type Node struct {
	*namespace.Node
	settings    *model.DHCPSettings
	log         *slog.Logger
	reloadsTags func() bool
}

// NewNode checks that iptables is installed. It changes nothing. The caller closes db.
func NewNode(settings *model.DHCPSettings, db *ovs.DB, log *slog.Logger) (*Node, error) {
	node, err := namespace.NewNode(namespace.Settings{OVS: settings.OVS, UseVeth: settings.UseVeth, KillScripts: settings.Daemons.KillScripts}, db)
	if err != nil {
		return nil, fmt.Errorf("DHCP servers need iptables: %w", err)
	}
	return &Node{node, settings, log, sync.OnceValue(reloadsTags)}, nil
}

// Networks lists those that have a namespace or a folder. A reboot leaves only the folders.
func (n *Node) Networks() ([]model.NetworkID, error) {
	names, err := netns.List()
	if err != nil {
		return nil, err
	}
	var ids []model.NetworkID
	for _, name := range names {
		if id, ok := strings.CutPrefix(name, model.DHCPNamespacePrefix); ok {
			ids = append(ids, model.NetworkID(id))
		}
	}
	for _, folder := range n.folders("*") {
		ids = append(ids, model.NetworkID(filepath.Base(folder)))
	}
	slices.Sort(ids)
	return slices.DeleteFunc(slices.Compact(ids), func(id model.NetworkID) bool { return plan.CheckID(id) != nil }), nil
}

// folders returns those of the networks whose IDs match a pattern.
func (n *Node) folders(pattern string) (paths []string) {
	for _, segment := range []string{"", "[0-9]*", "None"} {
		// The pattern is well formed. What cannot be read fails when it is written.
		files, _ := fs.Glob(os.DirFS(n.settings.ConfigDir), filepath.Join(segment, pattern, plan.InterfaceFile))
		for _, file := range files {
			paths = append(paths, filepath.Join(n.settings.ConfigDir, filepath.Dir(file)))
		}
	}
	return paths
}

// ChangedDevices names the servers' devices whose ports have changed since it was last called. One is true if its port
// has been deleted or made anew, by the agent or by anyone else.
func (n *Node) ChangedDevices() (lost map[string]bool) {
	lost = map[string]bool{}
	for name := range n.DB.TakeChanges().Interfaces {
		id, ours := strings.CutPrefix(name, plan.InternalPrefix)
		if !ours {
			continue
		}
		if _, present := n.DB.Interface(name); n.settings.UseVeth {
			lost[plan.VethPrefix+id] = !present
		} else {
			lost[name] = !present || namespace.ExistsOutside(name)
		}
	}
	return lost
}

// DeadDaemons returns the daemons that should run by a plan, and do not.
func DeadDaemons(built *plan.Plan) (dead []model.Service) {
	for _, d := range daemonsOf(built) {
		if len(d.Args) > 0 && daemon.PID(d) == 0 {
			dead = append(dead, d.Service)
		}
	}
	return dead
}

func daemonsOf(want *plan.Plan) []model.Daemon {
	daemons := []model.Daemon{want.Proxy}
	for _, server := range want.Servers {
		daemons = append(daemons, server.Dnsmasq)
	}
	return daemons
}
