package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/iptables"
	"shunt/agent/model"
)

var iptablesPrograms = map[model.Family]string{model.IPv4: "iptables", model.IPv6: "ip6tables"}

func (p *pass) applyRules(ctx context.Context) error {
	rules, err := p.readRules(ctx)
	if err != nil {
		return err
	}
	// Neither a local part nor a backup has its floating IPs on a device.
	for _, address := range rules[model.IPv4].FloatingIPs() {
		p.revocation().held[address] = true
	}
	for _, family := range p.node.families() {
		script := iptables.Diff(rules[family], p.compileRules(family, rules[family]))
		if script == "" {
			continue
		}
		p.Changed, p.revocation().checked = true, false
		if _, _, err := p.ns.run(ctx, script, iptablesPrograms[family]+"-restore", "--noflush", "--wait"); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) compileRules(family model.Family, have iptables.Ruleset) iptables.Ruleset {
	options := iptables.Options{
		Settings: p.node.settings, Part: p.plan.Part, Elected: p.plan.Election != nil, KeepFloatingPorts: p.bypassed(),
	}
	return iptables.Compile(p.plan.View, family, options, have)
}

// readRules also sets p.Foreign.
func (p *pass) readRules(ctx context.Context) (map[model.Family]iptables.Ruleset, error) {
	rules := map[model.Family]iptables.Ruleset{}
	foreign := ""
	for _, family := range p.node.families() {
		program := iptablesPrograms[family]
		saved, warnings, err := p.ns.run(ctx, "", program+"-save")
		if err != nil {
			return nil, err
		}
		if rules[family], err = iptables.Parse(saved); err != nil {
			return nil, fmt.Errorf("read the output of %s-save: %w", program, err)
		}
		if chain := rules[family].Foreign(); chain != "" {
			foreign = cmp.Or(foreign, program+" chain "+chain)
		}
		if hidesRules(saved, warnings) {
			foreign = cmp.Or(foreign, "tables that "+program+"-save cannot read")
		}
	}
	if p.Foreign != "" || p.plan.Part == model.PartCentral {
		return rules, nil
	}
	if p.Foreign = foreign; foreign != "" {
		return rules, nil
	}
	return rules, p.ns.do(func() (err error) {
		p.Foreign, err = nativeNftablesTable()
		return err
	})
}

// hidesRules reports whether iptables-save has said that there are rules which it cannot show.
func hidesRules(saved, warnings string) bool {
	return strings.Contains(warnings, "legacy tables present") || strings.Contains(saved+warnings, "is incompatible")
}

// nativeNftablesTable names a table that iptables has not made, or returns "".
func nativeNftablesTable() (string, error) {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETTABLE, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0})
	messages, err := consistent(func() ([][]byte, error) { return request.Execute(unix.NETLINK_NETFILTER, 0) })
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) {
		return "", nil // The kernel has no nftables.
	}
	if err != nil {
		return "", fmt.Errorf("list nftables tables: %w", err)
	}
	for _, message := range messages {
		attributes, err := nl.ParseRouteAttrAsMap(message[nl.SizeofNfgenmsg:])
		if err != nil {
			return "", fmt.Errorf("read an nftables table: %w", err)
		}
		family, name := message[0], unix.ByteSliceToString(attributes[unix.NFTA_TABLE_NAME].Value)
		if (family != unix.NFPROTO_IPV4 && family != unix.NFPROTO_IPV6) ||
			!slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, name) {
			return "nftables table " + name, nil
		}
	}
	return "", nil
}
