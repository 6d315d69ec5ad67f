package dhcp

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/iana"

	"shunt/agent/datagram"
	"shunt/agent/model"
)

var broadcast = netip.MustParseAddr("255.255.255.255")

// answerIPv4 returns a message and its destination, or no message.
func (s server) answerIPv4(d datagram.Datagram) (_ []byte, to netip.Addr, _ error) {
	request, err := dhcpv4.FromBytes(d.Payload)
	if err != nil {
		return nil, to, err
	}
	kind := request.MessageType()
	if request.OpCode != dhcpv4.OpcodeBootRequest || kind == dhcpv4.MessageTypeNone {
		return nil, to, errors.New("the message is no DHCP request")
	}
	reply := &dhcpv4.DHCPv4{
		OpCode: dhcpv4.OpcodeBootReply, HWType: iana.HWTypeEthernet, TransactionID: request.TransactionID, Flags: request.Flags,
		ClientHWAddr: d.From.MAC[:], Options: dhcpv4.OptionsFromList(dhcpv4.OptServerIdentifier(s.Server().AsSlice())),
	}
	to = broadcast
	switch {
	case kind == dhcpv4.MessageTypeDiscover:
		s.offer(reply, dhcpv4.MessageTypeOffer)
	case kind != dhcpv4.MessageTypeRequest:
		return nil, to, nil
	case !s.mayHave(request.RequestedIPAddress()) || !s.mayHave(request.ClientIPAddr):
		// The port's address has changed. The client starts over at once.
		reply.UpdateOption(dhcpv4.OptMessageType(dhcpv4.MessageTypeNak))
	default:
		s.offer(reply, dhcpv4.MessageTypeAck)
		reply.UpdateOption(dhcpv4.OptHostName(s.hostname()))
		if reply.ClientIPAddr = request.ClientIPAddr; d.From.Addr() == s.Address {
			to = s.Address
		}
	}
	return reply.ToBytes(), to, nil
}

// mayHave reports whether an address that a client names is its own, or none.
func (s server) mayHave(ip net.IP) bool {
	return ip == nil || ip.IsUnspecified() || ip.Equal(s.Address.AsSlice())
}

// offer gives the reply the options of the stock agent's, whichever the client has asked for.
func (s server) offer(reply *dhcpv4.DHCPv4, kind dhcpv4.MessageType) {
	add := func(wanted bool, option dhcpv4.Option) {
		if wanted {
			reply.UpdateOption(option)
		}
	}
	reply.YourIPAddr, reply.ServerIPAddr = s.Address.AsSlice(), s.Server().AsSlice()
	mask, last := net.CIDRMask(s.Prefix.Bits(), s.Address.BitLen()), s.Address.AsSlice()
	for i := range last {
		last[i] |= ^mask[i]
	}
	routes := s.classlessRoutes()
	add(true, dhcpv4.OptMessageType(kind))
	add(true, dhcpv4.OptIPAddressLeaseTime(seconds(s.LeaseSeconds)))
	add(s.RenewalSeconds > 0, dhcpv4.OptRenewTimeValue(seconds(s.RenewalSeconds)))
	add(s.RebindingSeconds > 0, dhcpv4.OptRebindingTimeValue(seconds(s.RebindingSeconds)))
	add(true, dhcpv4.OptSubnetMask(mask))
	add(true, dhcpv4.OptBroadcastAddress(last))
	add(s.Gateway.IsValid(), dhcpv4.OptRouter(s.Gateway.AsSlice()))
	add(len(s.Nameservers) > 0, dhcpv4.OptDNS(ips(s.Nameservers)...))
	add(s.Domain != "", dhcpv4.OptDomainName(s.Domain))
	add(len(routes) > 0, dhcpv4.OptClasslessStaticRoute(routes...))
	add(s.MTU > 0, dhcpv4.OptGeneric(dhcpv4.OptionInterfaceMTU, binary.BigEndian.AppendUint16(nil, uint16(s.MTU))))
}

// classlessRoutes has the default route too, since a client that gets any ignores the router option.
func (s server) classlessRoutes() (routes []*dhcpv4.Route) {
	add := func(destination netip.Prefix, nextHop netip.Addr) {
		network := net.IPNet{IP: destination.Masked().Addr().AsSlice(), Mask: net.CIDRMask(destination.Bits(), nextHop.BitLen())}
		routes = append(routes, &dhcpv4.Route{Dest: &network, Router: nextHop.AsSlice()})
	}
	if s.Gateway.IsValid() {
		add(netip.PrefixFrom(s.Gateway, 0), s.Gateway)
		add(netip.PrefixFrom(model.MetadataIPv4, model.MetadataIPv4.BitLen()), s.Gateway)
	}
	for _, route := range s.Routes {
		add(route.Destination, route.NextHop)
	}
	return routes
}

func ips(addresses []netip.Addr) (all []net.IP) {
	for _, address := range addresses {
		all = append(all, address.AsSlice())
	}
	return all
}
