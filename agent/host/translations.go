package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// ctaHelp is the attribute that names a connection's helper.
const ctaHelp = 5

// Translations returns what a router's conntrack does to each of these IPv4 tuples. It leaves out those that conntrack
// does not have, and those with a helper, which has to read every packet.
func (n *Node) Translations(id model.RouterID, tuples []model.Tuple) (map[model.Tuple]model.Translation, error) {
	ns, err := netns.Open(id.Namespace())
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	found := map[model.Tuple]model.Translation{}
	return found, ns.Do(func() error {
		socket, err := openConntrack()
		if err != nil {
			return err
		}
		defer socket.Close()
		for _, tuple := range tuples {
			// The kernel marks its one reply as a part of several, and only the acknowledgement ends them.
			replies, err := socket.execute(tupleRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK, tuple))
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return fmt.Errorf("look up the connection from %s to %s: %w", tuple.Source, tuple.Destination, err)
			}
			for _, reply := range replies {
				if translation, usable := translationIn(reply, tuple); usable {
					found[tuple] = translation
				}
			}
		}
		return nil
	})
}

// translationIn reads a conntrack entry. A packet of one direction leaves as the reverse of the other.
func translationIn(message []byte, asked model.Tuple) (model.Translation, bool) {
	entry := attributesOf(message[min(nl.SizeofNfgenmsg, len(message)):])
	source, destination := endsOf(entry[nl.CTA_TUPLE_ORIG])
	if source == asked.Source && destination == asked.Destination {
		source, destination = endsOf(entry[nl.CTA_TUPLE_REPLY])
	}
	timeout := entry[nl.CTA_TIMEOUT]
	if _, helped := entry[ctaHelp]; helped || !source.IsValid() || !destination.IsValid() || len(timeout) != 4 {
		return model.Translation{}, false
	}
	return model.Translation{
		NewSource: destination, NewDestination: source, Timeout: time.Duration(binary.BigEndian.Uint32(timeout)) * time.Second,
	}, true
}

func endsOf(tuple []byte) (source, destination netip.AddrPort) {
	parts := attributesOf(tuple)
	addresses, ports := attributesOf(parts[nl.CTA_TUPLE_IP]), attributesOf(parts[nl.CTA_TUPLE_PROTO])
	end := func(address, port []byte) netip.AddrPort {
		if len(address) != 4 || len(port) != 2 {
			return netip.AddrPort{}
		}
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(address)), binary.BigEndian.Uint16(port))
	}
	return end(addresses[nl.CTA_IP_V4_SRC], ports[nl.CTA_PROTO_SRC_PORT]), end(addresses[nl.CTA_IP_V4_DST], ports[nl.CTA_PROTO_DST_PORT])
}

// attributesOf returns netlink attributes by type, or none if they cannot be read.
func attributesOf(data []byte) map[uint16][]byte {
	list, _ := nl.ParseRouteAttr(data)
	byType := make(map[uint16][]byte, len(list))
	for _, attribute := range list {
		byType[attribute.Attr.Type&nl.NLA_TYPE_MASK] = attribute.Value
	}
	return byType
}
