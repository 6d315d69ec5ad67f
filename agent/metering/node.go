package metering

import (
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"

	"shunt/agent/linux/netns"
	"shunt/agent/metering/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
	"shunt/agent/set"
)

// node knows the routers' namespaces, and what each should count.
type node struct {
	namespaces map[string]*namespace
	// gone have lost their names, and are yet to be read for the last time.
	gone []*namespace
	// wanted is by the name of a namespace, which need not exist.
	wanted map[string]target
	// distributed says that the node serves floating IPs of distributed routers.
	distributed bool
	// unlisted says why namespaces may be out of date.
	unlisted error
}

// A target is what one namespace should count.
type target struct {
	router *model.MeteredRouter
	device string
}

type namespace struct {
	name string
	// file tells the namespace from a later one of its name.
	file fs.FileInfo
	// open is kept while there are counters in it, which can then be read after the L3 agent has deleted it.
	open *netns.Namespace
	// due says that its rules may differ from those wanted.
	due bool
	reconcile.Retry
}

func (c *Config) wanted(routers []model.MeteredRouter) map[string]target {
	wanted := map[string]target{}
	for i := range routers {
		for name, device := range plan.Devices(&routers[i]) {
			set.Store(wanted, name, target{&routers[i], device}, c.Settings.Counting && len(routers[i].Labels) > 0)
		}
	}
	return wanted
}

func (n *node) want(wanted map[string]target) {
	for name, ns := range n.namespaces {
		if !reflect.DeepEqual(n.wanted[name], wanted[name]) {
			ns.due, ns.Retry = true, reconcile.Retry{}
		}
	}
	n.wanted = wanted
}

// scan follows the list of namespaces, and reports whether one has appeared that the source may have labels for.
func (n *node) scan() (arrived bool) {
	var names []string
	if names, n.unlisted = netns.List(); n.unlisted != nil {
		return false
	}
	before, wasDistributed := n.namespaces, n.distributed
	n.namespaces, n.distributed = map[string]*namespace{}, false
	for _, name := range names {
		n.distributed = n.distributed || strings.HasPrefix(name, model.FloatingNamespacePrefix)
		if _, isRouter := model.RouterIn(name); !isRouter {
			continue
		}
		file, err := os.Stat(filepath.Join(netns.Dir, name))
		switch old := before[name]; {
		case err != nil: // It has gone since it was listed.
		case old != nil && os.SameFile(old.file, file):
			n.namespaces[name] = old
			delete(before, name)
		default:
			n.namespaces[name] = &namespace{name: name, file: file, due: true}
			arrived = arrived || n.wanted[name].router == nil
		}
	}
	for _, old := range before {
		if old.open != nil {
			n.gone = append(n.gone, old)
		}
	}
	return arrived || n.distributed && !wasDistributed
}

func (ns *namespace) close() {
	if ns.open != nil {
		ns.open.Close()
		ns.open = nil
	}
}

func (n *node) close() {
	for _, ns := range n.namespaces {
		ns.close()
	}
	for _, ns := range n.gone {
		ns.close()
	}
}
