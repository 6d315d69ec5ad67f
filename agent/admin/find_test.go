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
		{ID: "db", Name: "my data", Device: "tap3"},
		// A tenant's name must not stand for what an operator takes for another port.
		{ID: "x1", Name: "tap2"}, {ID: "x2", Name: "10.0.0.2"}, {ID: "x3", Name: "web"}, {ID: "x4", Name: "3f2a81c0"}, {ID: "3f2a81c0-5e"},
		{ID: "x5", Name: "3f"},
	}
	for name, want := range map[string]model.PortID{
		"my data": "db", `"my data"`: "db", "3f2a81c0": "3f2a81c0-5e", "3f": "x5",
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

func TestFindNetworkAndRouter(t *testing.T) {
	ports := []Port{{Network: "n1", NetworkName: "blue"}, {Network: "n1", NetworkName: "blue"}, {Network: "n2"}, {}}
	if got, err := FindNetwork(ports, "blue"); got != "n1" {
		t.Errorf("got %q, %v", got, err)
	}
	routers := []Router{{ID: "r1", Name: "a\nb"}, {ID: "r2", Name: "a\nb"}}
	if _, err := FindRouter(routers, "a\nb"); err == nil || !strings.HasSuffix(err.Error(), "\n  r1 (\"a\\nb\")\n  r2 (\"a\\nb\")") {
		t.Errorf("got %v; want both candidates", err)
	}
}
