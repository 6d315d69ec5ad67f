package iptables

import (
	"context"
	"fmt"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// SaveCounted reads a namespace's IPv4 filter table, and what the rules of each of its chains have counted together.
func SaveCounted(ctx context.Context, ns *netns.Namespace) (ruleset.Table, map[string]model.Traffic, error) {
	const table = "filter"
	text, _, err := ns.Run(ctx, "", "iptables-save", "--counters", "--table", table)
	if err != nil {
		return nil, nil, err
	}
	var plain strings.Builder
	counted := map[string]model.Traffic{}
	for line := range strings.Lines(text) {
		var traffic model.Traffic
		var chain string
		if _, err := fmt.Sscanf(line, "[%d:%d] -A %s", &traffic.Packets, &traffic.Bytes, &chain); err == nil {
			counted[chain] = counted[chain].Plus(traffic)
			_, line, _ = strings.Cut(line, " ")
		}
		plain.WriteString(line)
	}
	rules, err := ruleset.Parse(plain.String())
	if err != nil {
		return nil, nil, fmt.Errorf("read the output of iptables-save: %w", err)
	}
	return rules[table], counted, nil
}
