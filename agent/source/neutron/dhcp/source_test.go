package dhcp

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"shunt/agent/dhcp/plan"
	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/test/rpctest"
)

type fields = rpctest.Fields

var (
	networkID = model.NetworkID(rpctest.UUID(100))
	subnetID  = rpctest.UUID(101)
	// Python: "dhcp%s-%s" % (uuid.uuid5(uuid.NAMESPACE_DNS, "node1"), network)
	ownDevice = "dhcp8461c769-9756-5dd2-a662-868702182d0e-" + string(networkID)
)

// wire returns the nth port, which has the nth address.
func wire(n, revision int, owner, device string) fields {
	address := fmt.Sprint("10.0.0.", n)
	return fields{
		"id": rpctest.UUID(n), "network_id": networkID, "project_id": "owner", "revision_number": revision, "device_owner": owner, "device_id": device,
		"mac_address": fmt.Sprintf("02:00:00:00:00:%02x", n), "fixed_ips": []fields{{"subnet_id": subnetID, "ip_address": address}},
		"extra_dhcp_opts": []fields{{"opt_name": "67", "opt_value": fmt.Sprint("revision", revision), "ip_version": 4}},
		"dns_assignment":  []fields{{"ip_address": address, "hostname": "web", "fqdn": "web.example."}},
	}
}

func ownPort() fields                  { return wire(2, 1, model.OwnerDHCP, ownDevice) }
func guestPort(n, revision int) fields { return wire(n, revision, "compute:nova", "vm") }

func wireNet(ports ...fields) fields {
	return fields{"id": networkID, "project_id": "owner", "admin_state_up": true, "mtu": 1450, "ports": append([]fields{}, ports...), "subnets": []fields{{
		"id": subnetID, "enable_dhcp": true, "cidr": "10.0.0.0/24", "gateway_ip": "10.0.0.1", "dns_nameservers": []string{"10.0.0.53"},
		"host_routes": []fields{{"destination": "192.0.2.0/24", "nexthop": "10.0.0.9"}},
	}}}
}

// cloud has one network, which is scheduled to the source's node.
type cloud struct {
	t *testing.T
	*Source
	network any
	// calls has the methods since it was last taken. during runs between reading the network and answering.
	calls  []string
	during func() error
}

