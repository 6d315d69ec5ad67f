package apply

import (
	"context"
	"slices"

	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// Network is one network's share of the node. Only one goroutine at a time may use it.
type Network struct {
	node *Node
	id   model.NetworkID
	// paths has the folders that the network has had or was to have, and folders those that Facts has found.
	paths   set.Of[string]
	folders []plan.Folder
	// rulesChecked says that the iptables rules were seen to be in force. Reading them takes processes.
	rulesChecked bool
	// dnsmasqs is by folder.
	dnsmasqs map[string]*dnsmasq
}

// Network returns a handle on a network, which need not exist. Its ID must have passed plan.CheckID.
func (n *Node) Network(id model.NetworkID) *Network {
	return &Network{node: n, id: id, dnsmasqs: map[string]*dnsmasq{}}
}

// Distrust has the next Diff read all that it compares, also what only someone else could have changed.
func (n *Network) Distrust() { n.rulesChecked = false }

// Facts finds out what the plan depends on. It changes nothing on the node.
func (n *Network) Facts() (plan.Facts, error) {
	n.readFolders()
	facts := plan.Facts{IPv6: n.node.HasIPv6(), Folders: n.folders}
	if !facts.IPv6 || !n.node.settings.Metadata.Enabled {
		return facts, nil
	}
	p := n.node.NewPass(n.id.DHCPNamespace())
	err := p.Enter(func() error {
		for _, link := range p.Links {
			have, err := namespace.Addresses(p.NS, link, true)
			if err != nil {
				return err
			}
			facts.HoldsMetadataIPv6 = facts.HoldsMetadataIPv6 || slices.Contains(have, plan.MetadataIPv6)
		}
		return nil
	})
	return facts, err
}

// A Diff is what has to be written to make the node hold a network's plan. Making one writes nothing.
type Diff struct {
	*namespace.Diff
	serving []*namespace.Stage
}

// Serving reports, after Commit, whether every server answers as the plan says to whatever reaches its port.
func (d *Diff) Serving() bool { return len(d.serving) > 0 && namespace.AllDone(d.serving) }

type pass struct {
	*namespace.Pass
	*Network
	plan *plan.Plan
}

// Diff compares the node with a plan that was compiled from the last Facts. One without servers removes the network.
func (n *Network) Diff(ctx context.Context, want *plan.Plan) *Diff {
	d := &Diff{Diff: n.node.NewDiff(ctx)}
	p := &pass{n.node.NewPass(n.id.DHCPNamespace()), n, want}
	d.Add(p.Pass, func() {
		// What is stale goes first, since it may hold an address or a socket that is needed.
		stopped, cleared := p.addRemovals(ctx)
		if len(want.Servers) == 0 {
			p.Stage(func() error { p.Remove(); return nil }, cleared)
		} else {
			d.serving = p.addStages(ctx, stopped)
		}
	})
	return d
}

// addStages returns those that Diff.Serving stands for.
func (p *pass) addStages(ctx context.Context, stopped *namespace.Stage) (serving []*namespace.Stage) {
	exists := p.Stage(func() error {
		if p.NS == nil {
			p.Change(model.Add, "namespace", p.Name, func() error {
				p.rulesChecked = false
				return p.Create(ctx, daemonsOf(p.plan)...)
			})
		}
		return nil
	})
	prepared := p.Stage(func() error {
		p.CompareUp("lo")
		return p.CompareSysctls(p.NS != nil, p.plan.Sysctls, nil)
	}, exists)
	var addressed []*namespace.Stage
	for i := range p.plan.Servers {
		server := &p.plan.Servers[i]
		recorded := p.Stage(func() error { p.compareRecord(server.Folder); return nil }, stopped)
		plugged, configured := p.addDeviceStages(ctx, server, prepared, recorded)
		addressed = append(addressed, configured)
		serving = append(serving, plugged, p.addDnsmasqStages(ctx, server, configured))
	}
	serving = append(serving, p.Stage(func() error { return p.compareRules(ctx) }, exists))
	p.Stage(p.compareRoutes, addressed...)
	p.Stage(func() error { p.CompareDaemons(ctx, p.plan.Proxy); return nil }, addressed...)
	return serving
}

func (p *pass) compareRules(ctx context.Context) error {
	if p.rulesChecked && p.NS != nil {
		return nil
	}
	differ := false
	for _, family := range p.node.Families {
		have := ruleset.Ruleset{}
		if p.NS != nil {
			saved, err := iptables.Save(ctx, p.NS, family)
			if err != nil {
				return err
			}
			for _, name := range []string{"POSTROUTING", plan.ChecksumChain} {
				if chain := saved.Rules["mangle"][name]; chain != nil {
					have.Append("mangle", name, chain.Rules...)
				}
			}
		}
		differ = p.CompareRules(ctx, plan.Owner, family, have, p.plan.IPTables[family]) || differ
	}
	p.rulesChecked = !differ
	return nil
}
