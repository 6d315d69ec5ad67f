package apply

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	metering "shunt/agent/metering/plan"
	"shunt/agent/model"
)

// A meteringWatch follows the metering agent's chains in one namespace.
type meteringWatch struct {
	*iptables.Watch
	// namespace tells the watched one from a later one of its name.
	namespace fs.FileInfo
}

// OnMetering must be called before a router is applied, if at all. hear is then told, on a goroutine of that router's,
// whenever a metering agent may have changed the router's rules.
func (n *Node) OnMetering(hear func(model.RouterID)) { n.onMetering = hear }

// watchMetering comes before the rules are read. It leaves a watch that is still on the right namespace, and a new one
// lasts until ctx ends.
func (p *pass) watchMetering(ctx context.Context) error {
	name := p.plan.Name
	if _, isRouter := model.RouterIn(name); !isRouter || p.node.onMetering == nil {
		return nil
	}
	file, err := os.Stat(filepath.Join(netns.Dir, name))
	if old, watched := p.meteringWatches[name]; err != nil || watched && os.SameFile(old.namespace, file) {
		return err
	}
	p.stopWatchingMetering(name)
	watch, err := iptables.NewWatch(p.NS)
	if err != nil {
		return err
	}
	p.meteringWatches[name] = meteringWatch{watch, file}
	node, id := p.node, p.id
	node.background.Go(func() {
		defer context.AfterFunc(ctx, watch.Close)()
		for watch.Await(metering.Prefix) == nil {
			node.onMetering(id)
		}
	})
	return nil
}

// noteMeters puts a namespace's labels into the result, or says why the fast path could not count for them.
func (p *pass) noteMeters(metered metering.Namespace) (foreign string) {
	if p.plan.Role == plan.Floating {
		if len(metered.Meters) > 0 {
			return "metering chains in " + p.plan.Name
		}
		return ""
	}
	device := p.id.ToFloatingDevice()
	if gateway := p.plan.View.Gateway; p.plan.Role != plan.Distributed && gateway != nil {
		device = gateway.Device()
	}
	if metered.Device != "" && metered.Device != device {
		return "metering chains for " + metered.Device + ", which is not its gateway"
	}
	if p.plan.Role == plan.SNAT {
		p.MetersInSNAT = metered.Counting()
	} else {
		p.Meters = metered.Counting()
	}
	return ""
}

func (r *Router) stopWatchingMetering(namespace string) {
	if watch, watched := r.meteringWatches[namespace]; watched {
		watch.Close()
		delete(r.meteringWatches, namespace)
	}
}
