package plan

import (
	"errors"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
)

var errNoVLAN = errors.New("all 4094 local VLANs are in use; move a network's ports to another node")

// vlanPool hands out local VLANs. The zero value has them all free.
type vlanPool struct {
	used set.Of[model.LocalVLAN]
	// released have no network any more, but stay used until their flows are gone.
	released []model.LocalVLAN
	// avoided were seen on ports or in flows that are not ours, and are handed out last.
	avoided set.Of[model.LocalVLAN]
	// recorded has the VLAN that each network had under the last agent.
	recorded map[networkKey]model.LocalVLAN
	// last makes allocation go round, so that a VLAN rests as long as possible before it is reused.
	last model.LocalVLAN
}

// recover reads the VLANs that are recorded on a bridge's ports. One that two networks claim is given to neither, because the
// flows that name it may be those of either.
func (p *vlanPool) recover(interfaces map[string]vswitch.Interface, bridge string) {
	var claims set.Index[model.LocalVLAN, networkKey]
	for _, iface := range interfaces {
		key, ok := recordedNetwork(iface.Port.OtherConfig)
		if tag := iface.Port.Tag; ok && iface.Bridge == bridge && model.MinLocalVLAN <= tag && tag <= model.MaxLocalVLAN {
			claims.Add(key, tag)
		}
	}
	p.recorded = map[networkKey]model.LocalVLAN{}
	for vlan, keys := range claims {
		p.avoid(vlan)
		for key := range keys {
			if other, ok := p.recorded[key]; len(keys) == 1 && (!ok || vlan < other) {
				p.recorded[key] = vlan
			}
		}
	}
}

// endRecovery forgets the records. The flows that went with them are about to be replaced.
func (p *vlanPool) endRecovery() { p.recorded = nil }

func (p *vlanPool) avoid(vlan model.LocalVLAN) {
	if !p.used.Has(vlan) {
		p.avoided.Add(vlan)
	}
}

// allocate returns a VLAN for a network, and whether the network had it before the agent started.
func (p *vlanPool) allocate(key networkKey) (vlan model.LocalVLAN, recovered bool, err error) {
	vlan, recovered = p.recorded[key]
	if recovered = recovered && !p.used.Has(vlan); !recovered {
		if vlan = p.next(); vlan == 0 {
			return 0, false, errNoVLAN
		}
		p.last = vlan
	}
	p.used.Add(vlan)
	delete(p.avoided, vlan)
	return vlan, recovered, nil
}

// next returns zero if no VLAN is free.
func (p *vlanPool) next() (fallback model.LocalVLAN) {
	for i := range model.MaxLocalVLAN {
		switch vlan := (p.last+i)%model.MaxLocalVLAN + model.MinLocalVLAN; {
		case p.used.Has(vlan):
		case !p.avoided.Has(vlan):
			return vlan
		case fallback == 0:
			fallback = vlan
		}
	}
	return fallback
}

func (p *vlanPool) release(vlan model.LocalVLAN) { p.released = append(p.released, vlan) }

// recycle frees the released VLANs.
func (p *vlanPool) recycle() {
	for _, vlan := range p.released {
		delete(p.used, vlan)
	}
	p.released = nil
}
