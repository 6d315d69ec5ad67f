package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/iptables"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/nfnetlink"
	"shunt/agent/model"
)

// The requests are written by hand because the netlink package opens a socket for each, and prints a complaint about
// every set that a recent ipset program has made.

// ipsetRequest lacks NLM_F_EXCL, so adding what is there and deleting what is not both succeed.
func ipsetRequest(command int, data ...*nl.RtAttr) *nl.NetlinkRequest {
	protocol := nl.NewRtAttr(nl.IPSET_ATTR_PROTOCOL, []byte{nl.IPSET_PROTOCOL})
	return nfnetlink.Request(unix.NFNL_SUBSYS_IPSET, command, nl.GetIpsetFlags(command), unix.AF_INET, append(data, protocol)...)
}

func ipsetName(name string) *nl.RtAttr {
	return nl.NewRtAttr(nl.IPSET_ATTR_SETNAME, nl.ZeroTerminated(name))
}

// readIPSets returns the hybrid firewall's sets.
func readIPSets() (iptables.Sets, error) {
	var netfilter nfnetlink.Socket
	defer netfilter.Close()
	sets, err := netdev.Consistent(func() (iptables.Sets, error) {
		sets := iptables.Sets{}
		return sets, netfilter.Execute(ipsetRequest(nl.IPSET_CMD_LIST), func(_ uint8, reply nfnetlink.Attributes) {
			name := unix.ByteSliceToString(reply.Get(nl.IPSET_ATTR_SETNAME))
			if iptables.SetFamily(name) == 0 {
				return
			}
			members := sets[name] // A large set comes in several messages.
			for _, entry := range reply.Get(nl.IPSET_ATTR_ADT).All {
				for _, address := range entry.Get(nl.IPSET_ATTR_IP).All {
					addr, _ := netip.AddrFromSlice(address)
					members = append(members, netip.PrefixFrom(addr, int(entry.Get(nl.IPSET_ATTR_CIDR).Number())))
				}
			}
			sets[name] = members
		})
	})
	if err != nil {
		return nil, fmt.Errorf("list ipsets (enable_ipset = false does without them): %w", err)
	}
	for _, members := range sets {
		slices.SortFunc(members, netip.Prefix.Compare)
	}
	return sets, nil
}

// growIPSets makes the sets and members that have lacks.
func growIPSets(s *nfnetlink.Socket, have, want iptables.Sets) error {
	for name, members := range want {
		if _, exists := have[name]; !exists {
			if err := createIPSet(s, name); err != nil {
				return fmt.Errorf("create the ipset %s: %w", name, err)
			}
		}
		added, removed := iptables.DiffMembers(have[name], members)
		if len(have[name])+len(added) > iptables.MaxSetMembers {
			if err := editIPSet(s, nl.IPSET_CMD_DEL, name, removed); err != nil {
				return err
			}
		}
		if err := editIPSet(s, nl.IPSET_CMD_ADD, name, added); err != nil {
			return err
		}
	}
	return nil
}

// shrinkIPSets removes the sets and members that want lacks. A set that someone else's rule names stays.
func shrinkIPSets(s *nfnetlink.Socket, have, want iptables.Sets) error {
	for name, members := range have {
		if kept, wanted := want[name]; wanted {
			_, removed := iptables.DiffMembers(members, kept)
			if err := editIPSet(s, nl.IPSET_CMD_DEL, name, removed); err != nil {
				return err
			}
			continue
		}
		err := s.Execute(ipsetRequest(nl.IPSET_CMD_DESTROY, ipsetName(name)), nil)
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.Errno(nl.IPSET_ERR_BUSY)) {
			return fmt.Errorf("destroy the ipset %s: %w", name, err)
		}
	}
	return nil
}

func createIPSet(s *nfnetlink.Socket, name string) error {
	family := byte(unix.NFPROTO_IPV4)
	if iptables.SetFamily(name) == model.IPv6 {
		family = unix.NFPROTO_IPV6
	}
	return s.Execute(ipsetRequest(nl.IPSET_CMD_CREATE, ipsetName(name),
		nl.NewRtAttr(nl.IPSET_ATTR_TYPENAME, nl.ZeroTerminated("hash:net")),
		nl.NewRtAttr(nl.IPSET_ATTR_REVISION, []byte{0}),
		nl.NewRtAttr(nl.IPSET_ATTR_FAMILY, []byte{family}),
	), nil)
}

func editIPSet(s *nfnetlink.Socket, command int, name string, members []netip.Prefix) error {
	for _, member := range members {
		kind := nl.IPSET_ATTR_IPADDR_IPV4
		if member.Addr().Is6() {
			kind = nl.IPSET_ATTR_IPADDR_IPV6
		}
		entry := nl.NewRtAttr(nl.IPSET_ATTR_DATA|unix.NLA_F_NESTED, nil)
		entry.AddRtAttr(nl.IPSET_ATTR_IP|unix.NLA_F_NESTED, nil).AddRtAttr(kind|unix.NLA_F_NET_BYTEORDER, member.Addr().AsSlice())
		entry.AddRtAttr(nl.IPSET_ATTR_CIDR, []byte{byte(member.Bits())})
		if err := s.Execute(ipsetRequest(command, ipsetName(name), entry), nil); err != nil {
			return fmt.Errorf("change the member %s of the ipset %s: %w", member, name, err)
		}
	}
	return nil
}