func newCloud(t *testing.T, network any) *cloud {
	source, err := New(rpctest.Offline, model.DHCPSettings{Host: "node1.example"}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	s := &cloud{t: t, Source: source, network: network, during: func() error { return nil }}
	source.Exchange, source.notices = s.answer, make(chan model.DHCPNotice, 100)
	source.resync(t.Context())
	return s
}

func listed(t *testing.T, ports ...fields) *cloud {
	s := newCloud(t, wireNet(ports...))
	s.list()
	return s
}

func (s *cloud) list() {
	s.t.Helper()
	if _, err := s.NetworkIDs(s.t.Context()); err != nil {
		s.t.Fatal(err)
	}
	s.calls = nil
}

func (s *cloud) answer(_ context.Context, request oslo.Request, result any) error {
	s.calls = append(s.calls, request.Method)
	reply := rpctest.ToJSON(map[string]any{
		"get_active_networks_info": []any{s.network}, "get_network_info": s.network, "create_dhcp_port": ownPort(), "update_dhcp_port": wire(2, 2, model.OwnerDHCP, ownDevice),
	}[request.Method])
	if err := s.during(); err != nil || result == nil {
		return err
	}
	return json.Unmarshal(reply, result)
}

func (s *cloud) tell(method string, payload fields) {
	s.t.Helper()
	if err := s.endpoint().Methods[method](s.t.Context(), rpctest.ToJSON(fields{"payload": payload})); err != nil {
		s.t.Fatal(err)
	}
}

func (s *cloud) deletePort(n int) {
	s.tell("port_delete_end", fields{"network_id": networkID, "port_id": rpctest.UUID(n)})
}

// want asks as the agent does, and expects that to take the calls.
func (s *cloud) want(calls ...string) *model.DHCPNetwork {
	s.t.Helper()
	want, err := s.Network(s.t.Context(), networkID)
	if err != nil {
		s.t.Fatal(err)
	}
	rpctest.Expect(s.t, "calls", s.calls, calls)
	s.calls = nil
	return want
}

func (s *cloud) expectGuests(want *model.DHCPNetwork, guests ...string) {
	s.t.Helper()
	var got []string
	for _, port := range want.Ports {
		if port.NeedsDHCP() {
			got = append(got, fmt.Sprint(port.Addresses[0].Address, " ", port.Options[0].Value))
		}
	}
	rpctest.Expect(s.t, "guests", got, guests)
}

func TestNoticesOfPortsCostNoCallAndMayComeLate(t *testing.T) {
	s := listed(t, ownPort())
	s.tell("port_create_end", fields{"port": guestPort(5, 1)})
	s.tell("port_update_end", fields{"port": guestPort(5, 3)})
	s.deletePort(6)
	s.tell("port_create_end", fields{"port": guestPort(6, 1)})
	s.expectGuests(s.want(), "10.0.0.5 revision3")

	s.tell("port_update_end", fields{"port": guestPort(5, 2)})
	s.network = wireNet(ownPort(), guestPort(5, 3))
	s.expectGuests(s.want("get_network_info"), "10.0.0.5 revision3")
}

func TestAnAnswerDoesNotUndoTheNoticesThatOvertookIt(t *testing.T) {
	s := newCloud(t, wireNet(ownPort(), guestPort(5, 1), guestPort(6, 1)))
	s.during = func() error {
		s.tell("port_update_end", fields{"port": guestPort(5, 2)})
		s.deletePort(6)
		s.tell("port_create_end", fields{"port": guestPort(7, 1)})
		return nil
	}
	s.list()
	s.expectGuests(s.want(), "10.0.0.5 revision2", "10.0.0.7 revision1")
}

func TestTwoPortsWithOneAddressAreSettledByTheServer(t *testing.T) {
	s := listed(t, ownPort(), guestPort(5, 1))
	heir := guestPort(5, 7)
	heir["id"] = rpctest.UUID(6)
	s.network = wireNet(ownPort(), heir)
	s.tell("port_create_end", fields{"port": heir})
	s.expectGuests(s.want("get_network_info"), "10.0.0.5 revision7")
}

func TestOnlyWhatIsServedAsItIsNowIsReported(t *testing.T) {
	s := listed(t, ownPort())
	reported := func() []model.PortID { _, ids := s.take(s.announced); return ids }
	s.tell("port_create_end", fields{"port": guestPort(5, 1)})
	earlier := s.want()
	rpctest.Expect(t, "before it is served", reported(), nil)
	s.tell("port_update_end", fields{"port": guestPort(5, 2)})
	s.SetReady(networkID, earlier.Ports)
	rpctest.Expect(t, "with an earlier state served", reported(), nil)
	s.SetReady(networkID, s.want().Ports)
	rpctest.Expect(t, "once it is served", reported(), []model.PortID{model.PortID(rpctest.UUID(5))})
	s.SetReady(networkID, s.want().Ports)
	rpctest.Expect(t, "when nothing has changed", reported(), nil)

	s.resync(t.Context())
	s.network = wireNet(ownPort(), guestPort(5, 2))
	s.list()
	s.SetReady(networkID, s.want().Ports)
	if _, ids := s.take(s.found); !slices.Contains(ids, model.PortID(rpctest.UUID(5))) {
		t.Errorf("after an outage, %v are reported", ids)
	}
}

func TestAPortIsNotReportedFromANetworkThatHasChangedSince(t *testing.T) {
	s := listed(t, ownPort())
	s.tell("port_create_end", fields{"port": guestPort(5, 1)})
	earlier := s.want()
	network := wireNet(ownPort(), guestPort(5, 1))
	network["mtu"] = 1300
	s.network = network
	s.list()
	s.SetReady(networkID, earlier.Ports)
	_, ids := s.take(s.announced)
	rpctest.Expect(t, "with the earlier network served", ids, nil)
	s.SetReady(networkID, s.want().Ports)
	_, ids = s.take(s.announced)
	rpctest.Expect(t, "once it is served", ids, []model.PortID{model.PortID(rpctest.UUID(5))})
}

func TestTheServersPort(t *testing.T) {
	impostor := wire(3, 1, "compute:nova", ownDevice)
	impostor["project_id"] = "another"
	for name, c := range map[string]struct {
		ports []fields
		calls []string
	}{
		"is the stock agent's":               {[]fields{ownPort()}, nil},
		"is made":                            {nil, []string{"create_dhcp_port"}},
		"is a reserved one":                  {[]fields{wire(2, 1, model.OwnerDHCP, model.ReservedDHCPPort)}, []string{"update_dhcp_port"}},
		"is not another agent's":             {[]fields{wire(3, 1, model.OwnerDHCP, "dhcp-other")}, []string{"create_dhcp_port"}},
		"is not one that a tenant has named": {[]fields{impostor}, []string{"create_dhcp_port"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := listed(t, c.ports...)
			rpctest.Expect(t, "the port", s.want(c.calls...).Servers[0].Port, model.PortID(rpctest.UUID(2)))
			s.want()
		})
	}
}

func TestAPortThatCannotBeMadeIsTriedAgain(t *testing.T) {
	s := listed(t)
	s.during = func() error { return oslo.ErrNoServer }
	if want := s.want("create_dhcp_port"); want.Incomplete == nil {
		t.Error("the network is taken for complete")
	}
	s.want()
	// The call that timed out has done its work.
	s.during, s.network = func() error { return nil }, wireNet(ownPort())
	rpctest.Expect(t, "due", s.dueAgain(time.Now().Add(time.Hour)), []model.NetworkID{networkID})
	if want := s.want("get_network_info"); want.Incomplete != nil {
		t.Error(want.Incomplete)
	}
}

func TestAnErrorIsNoDeletion(t *testing.T) {
	s := listed(t, ownPort(), guestPort(5, 1))
	s.tell("subnet_update_end", fields{"subnet": fields{"network_id": networkID}})
	s.during = func() error { return oslo.ErrDisconnected }
	if _, err := s.Network(t.Context(), networkID); err == nil {
		t.Error("the failure is hidden")
	}
	s.during, s.calls = func() error { return nil }, nil
	broken := guestPort(5, 2)
	broken["mac_address"] = "none"
	s.network = wireNet(ownPort(), broken)
	s.expectGuests(s.want("get_network_info"), "10.0.0.5 revision1")

	s.network = fields{"id": networkID}
	s.list()
	if want := s.want(); want == nil || want.Invalid == nil {
		t.Errorf("half a network is taken for %+v", want)
	}
}

func TestANetworkThatIsTakenAwayGivesBackItsPort(t *testing.T) {
	s := listed(t, ownPort())
	s.tell("network_delete_end", fields{"network_id": networkID})
	if want := s.want("get_network_info", "release_dhcp_port"); want != nil {
		t.Errorf("it is still served: %+v", want)
	}
	s.tell("port_create_end", fields{"port": guestPort(5, 1)})
	if want := s.want(); want != nil {
		t.Errorf("a late notice has brought it back: %+v", want)
	}
}

func TestANoticeOfAPortShowsThatItsNetworkIsScheduled(t *testing.T) {
	s := newCloud(t, wireNet(guestPort(5, 1)))
	s.tell("port_create_end", fields{"port": guestPort(5, 1)})
	rpctest.Expect(t, "the notice", (<-s.notices).Changed, []model.NetworkID{networkID})
	s.expectGuests(s.want("get_network_info", "create_dhcp_port"), "10.0.0.5 revision1")
}

// FuzzNetwork replaces one value of the server's answer, and follows that into dnsmasq's files.
func FuzzNetwork(f *testing.F) {
	network := rpctest.ToJSON(wireNet(ownPort(), guestPort(5, 1)))
	_, _, places := rpctest.Replace(network, 0, "")
	for place := range uint16(places) {
		for _, text := range []string{"", "null", "[null]", "a\ndhcp-script=/bin/sh", "::/0", "fe80::1%a\nb"} {
			f.Add(place, text)
		}
	}
	f.Fuzz(func(t *testing.T, place uint16, text string) {
		changed, _, _ := rpctest.Replace(network, max(1, place%uint16(places)), text)
		s := newCloud(t, changed)
		if _, err := s.NetworkIDs(t.Context()); err != nil {
			return
		}
		want, err := s.Network(t.Context(), networkID)
		if err != nil || want == nil || want.Invalid != nil {
			return
		}
		compiled, err := plan.Compile(want, &model.DHCPSettings{}, plan.Facts{IPv6: true})
		if err != nil {
			t.Fatal(err)
		}
		for _, server := range compiled.Servers {
			for line := range strings.Lines(server.Files[plan.HostsFile] + server.Files[plan.OptionsFile]) {
				if _, err := model.ParseMAC(strings.Split(line, ",")[0]); err != nil && !strings.HasPrefix(line, "tag:") {
					t.Errorf("%q has added the line %q", text, line)
				}
			}
			if slices.ContainsFunc(server.Dnsmasq.Args, func(arg string) bool { return !strings.HasPrefix(arg, "--") || strings.ContainsAny(arg, " \n") }) {
				t.Errorf("%q has made the arguments %q", text, server.Dnsmasq.Args)
			}
		}
	})
}
