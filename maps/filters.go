package maps

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
)

const (
	pageRules = int(bpf.ShuntFilterSizeFILTER_PAGE_RULES)
	// maxFilterRules is for each IP version.
	maxFilterRules = pageRules * int(bpf.ShuntFilterSizeFILTER_PAGES)
	// maxFilters is for each direction.
	maxFilters = int(bpf.ShuntFilterNumberFILTER_ENTERING)
)

// RouterFilters is a router's policy as the programs read it. The zero value has no rules.
type RouterFilters struct {
	Pages map[bpf.ShuntFilterKey]bpf.ShuntFilterPage
	// numbers has both filters of each device.
	numbers  map[string]uint8
	excludes bool
}

// filterRules are those for IPv4, and those for IPv6.
type filterRules [2][]bpf.ShuntFilterRule

// CompileFilters returns the entries for the policy of the router in a slot. An error says what is too large.
func CompileFilters(p policy.Router, slot Slot) (RouterFilters, error) {
	f := RouterFilters{Pages: map[bpf.ShuntFilterKey]bpf.ShuntFilterPage{}, numbers: map[string]uint8{}, excludes: len(p.Excluded) > 0}
	if f.excludes {
		var rules policy.Rules
		for _, match := range p.Excluded {
			rules = append(rules, policy.Rule{Match: match}, policy.Rule{Match: match.Reply()})
		}
		rules = append(rules, policy.Rule{Action: policy.Allow})
		if err := f.add(slot, uint8(bpf.ShuntFilterNumberFILTER_EXCLUSIONS), compileFilter(rules)); err != nil {
			return RouterFilters{}, fmt.Errorf("naming them takes %w", err)
		}
	}
	// Devices with equal rules share a filter.
	distinct := map[bool][]filterRules{}
	for _, filter := range p.Filters {
		rules, _ := p.RulesAt(filter.Device, filter.Leaving)
		compiled, known := compileFilter(rules), distinct[filter.Leaving]
		index := slices.IndexFunc(known, func(other filterRules) bool {
			return slices.Equal(other[0], compiled[0]) && slices.Equal(other[1], compiled[1])
		})
		if index < 0 {
			index, distinct[filter.Leaving] = len(known), append(known, compiled)
		}
		if index >= maxFilters {
			return RouterFilters{}, fmt.Errorf("its ports have more than %d different firewall policies for one direction", maxFilters)
		}
		number := uint8(index + 1)
		if filter.Leaving {
			number *= uint8(maxFilters + 1)
		}
		f.numbers[filter.Device] |= number
		if err := f.add(slot, number, compiled); err != nil {
			return RouterFilters{}, fmt.Errorf("a firewall policy on %s has %w", filter.Device, err)
		}
	}
	return f, nil
}

func (f RouterFilters) add(slot Slot, number uint8, filter filterRules) error {
	for version, rules := range filter {
		if len(rules) > maxFilterRules {
			return fmt.Errorf("%d rules for one IP version, of which the fast path would take %d", len(rules), maxFilterRules)
		}
		key := bpf.ShuntFilterKey{Slot: uint16(slot), Filter: number, Ipv6: version == 1}
		for chunk := range slices.Chunk(rules, pageRules) {
			var page bpf.ShuntFilterPage
			page.Count = uint64(copy(page.Rules[:], chunk))
			f.Pages[key] = page
			key.Page++
		}
	}
	return nil
}

// compileFilter leaves to the router whatever may match a rule that logs, or one whose condition the programs cannot test.
func compileFilter(rules policy.Rules) (filter filterRules) {
	for _, rule := range rules {
		exact := rule.Source.Set == "" && rule.Destination.Set == "" && rule.ICMPType == nil
		compiled := bpf.ShuntFilterRule{
			Protocol: uint8(rule.Protocol), Allows: rule.Action == policy.Allow && exact && !rule.Log,
			SourcePorts: portBounds(rule.Source.Ports), DestinationPorts: portBounds(rule.Destination.Ports),
		}
		compiled.Source, compiled.SourceMask = masked(rule.Source.Prefix)
		compiled.Destination, compiled.DestinationMask = masked(rule.Destination.Prefix)
		for version, family := range []model.Family{model.IPv4, model.IPv6} {
			if (rule.Family == 0 || rule.Family == family) && mayHold(rule.Source.Prefix, family) && mayHold(rule.Destination.Prefix, family) {
				filter[version] = append(filter[version], compiled)
			}
		}
	}
	return filter
}

func mayHold(prefix netip.Prefix, family model.Family) bool {
	return prefix == netip.Prefix{} || prefix.IsValid() && prefix.Addr().Is4() == (family == model.IPv4)
}

func portBounds(ports *model.PortRange) [2]uint16 {
	if ports == nil {
		return [2]uint16{0, math.MaxUint16}
	}
	return [2]uint16{ports.Min, ports.Max}
}

func masked(prefix netip.Prefix) (address, mask [16]byte) {
	copy(address[:], prefix.Masked().Addr().AsSlice())
	copy(mask[:], net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()))
	return address, mask
}
