package host

import (
	"cmp"
	"context"

	"shunt/agent/iptables"
	xtables "shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

func (p *pass) applyRules(ctx context.Context) error {
	rules, err := p.readRules(ctx)
	if err != nil {
		return err
	}
	// Neither a local part nor a backup has its floating IPs on a device.
	for _, address := range iptables.FloatingIPs(rules[model.IPv4]) {
		p.revocation().held[address] = true
	}
	for _, family := range p.node.families {
		script := iptables.L3Agent.Diff(rules[family], p.compileRules(family, rules[family]))
		if script == "" {
			continue
		}
		p.Changed, p.revocation().checked = true, false
		if err := xtables.Restore(ctx, p.ns, family, script); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) compileRules(family model.Family, have ruleset.Ruleset) ruleset.Ruleset {
	options := iptables.Options{
		Settings: p.node.settings, Part: p.plan.Part, Elected: p.plan.Election != nil, KeepFloatingPorts: p.bypassed(),
	}
	return iptables.Compile(p.plan.View, family, options, have)
}

// readRules also sets p.Foreign.
func (p *pass) readRules(ctx context.Context) (map[model.Family]ruleset.Ruleset, error) {
	rules := map[model.Family]ruleset.Ruleset{}
	foreign := ""
	for _, family := range p.node.families {
		program := xtables.Program(family)
		saved, err := xtables.Save(ctx, p.ns, family)
		if err != nil {
			return nil, err
		}
		rules[family] = saved.Rules
		if chain := iptables.L3Agent.Foreign(saved.Rules); chain != "" {
			foreign = cmp.Or(foreign, program+" chain "+chain)
		}
		if saved.Incomplete {
			foreign = cmp.Or(foreign, "tables that "+program+"-save cannot read")
		}
	}
	if p.Foreign != "" || p.plan.Part == model.PartCentral {
		return rules, nil
	}
	if p.Foreign = foreign; foreign != "" {
		return rules, nil
	}
	var err error
	p.Foreign, err = xtables.NativeTable(p.ns)
	return rules, err
}
