package topology

import (
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

// A running source, for node1 of the sample, inside a synctest bubble.
type runningSource struct {
	*SwitchSource
	t       *testing.T
	reloads chan os.Signal
	updates chan model.SwitchUpdate
}

var node1 = model.SwitchSettings{Host: "node1", Tunnels: model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN}}}

func vxlanTo(peer netip.Addr) model.Tunnel { return model.Tunnel{Type: model.NetworkVXLAN, Peer: peer} }

func withSwitchSource(t *testing.T, test func(*runningSource)) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "t.yaml")
		if err := os.WriteFile(path, []byte(sample(t)), 0o600); err != nil {
			t.Fatal(err)
		}
		s := &runningSource{t: t, reloads: make(chan os.Signal), updates: make(chan model.SwitchUpdate)}
		var err error
		if s.SwitchSource, err = NewSwitchSource(path, node1, s.reloads, slog.New(slog.DiscardHandler)); err != nil {
			t.Fatal(err)
		}
		go func() {
			if err := s.Run(t.Context(), s.updates); err != nil {
				t.Error(err)
			}
		}()
		test(s)
	})
}

func (s *runningSource) report(state model.PortState, ids ...model.PortID) {
	event := model.SwitchEvent{Ports: map[model.PortID]model.PortState{}}
	for _, id := range ids {
		event.Ports[id] = state
	}
	s.Notify(event)
}

// edit reloads the sample with replacements.
func (s *runningSource) edit(oldNew ...string) {
	if err := os.WriteFile(s.path, []byte(strings.NewReplacer(oldNew...).Replace(sample(s.t))), 0o600); err != nil {
		s.t.Fatal(err)
	}
	s.reloads <- syscall.SIGHUP
}

func (s *runningSource) expect(want model.SwitchUpdate) {
	s.t.Helper()
	want.Synced, want.TunnelsSynced = true, true
	if diff := cmp.Diff(want, <-s.updates, byValue); diff != "" {
		s.t.Errorf("-want +got:\n%s", diff)
	}
}

func (s *runningSource) expectNothing() {
	s.t.Helper()
	synctest.Wait()
	select {
	case update := <-s.updates:
		s.t.Errorf("got %+v", update)
	default:
	}
}

func addrs(texts ...string) (parsed []netip.Addr) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParseAddr(text))
	}
	return parsed
}

// vrrp is what an address pair that covers every address adds to a group.
var vrrp = []model.Member{{Prefix: netip.MustParsePrefix("0.0.0.0/0"), MAC: model.MAC{0, 0, 0x5e, 0, 1, 1}}}

func hosts(texts ...string) (parsed []model.Member) {
	for _, addr := range addrs(texts...) {
		parsed = append(parsed, model.Member{Prefix: netip.PrefixFrom(addr, addr.BitLen())})
	}
	return parsed
}

var (
	node2      = netip.MustParseAddr("192.0.2.2")
	officePort = &model.Port{
		ID: "1e3", Network: "office", Segment: model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "physnet1", ID: 10},
		MAC: model.MAC{0x52, 0x54, 0, 0x12, 0x34, 0x56}, Owner: "compute:topology", AdminUp: true,
	}
)

func TestFirstUpdateIsTheNodesShare(t *testing.T) {
	withSwitchSource(t, func(s *runningSource) {
		s.expectNothing()
		s.report(model.PortPlugged, "web", "1e3", "db1", "stranger")
		s.expect(model.SwitchUpdate{
			Revision: 1, Release: model.Zed,
			Ports: map[model.PortID]*model.Port{"db1": nil, "stranger": nil, "1e3": officePort, "web": {
				ID: "web", Network: "blue", Segment: model.Segment{Type: model.NetworkVXLAN, ID: 100},
				MAC: model.MAC{0xfa, 0x16, 0x3e, 5: 1}, IPs: addrs("10.0.0.1", "fd00::1"),
				Owner: "compute:topology", AdminUp: true, PortSecurity: true, Groups: []model.GroupID{"web"},
			}},
			Groups: map[model.GroupID]*model.SecurityGroup{"web": {ID: "web", Rules: []model.Rule{
				{ID: "web-0", Direction: model.Egress, Family: model.IPv4},
				{
					ID: "web-1", Direction: model.Ingress, Family: model.IPv6, Protocol: model.TCP,
					Ports: &model.PortRange{Min: 8000, Max: 8099}, RemotePrefix: netip.MustParsePrefix("fd00::/64"),
				},
				{
					ID: "web-2", Direction: model.Ingress, Family: model.IPv6, Protocol: model.ICMPv6,
					ICMPType: new(uint8(128)), ICMPCode: new(uint8(0)),
				},
				{ID: "web-3", Direction: model.Ingress, Family: model.IPv4, Protocol: 47, RemoteSet: "db"},
			}}},
			// The address pair 0.0.0.0/0 adds nothing, and the port that is down is not forwarded to.
			AddressSets: map[model.AddressSetID][]model.Member{"db": append(vrrp, hosts("10.0.0.2", "10.0.0.3", "10.0.0.100")...)},
			Forwarding: map[model.NetworkID]*model.Forwarding{"blue": {
				Flood:   []netip.Addr{node2},
				Remotes: []model.RemotePort{{MAC: model.MAC{0xfa, 0x16, 0x3e, 5: 2}, IPs: addrs("10.0.0.2"), Peer: node2}},
			}},
			Tunnels: map[model.Tunnel]bool{vxlanTo(node2): true},
		})
	})
}

