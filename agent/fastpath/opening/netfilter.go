package opening

import (
	"context"
	"fmt"
	"time"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

var hybridBridges = ruleset.Bridges{
	Prefix: model.PortID("").HybridBridge(),
	Owners: []ruleset.Owner{{Prefix: model.HybridChainPrefix}, {Prefix: model.RevokedChain}},
}

// netfilterWatch does for the rules that the hybrid firewall's packets meet what flowWatch does for flows.
type netfilterWatch struct {
	finding
	// generation is that of nftables when the rules were last read, and foreign what was found then.
	generation uint32
	foreign    string
}

func (w *netfilterWatch) check(ctx context.Context) {
	began, generation := time.Now(), iptables.Generation()
	if generation != w.generation {
		foreign, err := foreignRule(ctx)
		if err != nil {
			w.note(began, fmt.Sprintf("cannot read the node's netfilter rules: %v", err))
			return
		}
		w.generation, w.foreign = generation, foreign
		defer rest(ctx, began)
	}
	if generation == 0 {
		w.foreign = "the kernel has no nftables, by which the agent notices other owners' rules"
	}
	w.note(began, w.foreign)
}

func foreignRule(ctx context.Context) (reason string, err error) {
	const prefix = "the hybrid firewall's packets may meet rules of another owner: "
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		saved, err := iptables.Save(ctx, netns.Current, family)
		switch rule := hybridBridges.Foreign(saved.Rules); {
		case err != nil:
			return "", err
		case len(saved.Rules) > 0 && !saved.Nftables:
			return "iptables has the legacy back end, which does not tell when another owner adds a rule", nil
		case saved.Incomplete:
			return prefix + "tables that " + iptables.Program(family) + "-save cannot read", nil
		case rule != "":
			return prefix + iptables.Program(family) + " " + rule, nil
		}
	}
	table, err := iptables.NativeTable(netns.Current)
	if table != "" {
		return prefix + table, nil
	}
	return "", err
}
