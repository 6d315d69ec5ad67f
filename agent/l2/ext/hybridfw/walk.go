package hybridfw

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// bridgedPattern finds the conditions that only a bridged packet can meet, and the extensions that they belong to.
var bridgedPattern = regexp.MustCompile(`-m (?:physdev|mac|set|multiport|icmp6?|bpf) |` +
	`(! )?(--physdev-is-bridged|--bytecode "[^"]*"|(?:--physdev-in|--physdev-out|--mac-source|--match-set \S+|--dports|--icmp-type|--icmpv6-type) \S+) `)

// Walk takes a packet across a hybrid-plugged port's Linux bridge, through the filter table as it was read from
// the node. It returns an error at a rule that it cannot evaluate.
func Walk(r ruleset.Ruleset, id model.PortID, direction model.Direction, first policy.Packet, sets Sets) (ruleset.Decision, error) {
	b := bridged{Packet: first, in: id.TapDevice(), out: id.BridgeVeth(), sets: sets}
	if direction == model.Ingress {
		b.in, b.out = b.out, b.in
	}
	// Each rule is reduced to what Ruleset.Walk knows. Those that cannot match are left out.
	reduced, original := ruleset.Table{}, map[[2]string]string{}
	for name, chain := range r["filter"] {
		reduced[name] = &ruleset.Chain{Policy: chain.Policy}
		for _, rule := range chain.Rules {
			if rest, possible := b.reduce(rule); possible {
				reduced[name].Rules = append(reduced[name].Rules, rest)
				if key := [2]string{name, rest}; original[key] == "" {
					original[key] = rule
				}
			}
		}
	}
	packet := ruleset.Packet{In: id.HybridBridge(), Out: id.HybridBridge(), Protocol: first.Protocol, Source: first.Source, Destination: first.Destination}
	decision, err := ruleset.Ruleset{"filter": reduced}.Walk("filter", "FORWARD", &packet)
	decision.Rule = original[[2]string{decision.Chain, decision.Rule}]
	return decision, err
}

type bridged struct {
	policy.Packet
	in, out string
	sets    Sets
}

func (b bridged) reduce(rule string) (rest string, possible bool) {
	possible = true
	rest = bridgedPattern.ReplaceAllStringFunc(ruleset.Uncommented(rule), func(found string) string {
		parts := bridgedPattern.FindStringSubmatch(found)
		if parts[2] == "" {
			return ""
		}
		holds, known := b.holds(strings.Fields(parts[2]))
		if !known {
			return found
		}
		possible = possible && holds == (parts[1] == "")
		return ""
	})
	return rest, possible
}

func (b bridged) holds(words []string) (holds, known bool) {
	switch value := words[len(words)-1]; words[0] {
	case "--physdev-in", "--physdev-out":
		device := map[string]string{"--physdev-in": b.in, "--physdev-out": b.out}[words[0]]
		start, wildcard := strings.CutSuffix(value, "+")
		return device == value || wildcard && strings.HasPrefix(device, start), true
	case "--mac-source":
		return strings.EqualFold(value, b.SourceMAC.String()), true
	case "--bytecode":
		program := strings.Join(words[1:], " ")
		return program == destinationFilter(b.DestinationMAC), strings.HasPrefix(program, destinationFilterStart)
	case "--match-set":
		members, read := b.sets[words[1]]
		addr, oneEnd := map[string]netip.Addr{"src": b.Source.Addr(), "dst": b.Destination.Addr()}[value]
		return slices.ContainsFunc(members, func(member netip.Prefix) bool { return member.Contains(addr) }), read && oneEnd
	case "--dports":
		return slices.ContainsFunc(strings.Split(value, ","), func(text string) bool {
			ports, err := ruleset.ParsePorts(text, ":")
			return err == nil && ports.Min <= b.Destination.Port() && b.Destination.Port() <= ports.Max
		}), true
	case "--icmp-type", "--icmpv6-type":
		kind := strconv.Itoa(int(b.ICMPType))
		return value == "any" || value == kind || value == kind+"/"+strconv.Itoa(int(b.ICMPCode)), true
	}
	return true, true
}
