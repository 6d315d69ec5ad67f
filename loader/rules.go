package loader

import (
	"errors"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// Rules writes the ports' policies and their sets. Ports with equal rules share a policy, and policies share sets.
type Rules struct {
	services *table[uint32, bpf.ShuntServiceKey, bpf.ShuntService]
	members  *table[uint32, bpf.ShuntMemberKey, bool]
	policies map[maps.PolicyKey]*Policy
	sets     map[maps.SetName]*addressSet
	lastID   uint32
}

// Policy is a policy in the maps.
type Policy struct {
	ID    uint32
	key   maps.PolicyKey
	sets  []maps.SetName
	users int
}

type addressSet struct {
	id    uint32
	users int
}

func newRules(kernel map[string]*ebpf.Map) (*Rules, error) {
	r := &Rules{policies: map[maps.PolicyKey]*Policy{}, sets: map[maps.SetName]*addressSet{}, lastID: uint32(bpf.ShuntSetSET_FIRST_FREE)}
	var errs [2]error
	r.services, errs[0] = newTable[uint32, bpf.ShuntServiceKey, bpf.ShuntService](kernel, bpf.ShuntMapServices)
	r.members, errs[1] = newTable[uint32, bpf.ShuntMemberKey, bool](kernel, bpf.ShuntMapMembers)
	return r, errors.Join(errs[:]...)
}

// AddPolicy counts one more user of a policy, and writes it for its first. It writes all of it or nothing.
func (r *Rules) AddPolicy(compiled maps.Policy, sets policy.Sets) (*Policy, error) {
	key := compiled.Key()
	if p := r.policies[key]; p != nil {
		p.users++
		return p, nil
	}
	r.lastID++
	p := &Policy{ID: r.lastID, key: key, users: 1}
	var err error
	for _, name := range compiled.Sets() {
		members := sets[name.AddressSet]
		for _, prefix := range compiled.Prefixes[name] {
			members = append(members, model.Member{Prefix: prefix})
		}
		if err == nil {
			p.sets, err = append(p.sets, name), r.addSet(name, members)
		}
	}
	if err == nil {
		_, err = r.services.set(p.ID, compiled.Services(p.ID, func(name maps.SetName) uint32 { return r.sets[name].id }))
	}
	if err != nil {
		return nil, errors.Join(err, r.RemovePolicy(p))
	}
	r.policies[key] = p
	return p, nil
}

func (r *Rules) addSet(name maps.SetName, members []model.Member) error {
	if set := r.sets[name]; set != nil {
		set.users++
		return nil
	}
	r.lastID++
	r.sets[name] = &addressSet{id: r.lastID, users: 1}
	return r.writeSet(r.lastID, members)
}

// writeSet leaves a set empty if it does not fit, since it must not keep a member that has left.
func (r *Rules) writeSet(id uint32, members []model.Member) error {
	_, err := r.members.set(id, maps.CompileMembers(id, members))
	if errors.Is(err, ErrNoRoom) {
		if _, err := r.members.set(id, nil); err != nil {
			return err
		}
	}
	return err
}

// RemovePolicy counts one user less of a policy, which may be nil, and removes it after its last.
func (r *Rules) RemovePolicy(p *Policy) error {
	if p == nil {
		return nil
	}
	p.users--
	if p.users > 0 {
		return nil
	}
	delete(r.policies, p.key)
	_, err := r.services.set(p.ID, nil)
	for _, name := range p.sets {
		set := r.sets[name]
		set.users--
		if set.users == 0 {
			delete(r.sets, name)
			err = errors.Join(err, r.writeSet(set.id, nil))
		}
	}
	return err
}

// SetMembers replaces the members of an address set, if any policy names it.
func (r *Rules) SetMembers(id model.AddressSetID, members []model.Member) error {
	if set := r.sets[maps.SetName{AddressSet: id}]; set != nil {
		return r.writeSet(set.id, members)
	}
	return nil
}