func TestPortIsAnsweredEachTimeItIsPluggedAndOnlyThen(t *testing.T) {
	withSwitchSource(t, func(s *runningSource) {
		s.report(model.PortPlugged)
		<-s.updates
		for range 2 {
			s.report(model.PortPlugged, "1e3")
			s.expect(model.SwitchUpdate{Revision: 1, Ports: map[model.PortID]*model.Port{"1e3": officePort}})
			s.report(model.PortUp, "1e3")
			s.expectNothing()
		}
		s.report(model.PortUnplugged, "1e3")
		s.edit("vlan: 010", "vlan: 11")
		s.expect(model.SwitchUpdate{Revision: 2})
	})
}

func TestReloadSendsOnlyWhatChanged(t *testing.T) {
	withSwitchSource(t, func(s *runningSource) {
		s.report(model.PortPlugged, "web", "1e3")
		<-s.updates
		s.edit()
		s.expect(model.SwitchUpdate{Revision: 2})
		s.edit("10.0.0.3", "10.0.0.4")
		s.expect(model.SwitchUpdate{
			Revision:    3,
			AddressSets: map[model.AddressSetID][]model.Member{"db": append(vrrp, hosts("10.0.0.2", "10.0.0.4", "10.0.0.100")...)},
		})
		s.edit("    node: node1", "    node: node2", "192.0.2.2", "192.0.2.3")
		s.expect(model.SwitchUpdate{
			Revision:    4,
			Ports:       map[model.PortID]*model.Port{"web": nil},
			Groups:      map[model.GroupID]*model.SecurityGroup{"web": nil},
			AddressSets: map[model.AddressSetID][]model.Member{"db": nil},
			Forwarding:  map[model.NetworkID]*model.Forwarding{"blue": nil},
			Tunnels:     map[model.Tunnel]bool{vxlanTo(node2): false, vxlanTo(node2.Next()): true},
		})
	})
}

func TestBadReloadKeepsTheLastGoodState(t *testing.T) {
	withSwitchSource(t, func(s *runningSource) {
		s.report(model.PortPlugged)
		<-s.updates
		for reason, edit := range map[string][]string{
			"t.yaml:7: networks[1].vlan": {"vlan: 010", "vlan: 5000"},
			`no node called "node1"`:     {"node1", "node3"},
			"extensions = qos":           {"    node: node1", "    node: node1\n    qos: {dscp: 0}"},
			"restart its agent":          {"192.0.2.1", "192.0.2.9"},
		} {
			s.edit(edit...)
			s.expectNothing()
			if got := s.Status().Error; !strings.Contains(got, reason) {
				t.Errorf("status has %q, want %q", got, reason)
			}
			s.report(model.PortPlugged, "1e3")
			s.expect(model.SwitchUpdate{Revision: 1, Ports: map[model.PortID]*model.Port{"1e3": officePort}})
		}
		s.edit()
		s.expect(model.SwitchUpdate{Revision: 2})
		if got := s.Status().Error; got != "" {
			t.Errorf("status still has %q", got)
		}
	})
}

func TestNotifyDoesNotWaitForTheAgent(t *testing.T) {
	withSwitchSource(t, func(s *runningSource) {
		s.report(model.PortPlugged)
		synctest.Wait()
		for range 1000 {
			s.report(model.PortPlugged, "1e3")
		}
		<-s.updates
		s.expect(model.SwitchUpdate{Revision: 1, Ports: map[model.PortID]*model.Port{"1e3": officePort}})
	})
}
