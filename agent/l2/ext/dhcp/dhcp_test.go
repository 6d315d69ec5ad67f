package dhcp

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"

	"shunt/agent/datagram"
	"shunt/agent/l2/punt"
	"shunt/agent/model"
)

var (
	extension = Extension{&model.NodeDHCPSettings{IPv6: true, MAC: model.MAC{2, 9}, LeaseSeconds: 800, Domain: "cloud.example"}}
	// port is in subnets without gateways.
	port = &model.Port{MAC: model.MAC{2, 1}, DHCP: []model.DHCPBinding{
		{Address: netip.MustParseAddr("10.0.0.5"), Subnet: model.Subnet{Prefix: netip.MustParsePrefix("10.0.0.0/26")}},
		{Address: netip.MustParseAddr("fd00::5"), Subnet: model.Subnet{Prefix: netip.MustParsePrefix("fd00::/64")}},
	}}
)

func frameOf(mac model.MAC, ipv6 bool, payload []byte) []byte {
	from, to := "0.0.0.0:68", "255.255.255.255:67"
	if ipv6 {
		from, to = "[fe80::1]:546", "[ff02::1:2]:547"
	}
	return datagram.Datagram{
		From: datagram.End{MAC: mac, AddrPort: netip.MustParseAddrPort(from)}, To: datagram.End{AddrPort: netip.MustParseAddrPort(to)}, Payload: payload,
	}.Frames(0)[0]
}

func ipv4Message(kind dhcpv4.MessageType, options ...dhcpv4.Option) []byte {
	options = append(options, dhcpv4.OptMessageType(kind))
	return (&dhcpv4.DHCPv4{OpCode: dhcpv4.OpcodeBootRequest, ClientHWAddr: port.MAC[:], Options: dhcpv4.OptionsFromList(options...)}).ToBytes()
}

// ipv6Message asks for an address, which may be empty.
func ipv6Message(kind dhcpv6.MessageType, address string) []byte {
	asked := &dhcpv6.OptIANA{}
	if address != "" {
		asked.Options.Add(&dhcpv6.OptIAAddress{IPv6Addr: net.ParseIP(address)})
	}
	message := &dhcpv6.Message{MessageType: kind}
	message.AddOption(dhcpv6.OptClientID(&dhcpv6.DUIDLL{HWType: iana.HWTypeEthernet, LinkLayerAddr: port.MAC[:]}))
	message.AddOption(asked)
	return message.ToBytes()
}

// describe says what a frame is answered with.
func describe(t *testing.T, frame []byte) string {
	frames, err := extension.Answer(t.Context(), port, frame)
	switch {
	case errors.Is(err, punt.ErrMalformed):
		return "malformed"
	case err != nil:
		t.Fatal(err)
	case len(frames) == 0:
		return "nothing"
	}
	d, err := datagram.Parse(frames[0])
	if err != nil || d.To.MAC != port.MAC {
		t.Fatalf("the answer goes to %v: %v", d.To, err)
	}
	if d.From.Addr().Is4() {
		m, err := dhcpv4.FromBytes(d.Payload)
		if err != nil {
			t.Fatal(err)
		}
		return fmt.Sprint(m.MessageType(), " ", m.YourIPAddr, " from ", m.ServerIdentifier(), " ", m.BroadcastAddress(), " ", m.Router(), m.ClasslessStaticRoute())
	}
	m, err := dhcpv6.MessageFromBytes(d.Payload)
	if err != nil {
		t.Fatal(err)
	}
	text := m.MessageType.String()
	if status := m.Options.Status(); status != nil {
		text += " " + status.StatusCode.String()
	}
	for _, assigned := range m.Options.IANA() {
		text += fmt.Sprintf(" %d %d", assigned.T1/time.Second, assigned.T2/time.Second)
		for _, a := range assigned.Options.Addresses() {
			text += fmt.Sprintf(" %s/%d", a.IPv6Addr, a.ValidLifetime/time.Second)
		}
	}
	if search := m.Options.DomainSearchList(); search != nil {
		text += fmt.Sprintf(" %q %v", search.ToBytes(), m.Options.DNS())
	}
	return text
}

