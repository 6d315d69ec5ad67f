package dhcp

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/insomniacslk/dhcp/dhcpv6"
	"github.com/insomniacslk/dhcp/iana"
	"github.com/insomniacslk/dhcp/rfc1035label"

	"shunt/agent/datagram"
)

// answerIPv6 returns a message and its destination, or no message.
func (s server) answerIPv6(d datagram.Datagram) (_ []byte, to netip.Addr, _ error) {
	request, err := readMessage(d.Payload)
	if err != nil {
		return nil, to, err
	}
	reply := &dhcpv6.Message{MessageType: dhcpv6.MessageTypeReply, TransactionID: request.TransactionID}
	if client := request.Options.ClientID(); client != nil {
		reply.AddOption(dhcpv6.OptClientID(client))
	} else if request.MessageType != dhcpv6.MessageTypeInformationRequest {
		return nil, to, errors.New("the message has no client identifier")
	}
	// No other server gets the request, so this one stands in for whichever has given the lease.
	identity := request.Options.ServerID()
	if identity == nil {
		identity = &dhcpv6.DUIDLL{HWType: iana.HWTypeEthernet, LinkLayerAddr: s.MAC[:]}
	}
	reply.AddOption(dhcpv6.OptServerID(identity))

	asked := request.Options.OneIANA()
	switch request.MessageType {
	case dhcpv6.MessageTypeSolicit, dhcpv6.MessageTypeRequest, dhcpv6.MessageTypeRenew, dhcpv6.MessageTypeRebind:
		if asked == nil {
			return nil, to, nil
		}
		if request.MessageType == dhcpv6.MessageTypeSolicit {
			reply.MessageType = dhcpv6.MessageTypeAdvertise
			reply.AddOption(dhcpv6.OptPreference(0))
		}
		reply.AddOption(s.assign(asked, request.MessageType))
		reply.AddOption(status(iana.StatusSuccess, "success"))
		reply.AddOption(s.fqdn())
		s.addResolver(reply)
	case dhcpv6.MessageTypeConfirm:
		if asked != nil && slices.ContainsFunc(asked.Options.Addresses(), s.foreign) {
			reply.AddOption(status(iana.StatusNotOnLink, "the port has another address"))
		} else {
			reply.AddOption(status(iana.StatusSuccess, "success"))
		}
	case dhcpv6.MessageTypeRelease:
		reply.AddOption(status(iana.StatusSuccess, "release received"))
	case dhcpv6.MessageTypeInformationRequest:
		s.addResolver(reply)
	default:
		return nil, to, nil
	}
	return reply.ToBytes(), d.From.Addr(), nil
}

// readMessage decodes only the options that the answer depends on. Compressed names in the others can take gigabytes
// to expand.
func readMessage(payload []byte) (*dhcpv6.Message, error) {
	const headerSize = 4
	message, err := dhcpv6.MessageFromBytes(payload[:min(len(payload), headerSize)])
	if err != nil {
		return nil, err
	}
	return message, message.Options.FromBytesWithParser(payload[headerSize:], readOption)
}

func readOption(code dhcpv6.OptionCode, data []byte) (dhcpv6.Option, error) {
	// These are the sizes without the options inside.
	const associationSize, addressSize = 12, 24
	switch code {
	case dhcpv6.OptionClientID, dhcpv6.OptionServerID:
		return dhcpv6.ParseOption(code, data)
	case dhcpv6.OptionIAAddr:
		return dhcpv6.ParseOption(code, data[:min(len(data), addressSize)])
	case dhcpv6.OptionIANA:
		asked := new(dhcpv6.OptIANA)
		if err := asked.FromBytes(data[:min(len(data), associationSize)]); err != nil {
			return nil, err
		}
		return asked, asked.Options.FromBytesWithParser(data[associationSize:], readOption)
	default:
		return &dhcpv6.OptionGeneric{OptionCode: code}, nil
	}
}

func status(code iana.StatusCode, text string) dhcpv6.Option {
	return &dhcpv6.OptStatusCode{StatusCode: code, StatusMessage: text}
}

func (s server) foreign(a *dhcpv6.OptIAAddress) bool { return !a.IPv6Addr.Equal(s.Address.AsSlice()) }

// assign grants the times that the client proposes, as the stock agent does. The address is the port's in any case.
func (s server) assign(asked *dhcpv6.OptIANA, kind dhcpv6.MessageType) *dhcpv6.OptIANA {
	proposed := cmp.Or(asked.Options.OneAddress(), &dhcpv6.OptIAAddress{})
	valid := cmp.Or(proposed.ValidLifetime, seconds(s.LeaseSeconds))
	preferred := min(cmp.Or(proposed.PreferredLifetime, valid), valid)
	rebinding := min(cmp.Or(asked.T2, seconds(s.RebindingSeconds), preferred/8*7), valid)
	renewal := min(cmp.Or(asked.T1, seconds(s.RenewalSeconds), preferred/2), rebinding)

	assigned := &dhcpv6.OptIANA{IaId: asked.IaId, T1: renewal, T2: rebinding}
	assigned.Options.Add(&dhcpv6.OptIAAddress{IPv6Addr: s.Address.AsSlice(), PreferredLifetime: preferred, ValidLifetime: valid})
	if (kind == dhcpv6.MessageTypeRenew || kind == dhcpv6.MessageTypeRebind) && proposed.IPv6Addr != nil && s.foreign(proposed) {
		// Without lifetimes, this takes away an address that the port no longer has.
		assigned.Options.Add(&dhcpv6.OptIAAddress{IPv6Addr: proposed.IPv6Addr})
	}
	return assigned
}

// addResolver names the gateway if the subnet has no name server.
func (s server) addResolver(reply *dhcpv6.Message) {
	switch {
	case len(s.Nameservers) > 0:
		reply.AddOption(dhcpv6.OptDNS(ips(s.Nameservers)...))
	case s.Gateway.IsValid():
		reply.AddOption(dhcpv6.OptDNS(s.Gateway.AsSlice()))
	}
	if s.Domain != "" {
		reply.AddOption(dhcpv6.OptDomainSearchList(&rfc1035label.Labels{Labels: []string{strings.TrimSuffix(s.Domain, ".")}}))
	}
}

// fqdn has the whole name in one label, as the stock agent's has, so that a takeover renames no guest. The domain is
// left out where it would not fit.
func (s server) fqdn() dhcpv6.Option {
	const serverUpdatesDNS, maxLabel = 3, 63
	name := s.hostname()
	if len(name) > maxLabel {
		name, _, _ = strings.Cut(name, ".")
	}
	return &dhcpv6.OptionGeneric{OptionCode: dhcpv6.OptionFQDN, OptionData: append([]byte{serverUpdatesDNS, byte(len(name))}, name...)}
}
