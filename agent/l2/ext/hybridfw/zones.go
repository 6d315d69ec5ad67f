package hybridfw

import (
	"errors"
	"math"

	"shunt/agent/model"
	"shunt/agent/set"
)

// firstZone lies above the local VLANs, which are the zones of the openvswitch firewall.
const firstZone model.Zone = 4097

var errNoZone = errors.New("every conntrack zone is in use")

// zonePool gives each filtered port of the hybrid firewall a conntrack zone of its own.
type zonePool struct {
	// inherited has the zones of an earlier agent's ports, by tap, until they are claimed.
	inherited map[string]model.Zone
	// used includes released, the zones whose connections have yet to be deleted.
	used, released set.Of[model.Zone]
	last           model.Zone
}

func (z *zonePool) inherit(zones map[string]model.Zone) {
	z.inherited = map[string]model.Zone{}
	for tap, zone := range zones {
		if zone != 0 && !z.used.Has(zone) {
			z.inherited[tap], z.last = zone, max(z.last, zone)
			z.used.Add(zone)
		}
	}
}

// claim returns the zone that a port had under the earlier agent, or zero.
func (z *zonePool) claim(id model.PortID) model.Zone {
	zone := z.inherited[id.TapDevice()]
	delete(z.inherited, id.TapDevice())
	return zone
}

func (z *zonePool) releaseUnclaimed() {
	for _, zone := range z.inherited {
		z.released.Add(zone)
	}
	z.inherited = nil
}

// allocate goes round, so that a zone rests for as long as it can.
func (z *zonePool) allocate() (model.Zone, error) {
	for range math.MaxUint16 {
		if z.last = max(z.last+1, firstZone); !z.used.Has(z.last) {
			z.used.Add(z.last)
			return z.last, nil
		}
	}
	return 0, errNoZone
}

// recycle is called once the released zones are empty.
func (z *zonePool) recycle() {
	for zone := range z.released {
		delete(z.used, zone)
	}
	z.released = nil
}
