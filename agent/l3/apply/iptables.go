package apply

import (
	"cmp"
	"context"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables"
	metering "shunt/agent/metering/plan"
	"shunt/agent/model"
)

// savedRules is what a namespace's netfilter holds. Reading it takes processes, so it is read once for a Diff.
type savedRules struct {
	rules plan.Rulesets
	// foreign says where there are rules that are not the agent's, if there are any.
	foreign string
	// metered is what Shunt's metering agent counts there. Its chains are not foreign.
	metered metering.Namespace
	err     error
}

func (p *pass) save(ctx context.Context) *savedRules {
	if p.NS == nil {
		return &savedRules{}
	}
	if s := p.saved[p.plan.Name]; s != nil {
		return s
	}
	s := &savedRules{rules: plan.Rulesets{}}
	p.saved[p.plan.Name] = s
	if s.err = p.watchMetering(ctx); s.err != nil {
		return s
	}
	for _, family := range p.node.Families {
		var saved iptables.Saved
		if saved, s.err = iptables.Save(ctx, p.NS, family); s.err != nil {
			return s
		}
		s.rules[family] = saved.Rules
		// The watch would miss some changes to legacy tables.
		if metered, exact := metering.Read(saved.Rules["filter"]); exact && family == model.IPv4 && saved.Nftables {
			s.metered, saved.Rules = metered, metering.WithoutChains(saved.Rules)
		}
		if chain := plan.Owner.Foreign(metering.WithoutHooks(saved.Rules)); chain != "" {
			s.foreign = cmp.Or(s.foreign, iptables.Program(family)+" chain "+chain)
		}
		if saved.Incomplete {
			s.foreign = cmp.Or(s.foreign, "tables that "+iptables.Program(family)+"-save cannot read")
		}
	}
	if s.foreign == "" {
		s.foreign, s.err = iptables.NativeTable(p.NS)
	}
	return s
}

func (p *pass) compareRules(ctx context.Context) error {
	have := p.save(ctx)
	if have.err != nil {
		return have.err
	}
	foreign := cmp.Or(have.foreign, p.noteMeters(have.metered))
	if p.plan.Role == plan.SNAT {
		p.ForeignInSNAT = foreign
	} else {
		p.Foreign = cmp.Or(p.Foreign, foreign)
	}
	// Neither a distributed router nor a backup has its floating IPs on a device.
	for _, address := range plan.TranslatedAddresses(have.rules[model.IPv4]) {
		p.revocation().held[address] = true
	}
	for _, family := range p.node.Families {
		if !p.CompareRules(ctx, plan.Owner, family, have.rules[family], p.plan.IPTables[family]) {
			continue
		}
		p.Step(func() error { p.revocation().checked = false; return nil })
		if p.plan.Role == plan.Floating {
			delete(p.saved, p.plan.Name) // Another router may write the same first.
		}
	}
	return nil
}
