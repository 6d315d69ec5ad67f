package ovs

import (
	"maps"
	"testing"

	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

func TestParseMeters(t *testing.T) {
	got := parseMeters(`OFPST_METER_CONFIG reply (OF1.4) (xid=0x2): flags=[more]
meter=1 pktps bands=
type=drop rate=1000

meter=70000 pktps burst stats bands=
type=drop rate=2000 burst_size=3000
OFPST_METER_CONFIG reply (OF1.4) (xid=0x2):
meter=3 kbps bands=
type=drop rate=1000

meter=controller pktps bands=
type=drop rate=100
`)
	if want := (map[flows.MeterID]vswitch.Meter{1: {Rate: 1000}, 70000: {Rate: 2000, Burst: 3000}, 3: {Rate: 1000, Kilobits: true}}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
