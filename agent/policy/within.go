package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// The bounds of Within: on the rules of its result, and on the prefixes that it looks at on the way.
const (
	maxRulesWithin = 8192
	maxStepsWithin = 1 << 21
)

// ErrTooComplex is the error of Within.
var ErrTooComplex = errors.New("too many combinations of ports and prefixes")

// Within returns rules that allow only TCP and UDP which both the policy and a port's firewall group allow. Like those
// of security groups, they only allow, and look only at the destination port and the far end. own has the port's sources.
//
// That cannot express every group. leftOut then names one reason why the rules may allow less than they could.
func (p Port) Within(group *model.FirewallGroup, own []model.AddressPair) (both Port, leftOut string, _ error) {
	w := intersection{own: own}
	both.Ingress = w.rules(p.Ingress, OfFirewall(group, model.Ingress), model.Ingress)
	both.Egress = w.rules(p.Egress, OfFirewall(group, model.Egress), model.Egress)
	if w.exhausted() {
		return Port{}, "", ErrTooComplex
	}
	return both, w.leftOut, nil
}

type intersection struct {
	own         []model.AddressPair
	made, steps int
	leftOut     string
}

func (w *intersection) exhausted() bool { return w.made > maxRulesWithin || w.steps > maxStepsWithin }

// plainRule is a firewall's rule for one IP version and protocol, with only the conditions that the result may have.
type plainRule struct {
	allows bool
	ports  model.PortRange
	remote netip.Prefix
}

// span is a range of destination ports, and the far ends with which a firewall allows all of them.
type span struct {
	ports   model.PortRange
	remotes []netip.Prefix
}

func (w *intersection) rules(grants, ordered Rules, direction model.Direction) (rules Rules) {
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		for _, protocol := range []model.Protocol{model.TCP, model.UDP} {
			kind := Match{Family: family, Protocol: protocol}
			spans := w.spans(w.simplify(ordered, kind, direction), family)
			for _, grant := range grants {
				if grant.isFor(kind) {
					grant.Protocol = protocol
					rules = append(rules, w.narrow(grant, spans, direction)...)
				}
			}
		}
	}
	return rules
}

func (m Match) isFor(kind Match) bool {
	return m.Family == kind.Family && cmp.Or(m.Protocol, kind.Protocol) == kind.Protocol
}

// simplify errs on the side of denial: a rule with a further condition is left out if it allows, and else loses that.
func (w *intersection) simplify(ordered Rules, kind Match, direction model.Direction) (plain []plainRule) {
	for _, rule := range ordered {
		some, all := w.covers(kind.Family, rule.Remote(direction.Opposite()).Prefix)
		if !rule.isFor(kind) || !some {
			continue
		}
		if !all || rule.Source.Ports != nil {
			w.leftOut = cmp.Or(w.leftOut, fmt.Sprintf("firewall rule %s names source ports, or only some of the port's addresses", rule.ID))
			if rule.Action == Allow {
				continue
			}
		}
		plain = append(plain, plainRule{rule.Action == Allow, rangeOf(rule.Destination.Ports), orEveryone(rule.Remote(direction).Prefix, kind.Family)})
	}
	return plain
}

// covers reports whether a condition on the port's own end is met by some of its addresses of one IP version, and by all.
func (w *intersection) covers(family model.Family, condition netip.Prefix) (some, all bool) {
	condition, all = orEveryone(condition, family), true
	for _, source := range w.own {
		if family.Has(source.Prefix) {
			overlaps := condition.Overlaps(source.Prefix)
			some, all = some || overlaps, all && overlaps && condition.Bits() <= source.Prefix.Bits()
		}
	}
	return some, all
}

// spans cuts the ports wherever a rule's range begins or ends.
func (w *intersection) spans(rules []plainRule, family model.Family) (spans []span) {
	cuts := []int{0, math.MaxUint16 + 1}
	for _, rule := range rules {
		cuts = append(cuts, int(rule.ports.Min), int(rule.ports.Max)+1)
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	for i := 1; i < len(cuts) && !w.exhausted(); i++ {
		ports := model.PortRange{Min: uint16(cuts[i-1]), Max: uint16(cuts[i] - 1)}
		remotes := w.allowed(rules, ports.Min, family)
		if last := len(spans) - 1; last >= 0 && slices.Equal(spans[last].remotes, remotes) {
			spans[last].ports.Max = ports.Max
		} else {
			spans = append(spans, span{ports, remotes})
		}
	}
	return spans
}

// allowed returns the far ends for which the first rule that matches a destination port allows.
func (w *intersection) allowed(rules []plainRule, port uint16, family model.Family) (allowed []netip.Prefix) {
	undecided := []netip.Prefix{orEveryone(netip.Prefix{}, family)}
	for _, rule := range rules {
		w.steps++
		if port < rule.ports.Min || port > rule.ports.Max || w.exhausted() {
			continue
		}
		w.steps += len(undecided)
		rest := make([]netip.Prefix, 0, len(undecided))
		for _, prefix := range undecided {
			if !prefix.Overlaps(rule.remote) {
				rest = append(rest, prefix)
				continue
			}
			for prefix.Bits() < rule.remote.Bits() {
				inside, outside := halves(prefix)
				if !inside.Overlaps(rule.remote) {
					inside, outside = outside, inside
				}
				prefix, rest = inside, append(rest, outside)
			}
			if rule.allows {
				allowed = append(allowed, prefix)
			}
		}
		undecided = rest
	}
	return merged(allowed)
}

// merged covers prefixes that do not overlap with the fewest others, sorted.
func merged(prefixes []netip.Prefix) (fewest []netip.Prefix) {
	slices.SortFunc(prefixes, func(a, b netip.Prefix) int { return a.Addr().Compare(b.Addr()) })
	for _, prefix := range prefixes {
		for len(fewest) > 0 {
			last, parent := fewest[len(fewest)-1], netip.PrefixFrom(prefix.Addr(), prefix.Bits()-1).Masked()
			if last.Bits() != prefix.Bits() || last.Addr() != parent.Addr() {
				break
			}
			fewest, prefix = fewest[:len(fewest)-1], parent
		}
		fewest = append(fewest, prefix)
	}
	return fewest
}

// narrow returns what the spans leave of a rule that allows.
func (w *intersection) narrow(grant Rule, spans []span, direction model.Direction) (rules Rules) {
	ports, far := rangeOf(grant.Destination.Ports), *grant.Remote(direction)
	whole := orEveryone(far.Prefix, grant.Family)
	for _, s := range spans {
		w.steps++
		shared := model.PortRange{Min: max(ports.Min, s.ports.Min), Max: min(ports.Max, s.ports.Max)}
		if shared.Min > shared.Max || w.exhausted() {
			continue
		}
		w.steps += len(s.remotes)
		for _, remote := range s.remotes {
			if far.Set != "" && remote.Bits() > 0 {
				w.leftOut = cmp.Or(w.leftOut, fmt.Sprintf("rule %s names a remote group, and the firewall group tells addresses apart", grant.ID))
				break
			}
			if !remote.Overlaps(whole) {
				continue
			}
			rule := grant
			rule.Destination.Ports = new(shared)
			if remote.Bits() > whole.Bits() {
				rule.Remote(direction).Prefix = remote
			}
			rules = append(rules, rule)
			w.made++
		}
	}
	return rules
}

func rangeOf(ports *model.PortRange) model.PortRange {
	return *cmp.Or(ports, &model.PortRange{Max: math.MaxUint16})
}
