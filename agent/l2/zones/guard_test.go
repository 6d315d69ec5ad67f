package zones

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

func TestOnlyZonesOverTheirShareAreLimited(t *testing.T) {
	for name, c := range map[string]struct {
		held  map[model.Zone]int
		over  []model.Zone
		level int
	}{
		"one is greedy":               {map[model.Zone]int{0: 5, 1: 60, 2: 12, 3: 3}, []model.Zone{1}, 50},
		"a guest with several NICs":   {map[model.Zone]int{1: 26, 2: 26, 3: 26, 4: 4}, []model.Zone{1, 2, 3}, 22},
		"the node itself is greedy":   {map[model.Zone]int{0: 75, 1: 8, 2: 2}, nil, 60},
		"the node and a guest":        {map[model.Zone]int{0: 45, 1: 45}, []model.Zone{1}, 35},
		"there is room for all of it": {map[model.Zone]int{1: 60, 2: 10}, nil, 60},
	} {
		over, level := overShare(c.held, 70)
		if got := slices.Sorted(maps.Keys(over)); !slices.Equal(got, c.over) || level != c.level {
			t.Errorf("%s: zones %v are over %d, want %v over %d", name, got, level, c.over, c.level)
		}
	}
}

func TestANeighboursEstablishedConnectionIsEvictedLast(t *testing.T) {
	from := func(source string, assured bool) conntrack.Entry {
		return conntrack.Entry{Original: model.Tuple{Source: netip.MustParseAddrPort(source)}, Assured: assured}
	}
	var got []uint16
	for _, entry := range inOrderOfEviction([]conntrack.Entry{
		from("10.0.0.1:4", true), from("10.0.0.2:3", true), from("10.0.0.3:2", false), from("10.0.0.2:1", false),
	}) {
		got = append(got, entry.Original.Source.Port())
	}
	if !slices.IsSorted(got) {
		t.Errorf("the order is %v", got)
	}
}
