package loader

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
)

func TestARouterThatDoesNotFitNewMapsLeavesTheOthersFast(t *testing.T) {
	r := newRouterRig(t, TC)
	large := &model.Router{ID: "large", Gateway: &model.Gateway{RouterPort: model.RouterPort{Network: "other", AdminUp: true}}}
	for n := range r.fastPath.collection.Maps[bpf.ShuntMapFloatingIps].MaxEntries()/2 + 1 {
		address := netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, 10<<24+n)))
		large.FloatingIPs = append(large.FloatingIPs, model.FloatingIP{Address: address, FixedIP: address})
	}
	r.routers.Close()
	must(t, r.routers.Add(Router{Router: large}))
	_, err := r.routers.Refresh()
	must(t, err)
	if dropped := r.routers.Dropped(); len(dropped) != 1 || !errors.Is(dropped[large.ID], ErrNoRoom) {
		t.Errorf("the dropped routers are %v", dropped)
	}
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
}

func TestCachesThatMakeTheirOwnRoomHaveNoFill(t *testing.T) {
	r := newRig(t, TC)
	fills, err := r.inspect().Fill()
	must(t, err)
	for name, m := range r.fastPath.collection.Maps {
		listed := slices.ContainsFunc(fills, func(fill Fill) bool { return fill.Map == name })
		if m.Type() == ebpf.LRUHash && listed || m.Type() == ebpf.Hash && !listed {
			t.Errorf("the map %s, of type %s, has a fill: %t", name, m.Type(), listed)
		}
	}
}
