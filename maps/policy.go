package maps

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
)

// keyBits is the length of what comes before the port in a service's key, and before the address in a member's.
const keyBits = 64

// SetName names a set of addresses: an address set, or else some prefixes by their digest. The zero SetName is everyone.
type SetName struct {
	AddressSet model.AddressSetID
	digest     [sha256.Size]byte
}

// Policy is a port's rules in the shape of the maps, before the policy and its sets have ids.
type Policy struct {
	// Prefixes has the members of the sets that are no address sets.
	Prefixes map[SetName][]netip.Prefix
	// Truncated says that some ports are allowed to more sets than a look-up tries.
	Truncated bool
	services  map[service][]SetName
}

// service is a block of destination ports, for the connections of one direction, IP version and protocol.
type service struct {
	egress, ipv6 bool
	protocol     model.Protocol
	policy.PortBlock
}

// remotes are the far ends that the rules for exactly one service allow.
type remotes struct {
	everyone bool
	sets     []model.AddressSetID
	prefixes []netip.Prefix
}

// CompilePolicy returns what rules allow of TCP and UDP. It leaves out what the programs cannot check, which OVS then
// decides: a rule with a condition on the port's own end or on source ports, and all from the first rule that does
// anything but allow.
func CompilePolicy(rules policy.Port) Policy {
	allowed := map[service]*remotes{}
	for _, direction := range []model.Direction{model.Ingress, model.Egress} {
		for _, rule := range rules.Rules(direction) {
			if rule.Action != policy.Allow || rule.Log {
				break
			}
			remote, own := *rule.Remote(direction), *rule.Remote(direction.Opposite())
			if own.Prefix.IsValid() || own.Set != "" || rule.Source.Ports != nil || remote.Prefix.IsValid() && remote.Set != "" {
				continue
			}
			for _, s := range servicesOf(direction, rule.Match) {
				allowed[s] = cmp.Or(allowed[s], &remotes{})
				allowed[s].add(remote)
			}
		}
	}

	p := Policy{Prefixes: map[SetName][]netip.Prefix{}, services: map[service][]SetName{}}
	own := map[service][]SetName{}
	for s, r := range allowed {
		own[s] = p.name(r)
	}
	for s := range own {
		var sets []SetName
		for outer := s; ; outer.PortBlock = outer.Parent() {
			sets = append(sets, own[outer]...)
			if outer.Bits == 0 {
				break
			}
		}
		slices.SortFunc(sets, SetName.compare)
		sets = slices.Compact(sets)
		if limit := len(bpf.ShuntService{}.Sets); sets[0] == (SetName{}) {
			sets = sets[:1]
		} else if len(sets) > limit {
			sets, p.Truncated = sets[:limit], true
		}
		p.services[s] = sets
	}
	return p
}

func servicesOf(direction model.Direction, m policy.Match) (services []service) {
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		for _, protocol := range []model.Protocol{model.TCP, model.UDP} {
			if cmp.Or(m.Family, family) != family || cmp.Or(m.Protocol, protocol) != protocol {
				continue
			}
			for _, block := range policy.PortBlocks(m.Destination.Ports) {
				services = append(services, service{direction == model.Egress, family == model.IPv6, protocol, block})
			}
		}
	}
	return services
}

func (r *remotes) add(remote policy.Selector) {
	switch {
	case remote.Set != "":
		r.sets = append(r.sets, remote.Set)
	case remote.Prefix.IsValid():
		r.prefixes = append(r.prefixes, remote.Prefix.Masked())
	default:
		r.everyone = true
	}
}

// name returns the sets that stand for remotes. All of its prefixes make one.
func (p Policy) name(r *remotes) (sets []SetName) {
	if r.everyone {
		return []SetName{{}}
	}
	for _, id := range r.sets {
		sets = append(sets, SetName{AddressSet: id})
	}
	if len(r.prefixes) > 0 {
		slices.SortFunc(r.prefixes, netip.Prefix.Compare)
		name := SetName{digest: sha256.Sum256(fmt.Append(nil, r.prefixes))}
		sets, p.Prefixes[name] = append(sets, name), r.prefixes
	}
	return sets
}

func (n SetName) compare(other SetName) int {
	return cmp.Or(cmp.Compare(n.AddressSet, other.AddressSet), slices.Compare(n.digest[:], other.digest[:]))
}

// PolicyKey is equal for policies that have equal entries.
type PolicyKey [sha256.Size]byte

// Key returns the policy's key.
func (p Policy) Key() PolicyKey {
	return sha256.Sum256(fmt.Appendf(nil, "%#v", p.services)) // The printer sorts a map's keys.
}

// Sets returns the sets that the policy names, apart from everyone.
func (p Policy) Sets() []SetName {
	sets := slices.Concat(slices.Collect(maps.Values(p.services))...)
	slices.SortFunc(sets, SetName.compare)
	return slices.DeleteFunc(slices.Compact(sets), func(name SetName) bool { return name == SetName{} })
}

// Services returns the policy's entries, given its id and those of its sets.
func (p Policy) Services(id uint32, idOf func(SetName) uint32) map[bpf.ShuntServiceKey]bpf.ShuntService {
	entries := make(map[bpf.ShuntServiceKey]bpf.ShuntService, len(p.services))
	for s, sets := range p.services {
		entry := bpf.ShuntService{Policy: id}
		for i, name := range sets {
			entry.Sets[i] = uint32(bpf.ShuntSetSET_EVERYONE)
			if name != (SetName{}) {
				entry.Sets[i] = idOf(name)
			}
		}
		entries[bpf.ShuntServiceKey{
			PrefixLength: keyBits + uint32(s.Bits), Policy: id, Egress: s.egress, Ipv6: s.ipv6, Protocol: uint16(s.protocol),
			Port: [2]uint8{uint8(s.First >> 8), uint8(s.First)},
		}] = entry
	}
	return entries
}

// CompileMembers returns the entries of a set. A member that is known by its MAC is left to OVS.
func CompileMembers(id uint32, members []model.Member) map[bpf.ShuntMemberKey]bool {
	entries := make(map[bpf.ShuntMemberKey]bool, len(members))
	for _, member := range members {
		if prefix := member.Prefix.Masked(); prefix.IsValid() && !member.ByMAC() {
			key := bpf.ShuntMemberKey{PrefixLength: keyBits + uint32(prefix.Bits()), Set: id, Address: AddressOf(prefix.Addr())}
			if prefix.Addr().Is6() {
				key.Ipv6 = 1
			}
			entries[key] = true
		}
	}
	return entries
}