const resolver = ` "\x05cloud\aexample\x00" []`

var exchanges = []struct {
	frame []byte
	want  string
}{
	{frameOf(port.MAC, false, ipv4Message(dhcpv4.MessageTypeDiscover)), "OFFER 10.0.0.5 from 169.254.169.254 10.0.0.63 [] []"},
	{frameOf(port.MAC, false, ipv4Message(dhcpv4.MessageTypeRequest, dhcpv4.OptRequestedIPAddress(net.IP{10, 0, 0, 5}))), "ACK 10.0.0.5 from 169.254.169.254 10.0.0.63 [] []"},
	{frameOf(port.MAC, false, ipv4Message(dhcpv4.MessageTypeRequest, dhcpv4.OptRequestedIPAddress(net.IP{10, 0, 0, 6}))), "NAK 0.0.0.0 from 169.254.169.254 <nil> [] []"},
	{frameOf(port.MAC, false, ipv4Message(dhcpv4.MessageTypeRelease)), "nothing"},
	{frameOf(model.MAC{2, 2}, false, ipv4Message(dhcpv4.MessageTypeDiscover)), "nothing"},
	{frameOf(port.MAC, false, ipv4Message(dhcpv4.MessageTypeDiscover)[:100]), "malformed"},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeSolicit, "")), "ADVERTISE Success 400 700 fd00::5/800" + resolver},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeRenew, "fd00::5")), "REPLY Success 400 700 fd00::5/800" + resolver},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeRebind, "fd00::6")), "REPLY Success 400 700 fd00::5/800 fd00::6/0" + resolver},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeConfirm, "fd00::5")), "REPLY Success"},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeConfirm, "fd00::6")), "REPLY NotOnLink"},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeInformationRequest, "")), "REPLY" + resolver},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeAdvertise, "")), "nothing"},
	{frameOf(port.MAC, true, ipv6Message(dhcpv6.MessageTypeSolicit, "")[:9]), "malformed"},
}

func TestAnswers(t *testing.T) {
	for i, e := range exchanges {
		if got := describe(t, e.frame); got != e.want {
			t.Errorf("request %d is answered with %q, not %q", i, got, e.want)
		}
	}
}

func TestCompressedNamesAreNotExpanded(t *testing.T) {
	names := slices.Concat(bytes.Repeat([]byte{1, 'a'}, 60), []byte{0}, bytes.Repeat([]byte{0xc0, 0}, 60))
	search := &dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionDomainSearchList, OptionData: names}
	address := &dhcpv6.OptIAAddress{IPv6Addr: net.ParseIP("fd00::5")}
	address.Options.Add(search)
	asked := &dhcpv6.OptIANA{}
	asked.Options.Options = dhcpv6.Options{search, address}
	frame := frameOf(port.MAC, true, append(ipv6Message(dhcpv6.MessageTypeSolicit, ""), dhcpv6.Options{search, asked}.ToBytes()...))
	var got string
	allocations := testing.AllocsPerRun(1, func() { got = describe(t, frame) })
	if want := "ADVERTISE Success 400 700 fd00::5/800" + resolver; got != want || allocations > 1000 {
		t.Errorf("the answer is %q after %.0f allocations, want %q", got, allocations, want)
	}
}

// Whatever a guest sends, it gets no answer or one that can be read.
func FuzzAnswer(f *testing.F) {
	for _, e := range exchanges {
		d, err := datagram.Parse(e.frame)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(d.From.Addr().Is6(), d.Payload)
	}
	f.Fuzz(func(t *testing.T, ipv6 bool, payload []byte) { describe(t, frameOf(port.MAC, ipv6, payload)) })
}
