package hybridfw

import (
	"strconv"
	"strings"

	"shunt/agent/model"
)

// CountDrops returns what the ports' rules have dropped. saved is the output of iptables-save with counters.
func CountDrops(saved string, family model.Family, ports []model.PortID) (counts []model.DropCount) {
	byKey, byTap := map[string]model.PortID{}, map[string]model.PortID{}
	for _, id := range ports {
		byKey[ChainKey(id)], byTap[id.TapDevice()] = id, id
	}
	for line := range strings.Lines(saved) {
		// [PACKETS:BYTES] -A CHAIN RULE
		counter, rule, _ := strings.Cut(strings.TrimSpace(line), "] -A ")
		text, _, _ := strings.Cut(strings.TrimPrefix(counter, "["), ":")
		packets, _ := strconv.ParseUint(text, 10, 64)
		if packets == 0 || !strings.HasSuffix(rule, " -j "+drop) && !strings.HasSuffix(rule, " -j "+fallbackChain) {
			continue
		}
		count := model.DropCount{Counter: strconv.Itoa(int(family)) + rule, Packets: packets}
		chain, conditions, _ := strings.Cut(rule, " ")
		if name, ours := strings.CutPrefix(chain, chainPrefix); chain == forwardChain {
			_, tap, _ := strings.Cut(conditions, "--physdev-in ")
			tap, _, _ = strings.Cut(tap, " ")
			count.Port, count.Reason = byTap[tap], model.DropUnbound
		} else if ours && name != "" {
			count.Port, count.Reason = byKey[name[1:]], dropReason(name[:1], conditions)
		}
		if count.Port != "" {
			counts = append(counts, count)
		}
	}
	return counts
}

// dropReason says why a rule drops, in a port's chain of the given kind. Groups' rules only allow, so one that drops by
// protocol is a fixed one against rogue servers and routers.
func dropReason(kind, rule string) model.DropReason {
	switch {
	case kind == sourcesChain || strings.HasPrefix(rule, "-p "):
		return model.DropSpoofed
	case strings.Contains(rule, "INVALID"):
		return model.DropInvalid
	default:
		return model.DropNoRule
	}
}
