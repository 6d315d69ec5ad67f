package metadata

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

var (
	blue, red = model.NetworkID(rpctest.UUID(1)), model.NetworkID(rpctest.UUID(2))
	router    = model.RouterID(rpctest.UUID(3))
	address   = netip.MustParseAddr("10.0.0.5")
	mac       = model.MAC{0xfa, 0x16, 0x3e, 0, 0, 5}

	onBlue       = model.Guest{Proxy: model.MetadataProxy{Network: blue}, Address: address}
	onRed        = model.Guest{Proxy: model.MetadataProxy{Network: red}, Address: address}
	behindRouter = model.Guest{Proxy: model.MetadataProxy{Router: router}, Address: address}
)

type port struct {
	wirePort
	owner   string
	address netip.Addr
	mac     model.MAC
}

func instancePort(network model.NetworkID, instance string) port {
	return port{wirePort{network, instance, "project"}, "compute:nova", address, mac}
}

func routerPort(network model.NetworkID) port {
	return port{wirePort: wirePort{network, string(router), "project"}, owner: model.OwnerRouterInterface}
}

// server answers get_ports as neutron-server does, to which an empty filter is none.
type server struct {
	t *testing.T
	*Source
	ports []port
	calls int
	// during runs between reading the ports and answering.
	during func() error
	// connection stands for the one to the broker.
	connection context.Context
}

func newServer(t *testing.T, ports ...port) *server {
	source, err := New(rpctest.Offline, model.MetadataAgentSettings{}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	s := &server{t: t, Source: source, ports: ports, during: func() error { return nil }, connection: t.Context()}
	source.Exchange = s.answer
	return s
}

func admits[T comparable](filter []T, value T) bool {
	return len(filter) == 0 || slices.Contains(filter, value)
}

func (s *server) answer(_ context.Context, request oslo.Request, result any) error {
	var args struct {
		Filters struct {
			Networks []model.NetworkID `json:"network_id"`
			Devices  []string          `json:"device_id"`
			Owners   []string          `json:"device_owner"`
			MACs     []model.MAC       `json:"mac_address"`
			Fixed    struct {
				Addresses []netip.Addr `json:"ip_address"`
			} `json:"fixed_ips"`
		}
	}
	err := json.Unmarshal(rpctest.ToJSON(request.Args), &args)
	f, found := args.Filters, []wirePort{}
	for _, p := range s.ports {
		if admits(f.Networks, p.Network) && admits(f.Devices, p.Device) && admits(f.Owners, p.owner) && admits(f.MACs, p.mac) && admits(f.Fixed.Addresses, p.address) {
			found = append(found, p.wirePort)
		}
	}
	s.calls++
	return errors.Join(err, s.during(), json.Unmarshal(rpctest.ToJSON(found), result))
}

func (s *server) push(event string, p port) {
	fields := rpctest.Fields{"network_id": p.Network, "device_id": p.Device}
	if event == "deleted" {
		fields = rpctest.Fields{}
	}
	if err := s.portsPushed(s.connection, rpc.Push{Event: event, Objects: []rpc.Object{rpctest.NewObject(9, 1, fields)}}); err != nil {
		s.t.Fatal(err)
	}
}

func (s *server) expect(guest model.Guest, want string) {
	s.t.Helper()
	if got, err := s.Instance(s.t.Context(), guest); err != nil || got.ID != want {
		s.t.Errorf("%v is %q (%v), want %q", guest, got.ID, err, want)
	}
}

func TestOverlappingAddresses(t *testing.T) {
	s := newServer(t, instancePort(blue, "blue"), instancePort(red, "red"))
	s.push("updated", port{})
	s.expect(onBlue, "blue")
	s.expect(onRed, "red")
	s.expect(model.Guest{Proxy: onRed.Proxy, Address: mac.LinkLocal()}, "red")
	s.expect(model.Guest{Proxy: onRed.Proxy, Address: netip.MustParseAddr("fe80::1")}, "")
	s.expect(model.Guest{Proxy: model.MetadataProxy{Network: "no UUID"}, Address: address}, "")

	s.ports = append(s.ports, routerPort(red))
	s.expect(behindRouter, "red")
	s.ports = append(s.ports, routerPort(blue))
	s.push("created", routerPort(blue))
	s.expect(behindRouter, "")
}

func TestNoOneIsFound(t *testing.T) {
	// Without interfaces, a router's filter would be empty.
	newServer(t, instancePort(blue, "vm")).expect(behindRouter, "")
	// Anyone can give a port a router's ID, but not its owner.
	newServer(t, instancePort(blue, "vm"), port{wirePort: routerPort(blue).wirePort}).expect(behindRouter, "")
	for _, instance := range []string{"", "vm\r\nX-Tenant-ID: other", "vm ", "é"} {
		newServer(t, instancePort(blue, instance)).expect(onBlue, "")
	}
}

// Each case has the address pass from one instance to another just after a look-up.
func TestAReusedAddress(t *testing.T) {
	for name, then := range map[string]func(*server, context.CancelFunc){
		"the deletion is pushed": func(s *server, _ context.CancelFunc) { s.push("deleted", port{}) },
		"the new port is pushed": func(s *server, _ context.CancelFunc) { s.push("created", s.ports[0]) },
		"the connection is lost": func(_ *server, disconnect context.CancelFunc) { disconnect() },
		"no push comes":          func(*server, context.CancelFunc) { time.Sleep(reuse + time.Millisecond) },
	} {
		for _, guest := range []model.Guest{onBlue, behindRouter} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := newServer(t, instancePort(blue, "earlier"), routerPort(blue))
					connection, disconnect := context.WithCancel(t.Context())
					defer disconnect()
					s.connection = connection
					s.push("updated", s.ports[0])
					s.expect(guest, "earlier")
					s.calls = 0
					s.push("updated", instancePort(red, "elsewhere"))
					s.expect(guest, "earlier")
					rpctest.Expect(t, "calls for the second request", s.calls, 0)

					s.ports[0].Device = "later"
					then(s, disconnect)
					s.expect(guest, "later")
				})
			})
		}
	}
}

func TestALookUpThatAPushOvertakesIsNotShared(t *testing.T) {
	for _, guest := range []model.Guest{onBlue, behindRouter} {
		s := newServer(t, instancePort(blue, "earlier"), routerPort(blue))
		s.push("updated", s.ports[0])
		last := map[model.Guest]int{onBlue: 1, behindRouter: 2}[guest]
		s.during = func() error {
			if s.calls == last {
				s.ports[0].Device = "later"
				s.push("updated", s.ports[0])
			}
			return nil
		}
		s.expect(guest, "earlier")
		s.expect(guest, "later")
	}
}

func TestNothingIsSharedUntilAPushHasBeenHeard(t *testing.T) {
	s := newServer(t, instancePort(blue, "earlier"))
	s.expect(onBlue, "earlier")
	s.ports[0].Device = "later"
	s.expect(onBlue, "later")
}

func TestAFailureIsNeitherSharedNorTakenForNoOne(t *testing.T) {
	s := newServer(t, instancePort(blue, "vm"))
	s.push("updated", s.ports[0])
	s.during = func() error { return oslo.ErrDisconnected }
	if got, err := s.Instance(t.Context(), onBlue); !errors.Is(err, oslo.ErrDisconnected) {
		t.Errorf("got %v, %v", got, err)
	}
	s.during = func() error { return nil }
	s.expect(onBlue, "vm")
}
