package admin

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/model"
)

func TestFindPort(t *testing.T) {
	shared, own := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("fd00::1")
	ports := []Port{
		{ID: "web", Device: "tap1", Network: "blue", MAC: model.MAC{2, 5: 1}, Addresses: []netip.Addr{shared, own}},
		{ID: "web2", Device: "tap2", Network: "red", Addresses: []netip.Addr{shared}},
		{ID: "db", Device: "tap3"},
	}
	for name, want := range map[string]model.PortID{
		"web": "web", "d": "db", "tap2": "web2", "FD00:0::1": "web", "02:00:00:00:00:01": "web",
	} {
		if got, err := FindPort(ports, name); err != nil || got.ID != want {
			t.Errorf("%q: got %q, %v; want %q", name, got.ID, err, want)
		}
	}
	for _, name := range []string{"we", "10.0.0.1"} {
		_, err := FindPort(ports, name)
		if err == nil || !strings.Contains(err.Error(), "web, device tap1, network blue\n  web2, device tap2, network red") {
			t.Errorf("%q: got %v; want both candidates", name, err)
		}
	}
	for _, name := range []string{"", "tap", "10.0.0.2"} {
		if _, err := FindPort(ports, name); !errors.Is(err, ErrNoSuchPort) {
			t.Errorf("%q: got %v", name, err)
		}
	}
}
